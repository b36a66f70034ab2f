"""How the hosts of a run talk: small JSON messages through the store of `jax.distributed`.

Unlike a collective, a message waits for no device, can be sent from any thread, and is given up
when another process has failed.
"""

import collections
import contextlib
import itertools
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from ultrajax.errors import Interrupted, UltrajaxError

T = TypeVar("T")

_POLL_SECONDS = 0.1
_POLLS_PER_SECOND = 500  # of all processes together, since one of them answers them all
GRACE_SECONDS = 5  # for every process to notice a failure and end in good order


class PeerFailed(UltrajaxError):
    def __init__(self, rank: int, status: int, message: str) -> None:
        super().__init__(f"Process {rank}: {message}")
        self.exit_status = status


class ProcessGroup:
    """By default a single process. Process 0 is the main one, which writes the run's records."""

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None, name: str = "") -> None:
        self.rank = rank
        self.size = size
        self.is_main = rank == 0
        self.poll_seconds = max(_POLL_SECONDS, size / _POLLS_PER_SECOND)
        self._store = store
        self._name = name
        self._rounds: collections.Counter[str] = collections.Counter()
        self._failures: list[PeerFailed] = []

    def gather(
        self, topic: str, value: Any = None, cancelled: threading.Event | None = None
    ) -> list[Any]:
        """Every process's `value`, once all have given one. A topic takes one thread at a time.

        Setting `cancelled` ends the wait with an error, and the topic's use.
        """
        return self._gather(topic, value, gives_up=True, cancelled=cancelled)

    def broadcast(self, topic: str, make: Callable[[], Any]) -> Any:
        return self.gather(topic, make() if self.is_main else None)[0]

    def all_give(self, topic: str, value: Any) -> bool:
        """Whether every process gives this same `value` within GRACE_SECONDS. Ask a topic once."""
        too_late = threading.Event()
        timer = threading.Timer(GRACE_SECONDS, too_late.set)
        timer.start()
        try:
            return self.gather(topic, value, too_late) == [value] * self.size
        except UltrajaxError:
            return False
        finally:
            timer.cancel()

    def in_lockstep(self, topic: str, items: Iterator[T]) -> Iterator[T]:
        """Yields each item once every process has its own. They must have equally many.

        If one cannot get an item, all raise there, and none is left waiting in a collective.
        """
        while True:
            try:
                found = list(itertools.islice(items, 1))
            except Exception as error:
                self.gather(topic, _status_and_message(error))
                raise
            for rank, failure in enumerate(self.gather(topic)):
                if failure:
                    raise PeerFailed(rank, *failure)
            if not found:
                return
            yield found[0]

    def is_waiting(self, topic: str) -> bool:
        """Whether a process has begun the next `gather` of `topic`."""
        return bool(self._read(f"{topic}/{self._rounds[topic]}"))

    def announce(self, error: BaseException) -> None:
        """Tells the others that this process cannot go on."""
        if self.size == 1 or isinstance(error, PeerFailed) or self.rank in self._read("failed"):
            return
        self._post("failed", _status_and_message(error))

    @contextlib.contextmanager
    def ending_together(self) -> Iterator[None]:
        """If one process fails inside, all do. Those stuck in a collective are ended by force."""
        if self.size == 1:
            yield
            return
        ended = threading.Event()
        watcher = threading.Thread(
            target=self._watch, args=(ended,), name="process_group", daemon=True
        )
        watcher.start()
        stop = None
        try:
            yield
        except Interrupted as agreed:
            stop = agreed
        except BaseException as error:
            self.announce(error)
            raise
        finally:
            self._gather("end", None, gives_up=False)
            ended.set()
            watcher.join()
        for outcome in filter(None, [*self._read_failures(), stop]):
            raise outcome

    def _gather(
        self, topic: str, value: Any, gives_up: bool, cancelled: threading.Event | None = None
    ) -> list[Any]:
        if self.size == 1:
            return [value]
        number = self._rounds[topic]
        self._post(f"{topic}/{number}", value)
        pause = self.poll_seconds / 64
        while len(values := self._read(f"{topic}/{number}")) < self.size:
            if gives_up and self._failures:
                raise self._failures[0]
            if cancelled and cancelled.is_set():
                raise UltrajaxError(f"Gave up waiting for {topic}.")
            time.sleep(pause)
            pause = min(2 * pause, self.poll_seconds)
        self._rounds[topic] += 1
        if number:  # All have posted this round, so all have read the one before.
            self._store.key_value_delete(f"{self._name}/{topic}/{number - 1}/{self.rank}")
        return [values[rank] for rank in range(self.size)]

    def _watch(self, ended: threading.Event) -> None:
        try:
            while not self._failures:
                if ended.wait(self.poll_seconds):
                    return
                self._failures = self._read_failures()
        except RuntimeError as error:
            self._exit([UltrajaxError(f"Lost the connection to process 0: {error}")])
        if not ended.wait(GRACE_SECONDS):
            # An exit breaks the others' collectives, so all get here first and report the cause.
            # Process 0 hosts the store and exits last: JAX aborts any process that loses it.
            time.sleep((1 + self.is_main) * (1 + self.poll_seconds))
            self._exit(self._failures)

    def _exit(self, failures: list[Any]) -> NoReturn:
        with contextlib.suppress(OSError):  # Nobody may be reading any more.
            for failure in failures:
                print(f"ultrajax: {failure}", file=sys.stderr, flush=True)
        os._exit(failures[0].exit_status)

    def _read_failures(self) -> list[PeerFailed]:
        return [PeerFailed(rank, *told) for rank, told in sorted(self._read("failed").items())]

    def _post(self, folder: str, value: Any) -> None:
        key = f"{self._name}/{folder}/{self.rank}"
        self._store.key_value_set(key, json.dumps(value), allow_overwrite=True)

    def _read(self, folder: str) -> dict[int, Any]:
        entries = self._store.key_value_dir_get(f"{self._name}/{folder}/")
        return {int(key.rpartition("/")[2]): json.loads(value) for key, value in entries}


def _status_and_message(error: BaseException) -> tuple[int, str]:
    if isinstance(error, UltrajaxError):
        return error.exit_status, str(error)
    if isinstance(error, KeyboardInterrupt):
        return 130, "Interrupted."
    return 1, "".join(traceback.format_exception(error))


SINGLE_PROCESS = ProcessGroup()
