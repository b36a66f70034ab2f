"""The loggers whose messages go to the terminal and to a run's training.log."""

import logging

LOGGERS = tuple(map(logging.getLogger, ("ultrajax", "ultrajax_kernels")))
