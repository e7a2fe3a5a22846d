"""The connection to a bucket: certificates, credentials, slow links and refusals."""

import http.server
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from farm.errors import Crash, FarmError
from farm.services import Services
from farm.settings import Settings
from farm.system import s3_client
from farm.system.retrying import Unavailable
from farm.system.s3_client import S3Client
from tests.bucket import BucketServer
from tests.marks import slow_cases


def put(url):
    return S3Client(url, 0).call("put_object", Key="name", Body=b"")


def test_a_certificate_that_the_system_trusts_works_and_another_is_named(site, bucket, monkeypatch):
    files = site.folder / "certificate.pem", site.folder / "key.pem"
    making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=company"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", files[0], "-keyout", files[1]]
    subprocess.run([*making.split(), *names], check=True, capture_output=True)
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    monkeypatch.setattr(s3_client, "ATTEMPTS", 1)
    with closing(BucketServer(files)) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        with pytest.raises(
            FarmError, match=r"certificate that this host does not trust: self.*AWS_CA_BUNDLE"
        ):
            put(server.url)
        for variable in ("SSL_CERT_FILE", "AWS_CA_BUNDLE"):
            with monkeypatch.context() as patch:
                patch.setenv(variable, str(files[0]))
                assert put(server.url)["ETag"]
        monkeypatch.setenv("AWS_CA_BUNDLE", str(files[1]))
        with pytest.raises(FarmError, match="Let AWS_CA_BUNDLE name a PEM file"):
            put(server.url)
    monkeypatch.delenv("AWS_CA_BUNDLE")
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.endpoint.replace("http:", "https:"))
    with pytest.raises(FarmError, match="does not speak TLS"):
        put(bucket.url)


def test_large_bodies_go_a_few_at_a_time_and_outlast_the_timeout_for_connecting(bucket, monkeypatch):
    monkeypatch.setattr(s3_client, "CONNECT_SECONDS", 0.1)
    client, started, most = S3Client(bucket.url, 0), [], []

    def read_late(method, name):
        started.append(name)
        most.append(len(started) - len(ended))
        threading.Event().wait(0.5)

    ended = []
    bucket.on_request, bucket.on_answer = read_late, lambda method, name, size: ended.append(name)
    # More than the sockets' buffers take.
    body = os.urandom(12 << 20)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: client.call("put_object", Key=name, Body=body), "abcdef"))
    assert sorted(started) == list("abcdef") and max(most) <= s3_client.LARGE_BODIES_AT_ONCE


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (400, "AuthorizationHeaderMalformed", "the bucket's region"),
        (400, "ExpiredToken", "Renew the credentials"),
        (400, "KMS.DisabledException", "encryption key"),
        (400, "XMinioAdminBucketQuotaExceeded", "Raise its quota"),
        (403, "InArrearOrInsufficientBalance", "balance"),
        (403, "InvalidObjectState", "archive class"),
        (403, "RequestTimeTooSkewed", "clock"),
        (413, "Unheard", "requests of 6 MiB"),
        (418, "Unheard", "the service's log"),
        (507, "XMinioStorageFull", "disks are full"),
    ],
)
def test_a_lasting_refusal_gets_its_own_advice_and_is_not_waited_out(bucket, status, code, advice):
    bucket.failure, bucket.failure_code = status, code
    with pytest.raises(FarmError, match=f"{code}.*{advice}") as raised:
        put(bucket.url)
    assert not isinstance(raised.value, Unavailable) and "xyzzy" not in str(raised.value)


@pytest.mark.parametrize("status", [200, *slow_cases(204, 302, 403, 404)])
@pytest.mark.parametrize("body", [b"", b"<html><p>Sign in</html>", b'{"error": 1}', b"<Error/>"])
def test_a_server_that_is_no_s3_service_is_no_bug_in_farm(site, bucket, monkeypatch, status, body):
    class Anything(http.server.BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_HEAD = do_POST = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Anything) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        store = Services(Settings(store=bucket.url, bucket_grace=0.01)).configured_store
        for use in (store.backend.now, lambda: store.put(b"")):
            with pytest.raises(FarmError, match=bucket.url) as raised:
                use()
            assert not isinstance(raised.value, Crash)
        server.shutdown()
