"""A connection to a bucket of any S3 service. It outlasts an outage, and explains a refusal."""

import logging
import os
import re
import ssl
import threading
import time
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import botocore.config
import botocore.exceptions as errors
import botocore.handlers
import botocore.loaders
import botocore.session

from farm.errors import FarmError, InputError
from farm.system import credentials, s3_errors
from farm.system.files import Stamp, stamp
from farm.system.logging import redact, redact_url
from farm.system.retrying import RetryingClient, Unavailable

CONNECT_SECONDS = 5
NO_PROGRESS_SECONDS = 30
# urllib3 sends a body under the timeout for connecting, and the answer waits for what lies in buffers.
LARGE_BODY_BYTES = 32 << 10
LARGE_BODY_SECONDS = 120
# More would not fill a link better, and on a slow one each would run out of time.
LARGE_BODIES_AT_ONCE = 4
ATTEMPTS = 3
RETRY_PAUSE = 1
MAX_CONNECTIONS = 64
_URL_OPTIONS = {"profile": r".+", "addressing_style": r"path|virtual"}
# A web server that is no S3 service may say "200 OK" to anything, but not with these.
_EXPECTED_FIELDS = {
    "get_object": "LastModified",
    "head_object": "LastModified",
    "put_object": "ETag",
    "upload_part": "ETag",
    "create_multipart_upload": "UploadId",
    "list_objects": "Name",
}
# All connections share them, since reading them takes a tenth of a second and many megabytes.
_SERVICE_DESCRIPTIONS = botocore.loaders.create_loader()


class Refused(FarmError):
    """A refusal by the service. Only its code is shown, since its message may quote the request."""

    def __init__(self, message: str, status: int, code: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class _Connection(NamedTuple):
    session: botocore.session.Session
    # The files that it was made from.
    stamps: dict[str, Stamp]
    # botocore's, by whether they send large bodies.
    clients: dict[bool, Any]


class S3Client(RetryingClient):
    def __init__(self, url: str, retry_seconds: float, *, may_be_public: bool = False) -> None:
        parts = urlsplit(url)
        self.bucket, self.prefix = parts.netloc, parts.path.strip("/")
        address = f"s3://{self.bucket}/{self.prefix}".rstrip("/")
        super().__init__("bucket", address, retry_seconds, RETRY_PAUSE)
        self._options = dict(parse_qsl(parts.query, keep_blank_values=True))
        self._may_be_public = may_be_public
        known = all(
            re.fullmatch(_URL_OPTIONS.get(name, "(?!)"), self._options[name]) for name in self._options
        )
        if not (known and re.fullmatch(r"[\w.-]{3,255}", self.bucket, re.ASCII)) or parts.fragment:
            raise InputError(
                f"{redact_url(url).partition('?')[0]} is not a valid bucket URL. Write s3://BUCKET/PREFIX, "
                "perhaps with ?profile=NAME or ?addressing_style=virtual. The endpoint and the credentials "
                "go in AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        # What another host needs to reach it. A profile is this host's own.
        style = self._options.get("addressing_style")
        self.url = f"{address}?addressing_style={style}" if style else address
        # These libraries' debug lines show the credentials.
        for library in ("botocore", "urllib3"):
            logging.getLogger(library).setLevel(logging.CRITICAL)
        # When the service last gave an answer, other than "not now".
        self.answered_at: float | None = None
        self._connection: _Connection | None = None
        self._connecting = threading.Lock()
        self._large_bodies = threading.Semaphore(LARGE_BODIES_AT_ONCE)

    def call(self, operation: str, **parameters: Any) -> dict[str, Any]:
        """Repeats a request until it works, and reads the answer's Body."""
        if len(parameters.get("Body", b"")) <= LARGE_BODY_BYTES:
            return self._retry(lambda: self._attempt(self._client(is_large=False), operation, parameters))
        with self._large_bodies:
            return self._retry(lambda: self._attempt(self._client(is_large=True), operation, parameters))

    def _gave_up(self) -> None:
        """A build goes on without its bucket, and must not wait out the same outage again."""
        self._reached = False

    def _attempt(self, client: Any, operation: str, parameters: dict[str, Any]) -> dict[str, Any]:
        try:
            answer: dict[str, Any] = getattr(client, operation)(Bucket=self.bucket, **parameters)
            if "Body" in answer:
                answer["Body"] = answer["Body"].read()
            answer[_EXPECTED_FIELDS.get(operation, "ResponseMetadata")]
        except Exception as error:
            subject = f"{self.address} at {redact_url(client.meta.endpoint_url)}"
            raise self._explain(error, subject, operation) from None
        self.answered_at = time.monotonic()
        return answer

    def _explain(self, error: Exception, subject: str, operation: str) -> FarmError:
        match error:
            case errors.ClientError():
                return self._refusal(error, subject, operation)
            case errors.NoCredentialsError():
                return FarmError(f"There are no credentials for {self.address}. {s3_errors.LOGIN}.")
            case errors.SSLError() if why := re.search(r"certificate verify failed: ([^(]+)", str(error)):
                cause = f"has a certificate that this host does not trust: {why[1].strip(' .')}"
                return FarmError(f"{subject} {cause}. {s3_errors.CERTIFICATE}.")
            case errors.SSLError() if re.search("WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE", str(error)):
                return FarmError(
                    f"{subject} does not speak TLS. Use http in AWS_ENDPOINT_URL, or its TLS port."
                )
            case errors.SSLError() if "No such file" in str(error) or "X509" in str(error):
                return FarmError(
                    f"Cannot check the certificate of {subject}. Let AWS_CA_BUNDLE name a PEM file."
                )
            case errors.ProxyConnectionError():
                return Unavailable(f"The proxy for {subject} is unreachable. Check HTTPS_PROXY and NO_PROXY.")
            case errors.ConnectionError() | errors.HTTPClientError() | errors.IncompleteReadError():
                return Unavailable(f"{subject} is unreachable ({type(error).__name__}). {s3_errors.PLACE}.")
            case errors.BotoCoreError():
                return FarmError(f"Cannot use {subject}: {_cause(error)}. {s3_errors.PLACE}.")
        return FarmError(f"{subject} does not answer {operation} as an S3 service does. {s3_errors.NOT_S3}.")

    def _refusal(self, error: errors.ClientError, subject: str, operation: str) -> FarmError:
        self._reached |= not self.is_away
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = error.response.get("Error", {}).get("Code")
        code = "AccessDenied" if code == "403" else ascii(code or status)[:60].strip("'")
        if status in s3_errors.PASSING_STATUSES or code in s3_errors.PASSING_CODES:
            return Unavailable(f"{subject} is failing ({code}). Check the service.")
        self.answered_at = time.monotonic()
        fix = s3_errors.fix_for(code, status)
        return Refused(f"{subject} refused {operation} ({code}). {fix}.", status, code)

    def _client(self, *, is_large: bool) -> Any:
        """It connects anew whenever the credentials' files have changed, as when a timer renews them."""
        with self._connecting:
            known = self._connection
            try:
                if not known or any(stamp(path) != then for path, then in known.stamps.items()):
                    known = self._connect()
                if is_large not in known.clients:
                    known.clients[is_large] = self._new_client(known.session, is_large=is_large)
                self._connection = known
            except (errors.BotoCoreError, errors.ClientError, ValueError) as error:
                # A file that worked before may be half written.
                raise (Unavailable if self._connection else InputError)(
                    f"Cannot open {self.address}: {_cause(error)}. Check the AWS_* settings."
                ) from None
            return known.clients[is_large]

    def _connect(self) -> _Connection:
        session, hidden = botocore.session.Session(profile=self._options.get("profile")), credentials.hidden
        session.register_component("data_loader", _SERVICE_DESCRIPTIONS)
        files = (session.get_config_variable(name) for name in ("credentials_file", "config_file"))
        stamps = {path: stamp(path) for path in map(os.path.expanduser, files)}
        if "profile" not in self._options and (key := hidden.get("AWS_ACCESS_KEY_ID")):
            token = hidden.get("AWS_SESSION_TOKEN") or hidden.get("AWS_SECURITY_TOKEN")
            session.set_credentials(key, hidden.get("AWS_SECRET_ACCESS_KEY", ""), token or None)
        # With URL encoding, Huawei's OBS gives the same page of a listing again and again.
        url_encoding: Any = botocore.handlers.set_list_objects_encoding_type_url
        session.unregister("before-parameter-build.s3.ListObjects", url_encoding)
        return _Connection(session, stamps, {})

    def _new_client(self, session: botocore.session.Session, *, is_large: bool) -> Any:
        options: dict[str, Any] = {
            "connect_timeout": NO_PROGRESS_SECONDS if is_large else CONNECT_SECONDS,
            "read_timeout": LARGE_BODY_SECONDS if is_large else NO_PROGRESS_SECONDS,
            "retries": {"mode": "standard", "total_max_attempts": ATTEMPTS},
            "max_pool_connections": MAX_CONNECTIONS,
            # Many services refuse the newer checksum headers. Each value carries a checksum of its own.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        }
        if style := self._options.get("addressing_style"):
            options["s3"] = {"addressing_style": style}
        if session.get_credentials() is None:
            if self._may_be_public:
                options["signature_version"] = botocore.UNSIGNED
            elif self._connection:
                raise errors.NoCredentialsError
        # Otherwise AWS_ENDPOINT_URL would win over the named profile, and AWS_REGION would be ignored.
        own = session.get_scoped_config() if "profile" in self._options else {}
        return session.create_client(
            "s3",
            own.get("region") or os.environ.get("AWS_REGION") or None,
            endpoint_url=own.get("endpoint_url"),
            verify=session.get_config_variable("ca_bundle") or _system_certificates(),
            config=botocore.config.Config(**options),
        )


def _system_certificates() -> str | None:
    """botocore would trust only its own list, which lacks a company's authority."""
    return os.environ.get("REQUESTS_CA_BUNDLE") or ssl.get_default_verify_paths().cafile


def _cause(error: Exception) -> str:
    return redact(str(error)).partition("\n")[0][:200].rstrip(".")
