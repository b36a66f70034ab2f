"""The loggers whose messages go to the terminal and to a run's training.log."""

import logging
import threading

LOGGERS = tuple(map(logging.getLogger, ("ultrajax", "ultrajax_kernels")))
BACKGROUND_RUN = "background-run"  # begins the name of a thread that trains beside the main one


def in_background_run() -> bool:
    """Such a run shows only its warnings on the terminal."""
    return threading.current_thread().name.startswith(BACKGROUND_RUN)
