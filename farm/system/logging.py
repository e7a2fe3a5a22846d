"""Sends structlog's and Celery's logs to stderr, with no secret in them."""

import logging
import re
import sys
from functools import cache
from typing import Any

_CREDENTIALS = re.compile(r"(?<=://)\S*@|(?<=password=)[^&\s]+")


def redact(text: str) -> str:
    return _CREDENTIALS.sub(lambda found: "***@" if found[0].endswith("@") else "***", text)


def redact_url(url: str) -> str:
    """In running text a space ends a URL. In a URL alone, it may be part of the password."""
    return redact(url.replace(" ", "%20"))


class _Log:
    """structlog's logger, made on first use: most commands log nothing, and the import is their slowest."""

    def __getattr__(self, level: str) -> Any:
        return getattr(_structlog_logger(), level)


log = _Log()


class _Stderr(logging.Handler):
    def __init__(self, style: str) -> None:
        super().__init__()
        self._style = style

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up on each call, since the progress bar replaces it in order to print above itself.
        sys.stderr.write(redact(_formatter(self._style).format(record)) + "\n")


def configure_logs(level: str, style: str = "text") -> None:
    logging.basicConfig(handlers=[_Stderr(style)], level=level.upper(), force=True)
    # Celery reports every message and every reconnection, which the farm's own lines cover.
    for library in ("celery", "kombu"):
        logging.getLogger(library).setLevel(logging.DEBUG if level == "debug" else logging.CRITICAL)


@cache
def _structlog_logger() -> Any:
    from structlog import stdlib, wrap_logger

    processors: list[Any] = [stdlib.filter_by_level, stdlib.ProcessorFormatter.wrap_for_formatter]
    return wrap_logger(logging.getLogger("farm"), processors, stdlib.BoundLogger).bind()


@cache
def _formatter(style: str) -> logging.Formatter:
    from structlog import dev, processors, stdlib

    plain = dev.ConsoleRenderer(colors=False, exception_formatter=dev.plain_traceback)
    return stdlib.ProcessorFormatter(
        processors=[
            stdlib.ProcessorFormatter.remove_processors_meta,
            processors.add_log_level,
            processors.TimeStamper(fmt="iso"),
            processors.format_exc_info,
            processors.JSONRenderer() if style == "json" else plain,
        ]
    )
