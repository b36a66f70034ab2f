"""What a task provides, and what its loss is given."""

import abc
from collections.abc import Callable, Generator, Iterable
from typing import Any, ClassVar, NamedTuple

import jax

from ultrajax.config import Config
from ultrajax.data import Data
from ultrajax.data.batch import Array, Batch
from ultrajax.engine.forward import Forward
from ultrajax.engine.score import Score, Scorer
from ultrajax.models.base import LanguageModel
from ultrajax.models.context import Aux, Mode
from ultrajax.parallel.process_group import ProcessGroup
from ultrajax.training.state import TrainState

Batches = Generator[tuple[Any, dict[str, Any]], None, None]
"""What each step reads of the data, and the position after it."""

Place = Callable[[Any], Any]
"""Puts this process's `local_rows` of a tree of arrays on the devices."""


class TaskBatch(NamedTuple):
    """A `Batch`, with what a task's loss needs beside it."""

    inputs: Array
    targets: Array
    weights: Array
    starts: Array
    resets: Array
    given: Any = None  # arrays [rows, columns, ...], which are cut as the tokens are
    shared: Any = None  # arrays that every piece gets whole


class Tokens(NamedTuple):
    """What the model needs of each token, all [rows, columns], so any rectangle can be cut out."""

    inputs: jax.Array
    targets: jax.Array
    weights: jax.Array
    starts: jax.Array | None
    seeds: jax.Array
    given: Any = None  # see `TaskBatch`


class Step(NamedTuple):
    """Every piece divides by the whole step's counts, so that no split changes the result."""

    number: jax.Array
    targets: jax.Array  # that are not masked
    tokens: jax.Array | int
    loss_scale: jax.Array | float
    shared: Any = None  # see `TaskBatch`


class Task(abc.ABC):
    """A step reads `batches`, and turns one into its `inputs`; compiled, it is then `completed`."""

    has_dropout: ClassVar[bool] = True
    validates_text: ClassVar[bool] = True
    """Whether `score` is the scorer's cross-entropy."""
    sample: str | None = None
    """Of the latest step, for the run's samples."""

    def __init__(self, config: Config, inference: Forward) -> None:
        """Reads no data and no weights."""
        self.config, self.inference = config, inference

    def open(self, data: Data, process_group: ProcessGroup) -> dict[str, Any]:
        """Checks and loads what `inputs` and `score` need. A resume must get the same result."""
        return {}

    def batches(
        self, data: Data, rows: int, position: dict[str, Any] | None, local_rows: slice
    ) -> Batches:
        """This process's `local_rows` of steps of `rows` rows, from a saved `position`."""
        return data.batches(rows, position, local_rows)

    def input_shapes(self, batch: Batch) -> Any:
        """Those of `inputs`, from the shapes of the step's rows."""
        return batch

    def inputs(
        self, batch: Any, state: TrainState, step: int, place: Place, local_rows: slice
    ) -> tuple[Any, dict[str, float]]:
        """The compiled step's argument after `step` updates, and figures for the log."""
        return place(batch), {}

    def completed(self, state: TrainState, inputs: Any, parts: int) -> tuple[Any, Aux]:
        """Inside the step: the batch with what frozen models say of it, and side results.

        `parts` is the number of micro-batches.
        """
        return inputs, {}

    @abc.abstractmethod
    def loss(
        self, model: LanguageModel, features: jax.Array, piece: Tokens, step: Step, mode: Mode
    ) -> tuple[jax.Array, Aux]:
        """One piece's parts of the step's loss and figures, from features[rows, columns, D]."""

    def score(self, scorer: Scorer, state: TrainState, batches: Iterable[Batch]) -> Score:
        """Of held-out rows: the validation loss, and as `subsets` any further figures."""
        return scorer.score(state.params, batches)
