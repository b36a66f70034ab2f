"""The command line: `python -m ultrajax.main [COMMAND] ...`, also installed as `ultrajax`."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from ultrajax import buckets, commands
from ultrajax.errors import UltrajaxError
from ultrajax.loggers import LOGGERS, TerminalFormatter, in_background_run
from ultrajax.urls import redact


def _say(line: str) -> None:
    """Looks `sys.stderr` up for every line, as the progress bar swaps it to print above itself."""
    try:
        print(redact(line), file=sys.stderr, flush=True)
    except OSError:  # A pipe or terminal that has closed must not keep a run from saving.
        _silence(2)


def _silence(descriptor: int) -> None:
    """Python flushes once more on exit, which must not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        if is_warning or getattr(record, "on_terminal", not in_background_run()):
            _say(self.format(record))


def main(argv: Sequence[str] | None = None) -> int:
    handler = _StandardError()
    handler.setFormatter(TerminalFormatter())
    for logger in LOGGERS:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        logger.propagate = False  # Orbax gives the root logger a handler, which would repeat us
    try:
        commands.run(sys.argv[1:] if argv is None else argv)
    except UltrajaxError as error:
        _say(f"ultrajax: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `generate | head`
        _silence(sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if not buckets.is_failed_request(error):
            raise
        _say(f"ultrajax: A request to the bucket failed: {str(error) or type(error).__name__}")
        return 1
    finally:
        for logger in LOGGERS:
            logger.removeHandler(handler)
            logger.propagate = True
    return 0


if __name__ == "__main__":
    sys.exit(main())
