"""A connection to a bucket of any S3 service. It outlasts an outage, and explains a refusal."""

import logging
import os
import re
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import botocore.config
import botocore.exceptions as errors
import botocore.handlers
import botocore.parsers
import botocore.session

from farm.errors import FarmError, InputError
from farm.system import credentials
from farm.system.logging import redact, redact_url
from farm.system.retrying import RetryingClient, Unavailable

CONNECT_SECONDS = 5
NO_PROGRESS_SECONDS = 30
ATTEMPTS = 3
RETRY_PAUSE = 1
MAX_CONNECTIONS = 64
_URL_OPTIONS = {"profile": r".+", "addressing_style": r"path|virtual"}
_PASSING_CODES = ("RequestTimeout", "SlowDown", "OperationAborted")
_LOGIN = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, or AWS_PROFILE"
_PLACE = "Check its name, AWS_ENDPOINT_URL and AWS_DEFAULT_REGION"
_FIXES = {
    "AccessDenied": "A store needs the rights to list, read, write and delete. Name one that you may only "
    "read in cache_from",
    "InvalidAccessKeyId": _LOGIN,
    "SignatureDoesNotMatch": _LOGIN,
    "ExpiredToken": _LOGIN,
    "InvalidToken": _LOGIN,
    "RequestTimeTooSkewed": "Set this host's clock",
    "VirtualHostDomainRequired": "Add ?addressing_style=virtual to its URL",
    "QuotaExceeded": "Run `farm cache gc --limit SIZE`",
}


class Refused(FarmError):
    """A refusal by the service. Only its code is shown, since its message may quote the request."""

    def __init__(self, message: str, status: int, code: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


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
        # These libraries' debug lines show the credentials.
        for library in ("botocore", "urllib3"):
            logging.getLogger(library).setLevel(logging.CRITICAL)
        try:
            self._client = self._connect()
        except (errors.BotoCoreError, errors.ClientError, ValueError) as error:
            raise InputError(
                f"Cannot open {self.address}: {_cause(error)}. Check the AWS_* settings."
            ) from None

    def call(self, operation: str, **parameters: Any) -> dict[str, Any]:
        """Repeats a request until it works, and reads the answer's Body."""
        return self._retry(lambda: self._attempt(operation, parameters))

    def _attempt(self, operation: str, parameters: dict[str, Any]) -> dict[str, Any]:
        try:
            answer: dict[str, Any] = getattr(self._client, operation)(Bucket=self.bucket, **parameters)
            if "Body" in answer:
                answer["Body"] = answer["Body"].read()
        except errors.ClientError as error:
            raise self._refusal(error, operation) from None
        except errors.NoCredentialsError:
            raise FarmError(f"There are no credentials for {self.address}. {_LOGIN}.") from None
        except (errors.ConnectionError, errors.HTTPClientError, errors.IncompleteReadError) as error:
            raise Unavailable(f"{self._subject} is unreachable ({type(error).__name__}). {_PLACE}.") from None
        except (errors.BotoCoreError, botocore.parsers.ResponseParserError) as error:
            raise FarmError(f"Cannot use {self._subject}: {_cause(error)}. {_PLACE}.") from None
        return answer

    def _refusal(self, error: errors.ClientError, operation: str) -> FarmError:
        self._reached = True
        status, code = (
            error.response["ResponseMetadata"]["HTTPStatusCode"],
            error.response["Error"].get("Code"),
        )
        code = "AccessDenied" if code == "403" else ascii(code or status)[:60].strip("'")
        if status in (429, 500, 502, 503, 504) or code in _PASSING_CODES:
            return Unavailable(f"{self._subject} is failing ({code}). Check the service.")
        return Refused(
            f"{self._subject} refused {operation} ({code}). {_FIXES.get(code, _PLACE)}.", status, code
        )

    @cached_property
    def _subject(self) -> str:
        return f"{self.address} at {redact_url(self._client.meta.endpoint_url)}"

    def _connect(self) -> Any:
        session, hidden = botocore.session.Session(profile=self._options.get("profile")), credentials.hidden
        if "profile" not in self._options and (key := hidden.get("AWS_ACCESS_KEY_ID")):
            token = hidden.get("AWS_SESSION_TOKEN") or hidden.get("AWS_SECURITY_TOKEN")
            session.set_credentials(key, hidden.get("AWS_SECRET_ACCESS_KEY", ""), token or None)
        # With URL encoding, Huawei's OBS gives the same page of a listing again and again.
        url_encoding: Any = botocore.handlers.set_list_objects_encoding_type_url
        session.unregister("before-parameter-build.s3.ListObjects", url_encoding)
        options: dict[str, Any] = {
            "connect_timeout": CONNECT_SECONDS,
            "read_timeout": NO_PROGRESS_SECONDS,
            "retries": {"mode": "standard", "total_max_attempts": ATTEMPTS},
            "max_pool_connections": MAX_CONNECTIONS,
            # Many services refuse the newer checksum headers. Each value carries a checksum of its own.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        }
        if style := self._options.get("addressing_style"):
            options["s3"] = {"addressing_style": style}
        if self._may_be_public and session.get_credentials() is None:
            options["signature_version"] = botocore.UNSIGNED
        # Otherwise AWS_ENDPOINT_URL would win over the named profile, and AWS_REGION would be ignored.
        own = session.get_scoped_config() if "profile" in self._options else {}
        region = own.get("region") or os.environ.get("AWS_REGION") or None
        return session.create_client(
            "s3", region, endpoint_url=own.get("endpoint_url"), config=botocore.config.Config(**options)
        )


def _cause(error: Exception) -> str:
    return redact(str(error)).partition("\n")[0][:200].rstrip(".")
