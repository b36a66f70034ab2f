"""Overlaps the steps of small runs on a CPU, where one run leaves cores idle.

Each run has a thread, but they take turns: a run lets the others go on only while it waits for its
step. So all but the steps happens one at a time, and the runs share programs without further locks.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
from jaxlib.xla_client import execution_stream_id

from ultrajax.errors import Interrupted
from ultrajax.loggers import BACKGROUND_RUN
from ultrajax.training.loop import Hook, LoopState
from ultrajax.training.memory import step_memory
from ultrajax.training.program import Program
from ultrajax.training.signals import StopRequest

_MOST_RUNS = 8
_SHARED_BYTES = 2**30  # for all steps under way; a larger step fills the cores by itself


def runs_at_once(programs: Sequence[Program]) -> int:
    """How many runs with these stages to overlap."""
    first = programs[0]
    logging = first.config.logging
    # A process has one W&B run and one profile, and collectives that overlap can deadlock.
    is_alone = logging.wandb.enabled or logging.profile_steps or first.layout.devices > 1
    if is_alone or first.device.platform != "cpu":
        return 1
    needed = max(step_memory(program) or _SHARED_BYTES for program in programs)
    return max(min(os.cpu_count() or 1, _MOST_RUNS, _SHARED_BYTES // needed), 1)


class Overlap(Hook):
    """Does `jobs`, each of which trains a run of the same size with this hook."""

    def __init__(self, jobs: Sequence[Callable[[], None]]) -> None:
        self._waiting = list(reversed(jobs))
        self._turn = threading.Lock()
        self._stop = StopRequest()
        self._resources = contextlib.ExitStack()
        self._helpers: list[Future[None]] = []

    def run_all(self) -> None:
        """On this thread, until a run that starts its steps proves small enough for more."""
        with self._resources:
            self._work()
        for helper in self._helpers:
            helper.result()
        if self._stop.signal_number is not None:
            raise Interrupted(self._stop.signal_number)

    def admit(self, programs: Sequence[Program]) -> None:
        """Call it once a run's programs are compiled."""
        if self._helpers or not self._waiting:
            return
        if count := min(runs_at_once(programs) - 1, len(self._waiting)):
            self._stop = self._resources.enter_context(StopRequest())
            pool = self._resources.enter_context(ThreadPoolExecutor(count, BACKGROUND_RUN))
            self._helpers = [pool.submit(self._help, stream + 1) for stream in range(count)]

    def observe(self, loop: LoopState) -> None:
        if self._helpers:
            self._turn.release()
            try:
                jax.block_until_ready(loop.metrics)
            finally:
                self._turn.acquire()

    def _help(self, stream: int) -> None:
        with execution_stream_id(stream):  # XLA runs the programs of one stream in order
            self._work()

    def _work(self) -> None:
        with self._turn:
            try:
                while self._waiting and self._stop.signal_number is None:
                    self._waiting.pop()()
            finally:
                self._waiting.clear()
