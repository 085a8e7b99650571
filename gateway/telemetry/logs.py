"""Logs go to standard error: readable on a terminal, and JSON otherwise.

A thread does the writing, so a pipe that nobody reads costs lines and never traffic.
"""

import atexit
import contextlib
import json
import logging
import os
import select
import sys
import threading
import time
from collections import deque

import structlog

MAX_WAITING_LINES = 20_000
_WRITE_EVERY = 0.05
_EXIT_WAIT = 1.0


class _Sink:
    def __init__(self) -> None:
        self.dropped = 0
        self.console: structlog.dev.ConsoleRenderer | None = None
        self._lines: deque[str] = deque()
        self._stopping = False
        self._thread = threading.Thread(target=self._write_until_stopped, daemon=True)

    def start(self) -> None:
        self._thread.start()
        atexit.register(self._stop)

    def write(self, line: str) -> None:
        if len(self._lines) < MAX_WAITING_LINES:
            self._lines.append(line)
        else:
            self.dropped += 1

    debug = info = warning = error = critical = exception = write

    def _write_until_stopped(self) -> None:
        while self._lines or not self._stopping:
            if not self._stopping:
                time.sleep(_WRITE_EVERY)
            lines = [self._lines.popleft() for _ in range(len(self._lines))]
            data = memoryview("\n".join([*lines, ""]).encode(errors="replace"))
            with contextlib.suppress(OSError):
                while data:
                    try:
                        data = data[os.write(2, data) :]
                    except BlockingIOError:
                        select.select([], [2], [])

    def _stop(self) -> None:
        self._stopping = True
        self._thread.join(_EXIT_WAIT)


_sink = _Sink()


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The admin listener's server quotes what it could not parse, which may hold the token.
        if "aiohttp.http_exceptions" not in str(record.exc_info and record.exc_info[0]):
            structlog.get_logger().log(
                record.levelno, record.getMessage(), logger=record.name, exc_info=record.exc_info
            )


def configure() -> None:
    if sys.stderr.isatty():
        _sink.console = structlog.dev.ConsoleRenderer(
            sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            _sink.console or structlog.processors.JSONRenderer(),
        ],
        logger_factory=lambda *_: _sink,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_FromLibraries()], level=logging.WARNING)
    _sink.start()


def write_json(line: str) -> None:
    """Pass on a line that is already JSON: the access log's, or a worker's."""
    if _sink.console:
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            line = _sink.console(None, "", json.loads(line))
    _sink.write(line)


def dropped_lines() -> int:
    return _sink.dropped
