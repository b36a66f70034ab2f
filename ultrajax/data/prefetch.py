"""Running a generator on a thread of its own, ahead of its consumer."""

import contextlib
import contextvars
import queue
import sys
import threading
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

from ultrajax.errors import UltrajaxError

Item = TypeVar("Item")
Producer = Callable[[threading.Event], Generator[Item, None, None]]

_JOIN_SECONDS = 5


class Prefetcher(Generic[Item]):
    """`produce` gives endless items, and should return soon after its event is set.

    Grain's prefetcher waits for its thread without end when it is closed. A run that is told to
    stop cannot wait out a silent server or the Hub's rate limit.
    """

    def __init__(self, produce: Producer[Item], ahead: int) -> None:
        self._stopped = threading.Event()
        self._room = threading.Semaphore(ahead)
        self._items: queue.SimpleQueue[Item | Exception] = queue.SimpleQueue()
        context = contextvars.copy_context()  # tells which run its warnings belong to
        self._thread = threading.Thread(
            target=context.run, args=(self._run, produce), name="ultrajax-prefetch", daemon=True
        )
        self._thread.start()

    def take(self) -> Item:
        """The next item. An error is raised where the item that it cost would have come."""
        item = self._items.get()
        if isinstance(item, Exception):
            self._items.put(item)
            raise item
        self._room.release()
        return item

    def close(self) -> None:
        self._stopped.set()
        self._room.release()
        self._items.put(RuntimeError("The prefetcher is closed."))
        if not sys.is_finalizing():
            self._thread.join(_JOIN_SECONDS)

    def _run(self, produce: Producer[Item]) -> None:
        try:
            with contextlib.closing(produce(self._stopped)) as items:
                while self._room.acquire() and not self._stopped.is_set():
                    self._items.put(next(items))
        except Exception as error:
            self._items.put(error)
        except BaseException as error:  # as a Rust library's panic
            self._items.put(UltrajaxError(f"A data worker died: {error!r}"))
