"""The routes of `farm web`, and what it answers when something is wrong."""

import ipaddress
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from farm.errors import FarmError, InputError
from farm.status import FarmStatus
from farm.system.logging import redact
from farm.web.metrics import metrics
from farm.web.pages import NoSuchStep, Pages

Endpoint = Callable[[Request], Response]
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'unsafe-inline'; img-src data:",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def make_app(status: FarmStatus, *, local_only: bool) -> Starlette:
    pages = Pages(status)

    def guarded(endpoint: Endpoint) -> Endpoint:
        def answer(request: Request) -> Response:
            # Another site can point its own name at 127.0.0.1, and have a browser read the logs for it.
            if local_only and not is_loopback(request.url.hostname or ""):
                raise HTTPException(403, "This server answers to localhost only. See `farm web --help`.")
            response = endpoint(request)
            response.headers.update(HEADERS)
            return response

        return answer

    def problem(request: Request, error: Exception) -> Response:
        if isinstance(error, NoSuchStep):
            return pages.problem(error.status_code, error.detail, error.link)
        if isinstance(error, HTTPException):
            no_page = f"There is no page at {request.url.path}."
            return pages.problem(error.status_code, no_page if error.status_code == 404 else error.detail)
        return pages.problem(404 if isinstance(error, InputError) else 503, redact(str(error)))

    endpoints: dict[str, Endpoint] = {
        "/": pages.overview,
        "/builds/{build}": pages.build,
        "/builds/{build}/runs/{run}": pages.run,
        "/builds/{build}/step": pages.step_by_name,
        "/builds/{build}/steps": pages.steps,
        "/builds/{build}/steps/{number:int}": pages.step,
        "/builds/{build}/steps/{number:int}/log": pages.log,
        "/stats": pages.stats,
        "/help": pages.help,
        "/refresh.js": pages.script,
        "/metrics": lambda _: metrics(status),
    }
    return Starlette(
        routes=[Route(path, guarded(endpoint)) for path, endpoint in endpoints.items()],
        exception_handlers={HTTPException: problem, FarmError: problem},
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
