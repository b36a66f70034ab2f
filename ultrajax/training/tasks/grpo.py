"""Group relative policy optimisation, with the DAPO and Dr. GRPO losses.

A step samples, has the host reward the samples, and takes one update from them. They come from
the very weights that learn, so the probability ratio is 1 and there is nothing to clip.
Shapes: P prompts, G completions of each, R = P x G rows of T tokens, K rewards.
"""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from ultrajax.config import Config
from ultrajax.config.tasks import GrpoConfig
from ultrajax.data import Data
from ultrajax.data.batch import Array, Batch
from ultrajax.data.prompts import Prompt
from ultrajax.engine.forward import Forward
from ultrajax.engine.score import Score, Scorer
from ultrajax.errors import InputError, UltrajaxError
from ultrajax.models.base import LanguageModel
from ultrajax.models.context import Aux, Mode
from ultrajax.parallel.process_group import ProcessGroup
from ultrajax.training.methods import gdpo
from ultrajax.training.methods.reference import reference_params
from ultrajax.training.state import TrainState
from ultrajax.training.tasks.base import Batches, Place, Step, Task, TaskBatch, Tokens
from ultrajax.training.tasks.checkable import require_answers
from ultrajax.training.tasks.rewards import Completion, Rewards, Scores
from ultrajax.training.tasks.rollouts import Group, Sampler, rows_of

logger = logging.getLogger(__name__)

_STD_EPSILON = 1e-4
_MOST_FAILED_PROMPTS = 8  # in a row, in steps that have no reward at all


class Rewarded(NamedTuple):
    """What the compiled step is given."""

    batch: Batch
    rewards: Array  # float32[P, G, K]
    valid: Array  # bool[P, G]: False for a completion that is left out


class Given(NamedTuple):
    """All float32[R, T]."""

    shares: jax.Array  # each token's weight in the loss
    advantages: jax.Array
    reference: jax.Array | None  # its log-probabilities


def group_advantages(rewards: jax.Array, valid: jax.Array, scales: bool) -> jax.Array:
    """float32[P, G]: how much better each completion is than the valid ones of its group."""
    counts = valid.sum(1, keepdims=True)
    # From the group's best, so that equal rewards give exactly 0 and not a rounding error.
    rewards = rewards - rewards.max(1, keepdims=True, where=valid, initial=-jnp.inf)
    centred = jnp.where(valid, rewards - rewards.mean(1, keepdims=True, where=valid), 0)
    deviation = jnp.sqrt(jnp.square(centred).sum(1, keepdims=True) / jnp.maximum(counts - 1, 1))
    return centred / (deviation + _STD_EPSILON) if scales else centred


class Grpo(Task):
    has_dropout = False  # the sampler has none
    validates_text = False

    def __init__(self, config: Config, inference: Forward) -> None:
        super().__init__(config, inference)
        training = config.training
        self.keys = keys = cast(GrpoConfig, training.task)
        per_replica = training.batch_size * training.gradient_accumulation_steps
        rows = per_replica * inference.partitioner.replicas
        if rows % keys.group_size:
            raise InputError(
                f"training.task.group_size = {keys.group_size} must divide the {rows} rows of a "
                "step (training.rows_per_step), since each completion is a row."
            )
        self._prompts = rows // keys.group_size
        self._factors = np.array(keys.reward_weights or [1] * len(keys.rewards), np.float32)
        self.sampler = Sampler(keys, inference, self._prompts, training.block_size)
        self._scorer = Scorer(inference)
        self._failed_prompts = 0

    def open(self, data: Data, process_group: ProcessGroup) -> dict[str, Any]:
        assert data.prompts is not None
        require_answers(self.keys, data.prompts)
        self._list, self._tokenizer = data.prompts, data.tokenizer
        self._rewards, self._process_group = Rewards(self.keys), process_group
        return {}

    def batches(
        self, data: Data, rows: int, position: dict[str, Any] | None, local_rows: slice
    ) -> Batches:
        """Every process takes all of a step's prompts."""
        with contextlib.closing(data.batches(self._prompts, position)) as batches:
            for batch, after in batches:
                yield self._list.of(batch), after

    def input_shapes(self, batch: Batch) -> Rewarded:
        shape, whole = (self._prompts, self.keys.group_size), self.inference.replicated
        rewards = jax.ShapeDtypeStruct((*shape, len(self._factors)), jnp.float32, sharding=whole)
        return Rewarded(batch, rewards, jax.ShapeDtypeStruct(shape, bool, sharding=whole))

    def inputs(
        self, batch: Sequence[Prompt], state: TrainState, step: int, place: Place, local_rows: slice
    ) -> tuple[Rewarded, dict[str, float]]:
        groups, texts, scores = self._rolled_out(state, batch, step, step)
        valid = scores.valid
        self._failed_prompts = 0 if valid.any() else self._failed_prompts + len(groups)
        if self._failed_prompts >= _MOST_FAILED_PROMPTS:
            raise UltrajaxError(
                f"No completion of the last {self._failed_prompts} prompts could be rewarded. "
                f"{scores.faults[0]}"
            )
        rewards = np.nan_to_num(np.array(scores.values, np.float32))
        self.sample = self._shown(groups[0].prompt, texts, rewards @ self._factors, valid)
        rows = rows_of(groups, self.config.training.block_size)
        local = place(Batch._make(array[local_rows] for array in rows))
        shape = (len(groups), self.keys.group_size)
        inputs = Rewarded(local, rewards.reshape(*shape, -1), valid.reshape(shape))
        return inputs, self._figures(groups, scores)

    def completed(self, state: TrainState, inputs: Rewarded, parts: int) -> tuple[TaskBatch, Aux]:
        keys, training, (batch, rewards, valid) = self.keys, self.config.training, inputs
        aux: Aux = {}
        if training.gdpo.enabled:
            hard, easy = rewards[..., 0], jnp.moveaxis(rewards[..., 1:], -1, 0)
            advantages, statistics = gdpo.advantages(
                training.gdpo,
                hard,
                easy,
                state.methods[gdpo.Gdpo.name],
                valid,
                self._factors.tolist(),
            )
            advantages, aux = training.gdpo.policy_weight * advantages, statistics.as_aux()
        else:
            advantages = group_advantages(rewards @ self._factors, valid, keys.scale_rewards)
        batch = batch._replace(weights=batch.weights * valid.reshape(-1, 1))
        lengths = batch.weights.sum(1, keepdims=True)
        # With no valid completion these are 0, so the loss is NaN and the step is skipped.
        divisor = {
            "grpo": jnp.maximum(lengths, 1) * valid.sum(),
            "dapo": lengths.sum(),
            "dr_grpo": valid.sum() * jnp.float32(keys.completion_tokens(training.block_size)),
        }[keys.loss]
        reference = None
        if keys.needs_reference:
            params = reference_params(state)
            reference = self._scorer.log_probs(params, batch, parts, keys.temperature)
        of_tokens = jnp.broadcast_to(advantages.reshape(-1, 1), batch.weights.shape)
        return TaskBatch(*batch, Given(batch.weights / divisor, of_tokens, reference)), aux

    def loss(
        self, model: LanguageModel, features: jax.Array, piece: Tokens, step: Step, mode: Mode
    ) -> tuple[jax.Array, Aux]:
        (shares, advantages, reference), temperature = piece.given, self.keys.temperature
        if reference is None:
            # The policy gradient is then that of a cross-entropy with signed weights, which has
            # the faster kernel. The value is the objective's own.
            signed = model.loss(features, piece.targets, shares * advantages, mode, temperature)
            return signed - jax.lax.stop_gradient(signed) - (shares * advantages).sum(), {}
        log_probs = -model.token_losses(features, piece.targets, mode, temperature)
        gap = jnp.where(piece.weights > 0, reference - log_probs, 0)
        kl = jnp.expm1(gap) - gap
        # The ratio weighs the KL term too, which makes its gradient unbiased.
        ratio = jnp.exp(log_probs - jax.lax.stop_gradient(log_probs))
        loss = (shares * ratio * (self.keys.kl * kl - advantages)).sum()
        return loss, {"kl": kl.sum() / step.targets}

    def score(self, scorer: Scorer, state: TrainState, batches: Iterable[Batch]) -> Score:
        """The loss is minus the mean reward, so that the best checkpoint has the lowest."""
        prompts = [prompt for batch in batches for prompt in self._list.of(batch)]
        groups: list[Group] = []
        parts = []
        for first in range(0, len(prompts), self._prompts):
            # No step is negative, so these seeds are validation's own, and the same each time.
            own = prompts[first : first + self._prompts]
            sampled, _, scores = self._rolled_out(state, own, -1 - first, int(state.step))
            groups += sampled
            parts.append(scores)
        figures = self._figures(groups, _joined(parts))
        if "reward" not in figures:
            raise UltrajaxError(f"No held-out prompt could be rewarded. {parts[0].faults[0]}")
        return Score(-figures["reward"], 1, {f"val_{k}": v for k, v in figures.items()})

    def _rolled_out(
        self, state: TrainState, prompts: Sequence[Prompt], draw: int, step: int
    ) -> tuple[list[Group], list[str], Scores]:
        """Each process rewards its share of the groups, and all get all the scores."""
        stops, processes = self._tokenizer.stop_ids, self._process_group
        groups = self.sampler.groups(state.params, prompts, stops, state.seed, draw)
        completions = [
            Completion(
                prompt, self._tokenizer.decode_all(ids[: len(ids) - (ids[-1] in stops)]), ids
            )
            for prompt, drawn, _ in groups
            for ids in map(np.ndarray.tolist, drawn)
        ]
        first, last = (
            len(groups) * rank // processes.size * self.keys.group_size
            for rank in (processes.rank, processes.rank + 1)
        )
        own = self._rewards(completions[first:last], step)
        scores = _joined([Scores(*part) for part in processes.gather("rewards", own)])
        for at in range(0, len(completions), self.keys.group_size):
            if faults := [*filter(None, scores.faults[at : at + self.keys.group_size])]:
                logger.warning("%s Completions of it left out: %d.", faults[0], len(faults))
        return groups, [each.text for each in completions], scores

    def _figures(self, groups: Sequence[Group], scores: Scores) -> dict[str, float]:
        completions = [each for group in groups for each in group.completions]
        log_probs = np.concatenate([each for group in groups for each in group.log_probs])
        valid = scores.valid
        values = np.array(scores.values, np.float64)[valid]  # NaN stands for None
        totals = np.nan_to_num(values) @ self._factors
        samples: dict[str, Any] = {"reward": totals}
        for name, column in zip(self._rewards.names, values.T, strict=True):
            samples[f"reward/{name}"] = column[~np.isnan(column)]
        by_group = np.split(totals, valid.reshape(len(groups), -1).sum(1).cumsum()[:-1])
        stops = self._tokenizer.stop_ids
        samples |= {
            "reward_std": [each.std(ddof=1) for each in by_group if len(each) > 1],
            "completion_tokens": [*map(len, completions)],
            "truncated": [each[-1] not in stops for each in completions],
            "entropy": -log_probs,
            "left_out": ~valid,
        }
        samples |= {f"custom/{name}": logged for name, logged in scores.figures.items()}
        return {name: float(np.mean(each)) for name, each in samples.items() if len(each)}

    def _shown(
        self, prompt: Prompt, texts: Sequence[str], rewards: np.ndarray, valid: np.ndarray
    ) -> str:
        """The first prompt, with its group."""
        lines = [self._tokenizer.spell(prompt.ids)]
        for row in range(self.keys.group_size):
            heading = f"reward {rewards[row]:g}" if valid[row] else "left out"
            lines.append(f"--- {heading} ---\n{texts[row]}")
        return "\n".join(lines)


def _joined(parts: Sequence[Scores]) -> Scores:
    values, faults, figures = zip(*parts, strict=True)
    names = dict.fromkeys(itertools.chain(*figures))
    logged = {name: [value for each in figures for value in each.get(name, ())] for name in names}
    return Scores([*itertools.chain(*values)], [*itertools.chain(*faults)], logged)
