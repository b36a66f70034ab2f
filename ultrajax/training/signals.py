"""SIGINT, SIGTERM and SIGHUP ask the loop to save and stop. A second request ends the process.

A hang-up is never that second request, nor the first of the two: a shutdown sends SIGTERM and
SIGHUP together.
"""

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any, ClassVar


class StopRequest:
    """A context manager. While one is open, the others on any thread give that one.

    Otherwise it does nothing off the main thread, where Python allows no handlers.
    """

    _open: ClassVar["StopRequest | None"] = None

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if StopRequest._open is None and threading.current_thread() is threading.main_thread():
            StopRequest._open = self
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
                    self._previous[number] = signal.signal(number, self._receive)
        return StopRequest._open or self

    def __exit__(self, *_: object) -> None:
        if StopRequest._open is self:
            StopRequest._open = None
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGHUP and self.signal_number is not None:
            return
        if self.signal_number not in (None, signal.SIGHUP):
            os._exit(128 + number)
        self.signal_number = number
        # Not through logging, which the interrupted code may be in the middle of.
        with contextlib.suppress(OSError):  # Ctrl-C also ends the `tee` that reads this.
            os.write(2, b"\nSaving before stopping. Send the signal again to stop at once.\n")
