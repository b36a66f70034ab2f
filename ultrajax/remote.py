"""What reading from the Hub and from URLs share: large blocks, patience, and what a failure means.

fsspec and the Hub's client make the requests.
"""

import json
import logging
import re
import time
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar, cast

from ultrajax.errors import InputError, UltrajaxError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Refusal = Callable[[Exception], UltrajaxError]

# The Hub allows an anonymous address 3,000 requests for files in five minutes: 160 MB/s of these.
BLOCK_BYTES = 1 << 24
FIRST_WAIT_SECONDS = 1.0
FIRST_CONTACT_ATTEMPTS = 4  # a wrong address should fail in seconds
ATTEMPTS = 10  # and a run should outlast four minutes of trouble
_LONGEST_WAIT_SECONDS = 60
_RATE_WINDOW_SECONDS = 300


def retrying(
    action: Callable[[], Result], name: str, refusal: Refusal, attempts: int = ATTEMPTS
) -> Result:
    """Repeats `action` while it fails in a way that may pass, and then raises its `refusal`.

    fsspec repeats no request, and the Hub's client only some, for half a minute.
    """
    attempt = 1
    while True:
        try:
            return action()
        except UltrajaxError:
            raise
        except Exception as error:  # the clients' errors share no base class
            if attempt == attempts or is_lasting(error):
                raise refusal(error) from None  # the cause spells out the URL, secrets and all
            wait = min(FIRST_WAIT_SECONDS * 2 ** (attempt - 1), _LONGEST_WAIT_SECONDS)
            wait = max(wait, _requested_wait(error))
            logger.warning("%s: %s; trying again in %g s.", name, describe(error), wait)
        time.sleep(wait)
        attempt += 1


def open_remote(file_system: Any, path: str, size: int, name: str, refusal: Refusal) -> BinaryIO:
    """A file of fsspec's, read ahead by a block at each request."""
    options = {"size": size, "block_size": BLOCK_BYTES, "cache_type": "readahead"}
    file = retrying(lambda: file_system.open(path, "rb", **options), name, refusal)
    fetch = file.cache.fetcher
    file.cache.fetcher = lambda begin, end: retrying(lambda: fetch(begin, end), name, refusal)
    return cast(BinaryIO, file)


def refusal_for(error: Exception, message: str, advice: str) -> UltrajaxError:
    """`advice` is for a failure that trying again cannot mend."""
    if is_lasting(error):
        return InputError(f"{message} ({describe(error)}). {advice}.")
    advice = "Check the connection and the free disk space, and run the command again"
    return UltrajaxError(f"{message} ({describe(error)}). {advice}.")


def is_lasting(error: BaseException) -> bool:
    if status := status_of(error):
        return status < 500 and status not in (408, 429)
    cause = _causes(error)[-1]
    is_garbled = isinstance(cause, json.JSONDecodeError)  # as a page about maintenance
    return isinstance(cause, ValueError | PermissionError) and not is_garbled


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of fsspec or of the Hub's client."""
    for cause in _causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status := status or getattr(cause, "status", None):
            return int(status)
    # fsspec reports a 404 so, and any other failure as this with its cause.
    return 404 if type(_causes(error)[-1]) is FileNotFoundError else None


def describe(error: BaseException) -> str:
    """The cause of a failure, without the address or headers, which may hold credentials."""
    if status := status_of(error):
        return f"HTTP {status}"
    cause = _causes(error)[-1]
    return getattr(cause, "strerror", None) or type(cause).__name__


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *(_causes(error.__cause__) if error.__cause__ else [])]


def _requested_wait(error: Exception) -> int:
    for cause in _causes(error):
        headers = getattr(getattr(cause, "response", cause), "headers", None) or {}
        reset = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
        if (seconds := reset[1] if reset else headers.get("Retry-After", "")).isdecimal():
            return min(int(seconds), _RATE_WINDOW_SECONDS) + bool(reset)
    return 0
