"""The loggers whose messages go to the terminal and to a run's training.log."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

from ultrajax.urls import redact

LOGGERS = tuple(map(logging.getLogger, ("ultrajax", "ultrajax_kernels")))
BACKGROUND_RUN = "background-run"  # begins the name of a thread that trains beside the main one

_run_name: ContextVar[str | None] = ContextVar("run_name", default=None)


def in_background_run() -> bool:
    """Such a run shows only its warnings on the terminal."""
    return threading.current_thread().name.startswith(BACKGROUND_RUN)


@contextlib.contextmanager
def naming_run(name: str) -> Iterator[None]:
    """This thread's messages are that run's, in a process that trains several."""
    before = _run_name.set(name)
    try:
        yield
    finally:
        _run_name.reset(before)


def run_name() -> str | None:
    return _run_name.get()


def run_threads(count: int | None, prefix: str) -> ThreadPoolExecutor:
    """A pool whose messages belong to the same run as this thread's."""
    return ThreadPoolExecutor(count, prefix, initializer=_run_name.set, initargs=(run_name(),))


def say(line: str) -> None:
    """Looks `sys.stderr` up for every line, as the progress bar swaps it to print above itself."""
    try:
        print(redact(line), file=sys.stderr, flush=True)
    except OSError:  # A pipe or terminal that has closed must not keep a run from saving.
        silence(2)


def silence(descriptor: int) -> None:
    """Python flushes once more on exit, which must not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            run = f"{name}: " if (name := run_name()) else ""
            say(f"warning: {run}{self.format(record)}")
        elif getattr(record, "on_terminal", not in_background_run()):
            say(self.format(record))


def log_to_terminal(level: int = logging.NOTSET) -> logging.Handler:
    handler = _StandardError(level)
    for logger in LOGGERS:
        logger.addHandler(handler)
        logger.propagate = False  # Orbax gives the root logger a handler, which would repeat us
    return handler
