"""Distillation: the KL divergence from a teacher's next-token probabilities to the model's.

The teacher gives its features, and both heads are applied a chunk of tokens at a time.
Shapes: N tokens, V vocabulary.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from ultrajax.config import Config
from ultrajax.config.tasks import DistillConfig
from ultrajax.data import Data
from ultrajax.data.batch import Batch
from ultrajax.engine.forward import Forward
from ultrajax.engine.score import Scorer
from ultrajax.models.base import LanguageModel
from ultrajax.models.context import Aux, Mode
from ultrajax.models.weights import Params
from ultrajax.parallel.padding import trimmed
from ultrajax.parallel.process_group import ProcessGroup
from ultrajax.training.state import TrainState
from ultrajax.training.tasks.base import Place, Step, Task, TaskBatch, Tokens
from ultrajax.training.tasks.teacher import Teacher
from ultrajax_kernels.cross_entropy.chunked import in_chunks

Head = Callable[[jax.Array], jax.Array]
"""features[N, D] -> logits, float32[N, V]."""


class Taught(NamedTuple):
    batch: Batch
    teacher: Params


class Chunk(NamedTuple):
    """Every array leads with N."""

    features: jax.Array
    teacher_features: jax.Array
    targets: jax.Array
    weights: jax.Array


def divergence_and_cross_entropy(
    student: Head, teacher: Head, tokens: Chunk, temperature: float, row_bytes: int
) -> jax.Array:
    """Their weighted sums, float32[2]. The backward pass computes a chunk's logits again.

    The cross-entropy comes from the same logits, which the op of that name would compute anew.
    """

    @jax.checkpoint
    def sums(chunk: Chunk) -> jax.Array:
        logits = student(chunk.features)
        # The same tokenizer may be padded to another size in each model.
        taught = teacher(chunk.teacher_features)[:, : logits.shape[1]]
        wanted = jax.nn.log_softmax(taught / temperature)
        found = jax.nn.log_softmax(logits / temperature)[:, : wanted.shape[1]]
        divergence = (jnp.exp(wanted) * (wanted - found)).sum(1)
        is_target = chunk.targets[:, None] == jnp.arange(logits.shape[1])
        losses = jax.nn.logsumexp(logits, 1) - jnp.where(is_target, logits, 0).sum(1)
        return (jnp.stack([divergence, losses]) * chunk.weights).sum(1)

    return jax.lax.map(sums, in_chunks(tokens, row_bytes)).sum(0)


class Distill(Task):
    def __init__(self, config: Config, inference: Forward) -> None:
        super().__init__(config, inference)
        self.keys = cast(DistillConfig, config.training.task)
        self.teacher = Teacher(self.keys.teacher, config, inference)
        self._scorer = Scorer(self.teacher.forward, config.training.isolate_documents)

    def open(self, data: Data, process_group: ProcessGroup) -> dict[str, Any]:
        return {"teacher": self.teacher.load(data.tokenizer, process_group)}

    def input_shapes(self, batch: Batch) -> Taught:
        return Taught(batch, self.teacher.shapes())

    def inputs(
        self, batch: Batch, state: TrainState, step: int, place: Place, local_rows: slice
    ) -> tuple[Taught, dict[str, float]]:
        return Taught(place(batch), self.teacher.params), {}

    def completed(self, state: TrainState, inputs: Taught, parts: int) -> tuple[TaskBatch, Aux]:
        batch, teacher = inputs
        # Of the shared weights only the head is read, so only that is ever gathered.
        shared = jax.tree.map(trimmed, teacher, self.teacher.blueprint.shapes())
        return TaskBatch(*batch, self._scorer.features(teacher, batch, parts), shared), {}

    def loss(
        self, model: LanguageModel, features: jax.Array, piece: Tokens, step: Step, mode: Mode
    ) -> tuple[jax.Array, Aux]:
        keys, teacher = self.keys, self.teacher.blueprint.bind(step.shared)
        tokens = Chunk(features, piece.given, piece.targets, piece.weights / step.targets)
        divergence, cross_entropy = divergence_and_cross_entropy(
            functools.partial(model.logits, mode=mode),
            functools.partial(teacher.logits, mode=Mode(piece.given.dtype)),
            jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tokens),
            keys.temperature,
            row_bytes=4 * model.vocab_size,
        )
        taught = (1 - keys.text_weight) * keys.temperature**2 * divergence
        figures = {"kl": divergence, "text_loss": cross_entropy}
        return taught + keys.text_weight * cross_entropy, figures
