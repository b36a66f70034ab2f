"""Drives the trainer's own step, without its logs, validation and saves."""

import contextlib
import itertools
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks.timing import STEP_CALLS, median_ms
from ultrajax.data import Data
from ultrajax.data.batch import Batch
from ultrajax.training.methods.base import Metrics
from ultrajax.training.program import Program
from ultrajax.training.state import TrainState

MEAN_DOCUMENT = 512  # tokens, where documents are isolated


class Stepper:
    """Holds the state, which each step uses up and replaces."""

    def __init__(self, program: Program, state: TrainState | None = None) -> None:
        self._program = program
        self._step = program.compile_step()
        self.state = program.init_state() if state is None else state

    def step(self, batch: Batch) -> Metrics:
        self.state, metrics = self._step(self.state, batch)
        return metrics

    def train(self, data: Data) -> Iterator[Metrics]:
        """The whole run, a step at a time."""
        program = self._program
        with contextlib.closing(data.batches(program.rows_per_step)) as batches:
            for batch, _ in itertools.islice(batches, program.length.total_steps):
                yield self.step(program.place(batch))

    def wait(self) -> None:
        jax.block_until_ready(self.state)

    def step_ms(self, batch: Batch) -> float:
        return median_ms(lambda: self.step(batch), lambda _: self.wait(), STEP_CALLS)


def random_batch(program: Program) -> Batch:
    """Uniform tokens. A smaller batch holds the first rows of a larger one."""
    rows, length = program.rows_per_step, program.config.training.block_size
    generator = np.random.default_rng(0)
    tokens = generator.integers(program.blueprint.vocab_size, size=(rows, length + 1))
    starts = np.tile(np.arange(length) == 0, (rows, 1))
    if program.config.training.isolate_documents:
        starts |= tokens[:, :-1] % MEAN_DOCUMENT == 0
    batch = Batch(
        inputs=tokens[:, :-1].astype(np.int32),
        targets=tokens[:, 1:].astype(np.int32),
        weights=np.ones((rows, length), np.float32),
        starts=starts,
        resets=np.ones(rows, bool),
    )
    return program.place(batch)
