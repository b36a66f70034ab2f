"""The loggers whose messages go to the terminal and to a run's training.log."""

import contextlib
import logging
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


class TerminalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        lead = f"warning: {_run_prefix.get()}" if record.levelno >= logging.WARNING else ""
        return redact(lead + super().format(record))
