"""A real S3 server on loopback, moto's, made as strict as the services that users have."""

import email.utils
import io
import logging
import secrets
import threading
import time
from collections import Counter
from urllib.parse import parse_qs

import botocore.session
from botocore.config import Config
from botocore.handlers import set_list_objects_encoding_type_url
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

WRITER = {"AWS_ACCESS_KEY_ID": "WRITER-xyzzy", "AWS_SECRET_ACCESS_KEY": "secret-plugh"}
READER = {"AWS_ACCESS_KEY_ID": "READER-xyzzy", "AWS_SECRET_ACCESS_KEY": "secret-plugh"}
PULL_REQUEST = {"AWS_ACCESS_KEY_ID": "PULL-xyzzy", "AWS_SECRET_ACCESS_KEY": "secret-plugh"}
PAGE = 50


class BucketServer:
    """The writer may do anything. A pull request may list and write under pr/.

    Others may get objects. All but the writer are refused those that are absent.
    """

    def __init__(self, tls=None):
        """`tls` has the files of a certificate and of its key."""
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        # By method, and by the store's namespace.
        self.requests, self.requests_for = Counter(), Counter()
        # Seconds before each answer; a status with which to refuse all; seconds that its clock is ahead.
        self.delay, self.failure, self.ahead = 0, None, 0
        self.failure_code, self.writer_key = "SlowDown", WRITER["AWS_ACCESS_KEY_ID"]
        self.fails = lambda method, name: True
        # The first is called before a request's body is read.
        self.on_request = lambda method, name: None
        self.on_answer = lambda method, name, size: None
        self._moto = DomainDispatcherApplication(create_backend_app)
        handler = type("Handler", (WSGIRequestHandler,), {"date_time_string": lambda _: self._date()})
        self._server = make_server(
            "127.0.0.1", 0, self._answer, threaded=True, request_handler=handler, ssl_context=tls
        )
        self._closed = threading.Event()
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        self.endpoint = f"http{'s' if tls else ''}://127.0.0.1:{self._server.port}"
        self.env = {"AWS_ENDPOINT_URL": self.endpoint, **WRITER}
        self.name = f"cache-{secrets.token_hex(4)}"
        self.url = f"s3://{self.name}/farm"
        session, login = botocore.session.Session(), {name.lower(): value for name, value in WRITER.items()}
        session.unregister("before-parameter-build.s3.ListObjects", set_list_objects_encoding_type_url)
        config = Config(
            request_checksum_calculation="when_required", response_checksum_validation="when_required"
        )
        self.client = session.create_client(
            "s3", "us-east-1", endpoint_url=self.endpoint, config=config, verify=tls and str(tls[0]), **login
        )
        self.call("create_bucket")

    def call(self, operation, **parameters):
        return getattr(self.client, operation)(Bucket=self.name, **parameters)

    def listing(self):
        """What would change if an object were written, even with the same bytes."""
        pages = self.client.get_paginator("list_objects").paginate(Bucket=self.name)
        return {
            one["Key"]: (one["ETag"], one["LastModified"])
            for page in pages
            for one in page.get("Contents", [])
        }

    def names(self, namespace):
        return [name for name in self.listing() if f"/v1/{namespace}/" in name]

    def writes(self):
        return sum(self.requests[method] for method in ("PUT", "POST", "DELETE"))

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _date(self):
        return email.utils.formatdate(time.time() + self.ahead, usegmt=True)

    def _answer(self, request, start_response):
        def refuse(status, code):
            start_response(f"{status} {code}", [("Content-Type", "application/xml")])
            return [
                f"<Error><Code>{code}</Code><Message>{request.get('HTTP_AUTHORIZATION')}</Message></Error>".encode()
            ]

        method, query = request["REQUEST_METHOD"], parse_qs(request["QUERY_STRING"], keep_blank_values=True)
        is_object = "/" in request["PATH_INFO"].strip("/")
        login, name = request.get("HTTP_AUTHORIZATION", ""), request["PATH_INFO"].split("/", 2)[-1]
        is_writer = self.writer_key in login
        place = name if is_object else query.get("prefix", [""])[0]
        may_write = is_writer or (PULL_REQUEST["AWS_ACCESS_KEY_ID"] in login and place.startswith("pr/"))
        self.on_request(method, name)
        request["wsgi.input"] = io.BytesIO(
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        )
        self.requests[method] += 1
        self.requests_for[request["PATH_INFO"].partition("/v1/")[2].partition("/")[0]] += 1
        self._closed.wait(self.delay)
        if self.failure and self.fails(method, name):
            return refuse(self.failure, self.failure_code)
        if not may_write and not (is_object and method in ("GET", "HEAD")):
            return refuse(403, "AccessDenied")
        if query.keys() & {"list-type", "encoding-type", "delete"} or any(
            "CHECKSUM" in name for name in request
        ):
            return refuse(501, "NotImplemented")
        if method == "GET" and not is_object and not query.keys() & {"max-keys", "uploads"}:
            request["QUERY_STRING"] += f"&max-keys={PAGE}"
            request["RAW_URI"] = request["REQUEST_URI"] = f"{request['PATH_INFO']}?{request['QUERY_STRING']}"
        # Moto would let an anonymous reader see only what has an ACL.
        request.setdefault(
            "HTTP_AUTHORIZATION", "AWS4-HMAC-SHA256 Credential=public/1/us-east-1/s3/aws4_request"
        )
        started = []
        try:
            body = b"".join(self._moto(request, lambda status, headers: started.extend([status, headers])))
        except KeyError:
            return refuse(404, "NoSuchUpload")
        if not is_writer and method != "PUT" and started[0].startswith("404"):
            return refuse(403, "AccessDenied")
        self.on_answer(method, name, int(request.get("CONTENT_LENGTH") or 0))
        start_response(started[0], [header for header in started[1] if header[0].lower() != "date"])
        return [body]
