"""The loggers whose messages go to the terminal and to a run's training.log."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from ultrajax.urls import redact

LOGGERS = tuple(map(logging.getLogger, ("ultrajax", "ultrajax_kernels")))
BACKGROUND_RUN = "background-run"  # begins the name of a thread that trains beside the main one

_run_prefix = ContextVar("run_prefix", default="")


def in_background_run() -> bool:
    """Such a run shows only its warnings on the terminal."""
    return threading.current_thread().name.startswith(BACKGROUND_RUN)


@contextlib.contextmanager
def naming_run(name: str) -> Iterator[None]:
    """This thread's warnings name the run, for a terminal that several runs share."""
    before = _run_prefix.set(f"{name}: ")
    try:
        yield
    finally:
        _run_prefix.reset(before)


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
            say(f"warning: {_run_prefix.get()}{self.format(record)}")
        elif getattr(record, "on_terminal", not in_background_run()):
            say(self.format(record))


def log_to_terminal(level: int = logging.NOTSET) -> logging.Handler:
    handler = _StandardError(level)
    for logger in LOGGERS:
        logger.addHandler(handler)
        logger.propagate = False  # Orbax gives the root logger a handler, which would repeat us
    return handler
