"""Direct preference optimisation, with the IPO and SimPO losses.

A row holds a pair: the chosen side, and then the rejected one as a second document.
Shapes: R rows of T tokens.
"""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from ultrajax.config import Config
from ultrajax.config.tasks import DpoConfig
from ultrajax.data.batch import Batch
from ultrajax.engine.forward import Forward
from ultrajax.engine.score import Score, Scorer
from ultrajax.models.base import LanguageModel
from ultrajax.models.context import Aux, Mode
from ultrajax.training.methods.reference import reference_params
from ultrajax.training.state import TrainState
from ultrajax.training.tasks.base import Step, Task, TaskBatch, Tokens


class Given(NamedTuple):
    sides: jax.Array  # float32[R, T, 2]: 1 for the targets of the chosen reply, and of the rejected
    reference: jax.Array  # float32[R, T]: its log-probabilities; 0 for SimPO


def pair_figures(keys: DpoConfig, log_probs: jax.Array, given: Given, mode: Mode) -> Aux:
    """Each pair's `loss` and what is logged of it, float32[R]."""
    log_ratios = (log_probs - given.reference)[..., None]
    sums, lengths = (mode.sum_over("length", (x * given.sides).sum(1)) for x in (log_ratios, 1))
    means = sums / jnp.maximum(lengths, 1)
    chosen, rejected = keys.beta * (means if keys.loss == "simpo" else sums).T
    if keys.loss == "ipo":  # per token, as its authors ran it
        loss = jnp.square(means[:, 0] - means[:, 1] - 1 / (2 * keys.beta))
    else:
        loss = -jax.nn.log_sigmoid(chosen - rejected - (keys.margin if keys.loss == "simpo" else 0))
    return {
        "loss": loss,
        "accuracy": (chosen > rejected).astype(jnp.float32),
        "margin": chosen - rejected,
        "reward/chosen": chosen,
        "reward/rejected": rejected,
    }


class Dpo(Task):
    has_dropout = False  # or the model would differ from its reference before any step
    validates_text = False

    def __init__(self, config: Config, inference: Forward) -> None:
        super().__init__(config, inference)
        self.keys = cast(DpoConfig, config.training.task)
        self._scorer = Scorer(inference, isolate_documents=True)
        self._scored = inference.jit(self._figures, out_shardings=inference.replicated)

    def completed(self, state: TrainState, inputs: Batch, parts: int) -> tuple[TaskBatch, Aux]:
        pairs = jnp.float32(len(inputs.inputs))
        return TaskBatch(*inputs, self._given(state, inputs, parts), pairs), {}

    def loss(
        self, model: LanguageModel, features: jax.Array, piece: Tokens, step: Step, mode: Mode
    ) -> tuple[jax.Array, Aux]:
        log_probs = -model.token_losses(features, piece.targets, mode)
        figures = pair_figures(self.keys, log_probs, piece.given, mode)
        # The devices that share a row's length all have its figures.
        parts = {k: v.sum() / (step.shared * mode.shards("length")) for k, v in figures.items()}
        return parts.pop("loss"), parts

    def score(self, scorer: Scorer, state: TrainState, batches: Iterable[Batch]) -> Score:
        sums: dict[str, Any] = collections.defaultdict(float)
        pairs, weights = 0, state._replace(optimizer=None)  # type: ignore[arg-type]
        for batch in batches:
            real = np.flatnonzero(batch.weights.any(1))
            pairs += len(real)
            for name, values in jax.device_get(self._scored(weights, scorer.placed(batch))).items():
                sums[name] += float(values[real].sum(dtype=np.float64))
        loss = sums.pop("loss")
        return Score(loss, pairs, {f"val_{name}": total / pairs for name, total in sums.items()})

    def _figures(self, state: TrainState, batch: Batch) -> Aux:
        log_probs = self._scorer.log_probs(state.params, batch)
        return pair_figures(self.keys, log_probs, self._given(state, batch, 1), self.inference.mode)

    def _given(self, state: TrainState, batch: Batch, parts: int) -> Given:
        side = jnp.cumsum(batch.starts, axis=1) - 1
        sides = jax.nn.one_hot(side, 2) * batch.weights[..., None]
        if not self.keys.needs_reference:
            return Given(sides, jnp.zeros_like(batch.weights))
        return Given(sides, self._scorer.log_probs(reference_params(state), batch, parts))
