"""Reads a Redis URL, which may have been written for another program."""

import re
from typing import Any
from urllib.parse import urlsplit

from redis.connection import parse_url

from farm.errors import InputError
from farm.system.logging import short_url

_WHERE_AND_WHO = {"connection_class", "host", "port", "path", "db", "username", "password", "client_name"}
# farm has its own values for these, and its answers or its timing would go wrong with others.
_TUNING = re.compile(
    r"(socket|retry|encoding|decode|health_check|lib|legacy)(_\w+)?|max_connections|protocol|timeout"
)


def connection_options(url: str) -> dict[str, Any]:
    """The server, the login and TLS, as redis-py takes them."""
    try:
        _refuse_cut_password(url)
        given: dict[str, Any] = parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError:
        raise invalid_url(url) from None
    is_tls = url.startswith("rediss:")
    kept = {
        name: value
        for name, value in given.items()
        if name in _WHERE_AND_WHO or (is_tls and name.startswith("ssl_"))
    }
    if unknown := [name for name in given if name not in kept and not _TUNING.fullmatch(name)]:
        if "password=" in url:
            # That may be the rest of a password with an &.
            raise invalid_url(url)
        fix = "For TLS, start it with rediss://." if unknown[0].startswith("ssl") else "Remove it."
        raise InputError(f"The Redis URL {short_url(url)} has the unknown option {unknown[0]!r}. {fix}")
    if "path" not in kept and "db" not in kept and urlsplit(url).path.strip("/"):
        raise invalid_url(url)
    if "ssl_cert_reqs" in kept:
        # Celery writes CERT_REQUIRED.
        kept["ssl_cert_reqs"] = kept["ssl_cert_reqs"].lower().removeprefix("cert_")
    return kept


def invalid_url(url: str) -> InputError:
    """The library's own message can quote a part of the password."""
    return InputError(
        f"{short_url(url)} is not a valid Redis URL. Write redis://HOST:PORT/DB, with any "
        "USER:PASSWORD@ before the host, and any / # ? or @ in the password percent-encoded."
    )


def _refuse_cut_password(url: str) -> None:
    """A raw / # or ? ends the login early, and pieces of it would be shown as a host, port or path."""
    if url.count("@") != urlsplit(url).netloc.count("@"):
        raise ValueError
