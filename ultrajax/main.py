"""The command line: `python -m ultrajax.main [COMMAND] ...`, also installed as `ultrajax`."""

import logging
import signal
import sys
from collections.abc import Sequence

from ultrajax import buckets, commands
from ultrajax.errors import UltrajaxError
from ultrajax.loggers import LOGGERS, log_to_terminal, say, silence


def main(argv: Sequence[str] | None = None) -> int:
    handler = log_to_terminal()
    for logger in LOGGERS:
        logger.setLevel(logging.INFO)
    try:
        commands.run(sys.argv[1:] if argv is None else argv)
    except UltrajaxError as error:
        say(f"ultrajax: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `generate | head`
        silence(sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if not buckets.is_failed_request(error):
            raise
        say(f"ultrajax: A request to the bucket failed: {str(error) or type(error).__name__}")
        return 1
    finally:
        for logger in LOGGERS:
            logger.removeHandler(handler)
            logger.propagate = True
    return 0


if __name__ == "__main__":
    sys.exit(main())
