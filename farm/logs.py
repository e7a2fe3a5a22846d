"""Sends structlog's and Celery's logs to stderr, with no secret in them."""

import logging
import re
import sys
from typing import Any

import structlog

_CREDENTIALS = re.compile(r"(?<=://)\S*@|(?<=password=)[^&\s]+")


def redact(text: str) -> str:
    return _CREDENTIALS.sub(lambda found: "***@" if found[0].endswith("@") else "***", text)


def redact_url(url: str) -> str:
    """In running text a space ends a URL. In a URL alone, it may be part of the password."""
    return redact(url.replace(" ", "%20"))


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up on each call, since the progress bar replaces it in order to print above itself.
        sys.stderr.write(redact(self.format(record)) + "\n")


def configure_logs(level: str, style: str = "text") -> None:
    common: list[Any] = [structlog.processors.add_log_level, structlog.processors.TimeStamper(fmt="iso")]
    render = (
        structlog.processors.JSONRenderer()
        if style == "json"
        else structlog.dev.ConsoleRenderer(colors=False, exception_formatter=structlog.dev.plain_traceback)
    )
    formatter = structlog.stdlib.ProcessorFormatter
    handler = _Stderr()
    handler.setFormatter(
        formatter(
            foreign_pre_chain=common,
            processors=[formatter.remove_processors_meta, structlog.processors.format_exc_info, render],
        )
    )
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    # Celery reports every message and every reconnection, which the farm's own lines cover.
    for library in ("celery", "kombu"):
        logging.getLogger(library).setLevel(logging.DEBUG if level == "debug" else logging.CRITICAL)
    structlog.configure(
        processors=[*common, formatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
