"""Turns the step's metrics into log lines without making the device wait for the host."""

import contextlib
import logging
import time
from collections.abc import Iterator

import jax

from ultrajax.errors import Diverged
from ultrajax.runs.directory import RunDirectory
from ultrajax.training.callbacks import Callbacks
from ultrajax.training.chips import peak_flops
from ultrajax.training.loop import Hook, LoopState
from ultrajax.training.program import Program
from ultrajax.training.progress import Progress
from ultrajax.training.step import Metrics

logger = logging.getLogger(__name__)


class Monitor(Hook):
    """A step's line is written once the next step is queued behind it.

    A callback that may stop the run gets its line at once, so that the run stops at that step.
    """

    def __init__(
        self, program: Program, run: RunDirectory, callbacks: Callbacks, shown: bool
    ) -> None:
        self.last_line: dict[str, float] = {}
        self._program, self._run, self._callbacks, self._shown = program, run, callbacks, shown
        self._spending = program.length.spending
        self._peak_flops = (peak_flops(program.device.device_kind) or 0) * program.layout.devices
        self._waiting: tuple[int, Metrics] | None = None
        self._newest: Metrics | None = None
        self._resources = contextlib.ExitStack()

    def start(self, loop: LoopState) -> None:
        last_step = self._program.length.last_step
        progress = Progress(loop.step, last_step, self._spending, self._shown)
        self._progress = self._resources.enter_context(progress)
        self._timed_step, self._timed_at = loop.step, time.perf_counter()

    def observe(self, loop: LoopState) -> None:
        self._write_waiting()
        self._newest = loop.metrics
        if not self._program.length.logs_at(loop.step):
            return
        for value in loop.metrics.values():
            value.copy_to_host_async()
        self._waiting = loop.step, loop.metrics
        if self._callbacks.listen_to("on_log"):
            with self.paused():
                self._callbacks.emit("on_log", loop.step, self.last_line)

    def close(self) -> None:
        self._resources.close()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for the device, and keeps the time spent inside out of tokens/s."""
        self._write_waiting()
        if self._newest is not None:
            self._check_skipped(int(self._newest["skipped_in_a_row"]))
        started = time.perf_counter()
        yield
        self._timed_at += time.perf_counter() - started

    def _write_waiting(self) -> None:
        if self._waiting is None:
            return
        (step, metrics), self._waiting = self._waiting, None
        line = {name: value.item() for name, value in jax.device_get(metrics).items()}
        now = time.perf_counter()
        spending, seconds = self._spending, now - self._timed_at
        line["tokens"] = spending.tokens(step)
        line["tokens_per_s"] = (line["tokens"] - spending.tokens(self._timed_step)) / seconds
        if self._peak_flops:
            flops = spending.flops(step) - spending.flops(self._timed_step)
            line["mfu"] = flops / seconds / self._peak_flops
        self._timed_step, self._timed_at = step, now

        in_a_row = line.pop("skipped_in_a_row")
        if line["skipped_steps"] > self.last_line.get("skipped_steps", 0):
            logger.warning("%d non-finite steps were skipped so far.", line["skipped_steps"])
        self.last_line = line
        self._run.metrics.write(step, line)
        self._progress.show(step, line)
        self._run.checkpoints.check()
        self._check_skipped(in_a_row)

    def _check_skipped(self, in_a_row: int) -> None:
        limit = self._program.config.training.max_skipped_steps
        if in_a_row >= limit:
            raise Diverged(
                f"The loss or its gradient was not finite for {limit} steps in a row "
                "(training.max_skipped_steps). Earlier checkpoints are untouched. Try a lower "
                "optimizer.learning_rate, a longer warm-up, optimizer.grad_clip_norm = 1, or "
                "training.precision = bfloat16 or float32."
            )
