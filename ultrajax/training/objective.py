"""What one rectangle of tokens, on one device, adds to the quantity that a step minimises."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax.engine.forward import Forward
from ultrajax.models.base import LanguageModel
from ultrajax.models.context import Aux, Carry, Context, Mode
from ultrajax.models.weights import Params
from ultrajax.parallel.sharding import Partitioner
from ultrajax.training.tasks.base import Step, Task, Tokens


@dataclasses.dataclass(frozen=True)
class Objective:
    """Outside the mode `training` it is the task's loss alone: no dropout, no side results."""

    forward: Forward
    task: Task

    @property
    def partitioner(self) -> Partitioner:
        return self.forward.partitioner

    @property
    def mode(self) -> Mode:
        return self.forward.mode

    def in_mode(self, **fields: Any) -> "Objective":
        return Objective(self.forward.in_mode(**fields), self.task)

    def splitting_rows(self) -> "Objective":
        return dataclasses.replace(self, forward=self.forward.splitting_rows())

    def bind(self, params: Params) -> LanguageModel:
        return self.forward.bind(params)

    def context(self, piece: Tokens, step: Step, carry: Carry | None = None) -> Context:
        # A prompt has no weight either, but it is no padding: a target follows it.
        length = piece.weights.shape[1]
        columns = jnp.arange(length) + self.mode.first_index("length", length)
        last = jnp.where(piece.weights != 0, columns, -1).max(1)
        real = columns <= self.mode.reduce_over(["length"], jax.lax.pmax, last)[:, None]
        seeds = piece.seeds if self.task.has_dropout else None
        return self.forward.context(
            piece.inputs, carry, starts=piece.starts, real=real, seeds=seeds, step=step.number
        )

    def loss(
        self, model: LanguageModel, features: jax.Array, piece: Tokens, step: Step
    ) -> tuple[jax.Array, Aux]:
        return self.task.loss(model, features, piece, step, self.mode)

    def aux(self, aux: Aux, piece: Tokens, step: Step) -> Aux:
        """From sums over the piece's rows to its part of the means over the step's."""
        if not self.mode.training:
            return {}
        share = piece.inputs.shape[1] / step.tokens
        # Counts stay whole numbers, which add up alike under any split.
        return {name: x if x.dtype == jnp.int32 else x * share for name, x in aux.items()}

    def scaled(self, loss: jax.Array, step: Step) -> jax.Array:
        """What to differentiate. The devices of a tensor split all have the same loss."""
        return loss * (step.loss_scale / self.partitioner.tensor)
