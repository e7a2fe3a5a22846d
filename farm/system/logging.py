"""Sends structlog's and Celery's logs to stderr, with no secret in them. A failed write is never fatal."""

import contextlib
import io
import logging
import os
import queue
import re
import sys
import threading
from functools import cache
from typing import Any

STDERR = 2
MAX_WAITING_WRITES = 10_000
FLUSH_SECONDS = 2
_CREDENTIALS = re.compile(r"(?<=://)\S*@|(?<=password=)[^&\s]+")


def redact(text: str) -> str:
    return _CREDENTIALS.sub(lambda found: "***@" if found[0].endswith("@") else "***", text)


def redact_url(url: str) -> str:
    """In running text a space ends a URL. In a URL alone, it may be part of the password."""
    return redact(url.replace(" ", "%20"))


def short_url(url: str) -> str:
    """Without its secrets and its options, of which a certificate fills many lines."""
    return redact_url(url).partition("?")[0]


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


class _LossyStderr(io.FileIO):
    """Drops what cannot be written, as to a closed terminal or a full disk."""

    def __init__(self) -> None:
        super().__init__(STDERR, "w", closefd=False)

    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            return super().write(data) or len(data)
        return len(data)


def ignore_stderr_failures() -> None:
    if sys.stderr is None:
        # Otherwise the next file or socket to be opened would get the log.
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDERR)
    encoding = sys.stderr.encoding if sys.stderr else "utf-8"
    sys.stderr = io.TextIOWrapper(
        io.BufferedWriter(_LossyStderr()), encoding, "backslashreplace", line_buffering=True
    )


class BackgroundStderr(io.TextIOBase):
    """Replaces stderr, so that a stopped terminal or a pipe that nobody reads holds up no thread."""

    def __init__(self) -> None:
        self._waiting: queue.Queue[str | None] = queue.Queue(MAX_WAITING_WRITES)
        self._writer = threading.Thread(target=self._write_all, args=[sys.stderr], name="log", daemon=True)
        self._writer.start()

    def write(self, text: str) -> int:
        with contextlib.suppress(queue.Full):
            self._waiting.put_nowait(text)
        return len(text)

    def finish(self) -> None:
        with contextlib.suppress(queue.Full):
            self._waiting.put(None, timeout=FLUSH_SECONDS)
            self._writer.join(FLUSH_SECONDS)

    def _write_all(self, stream: io.TextIOBase) -> None:
        for text in iter(self._waiting.get, None):
            stream.write(text)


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
