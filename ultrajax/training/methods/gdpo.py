"""Group reward-decoupled normalisation policy optimisation (GDPO).

Shapes: R rows of T tokens. Each gives a prompt of P tokens, and G samples of K tokens.
"""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ultrajax.config import Config
from ultrajax.config.methods import FixedGate, GdpoConfig, PercentileGate
from ultrajax.data.batch import Batch
from ultrajax.engine.decode import Decoder
from ultrajax.engine.forward import Forward
from ultrajax.models.context import Aux, Carry
from ultrajax.models.weights import Params
from ultrajax.training.gradients import LossAndGrads, OverDevices, Totals
from ultrajax.training.methods.base import Method, Metrics, Setting
from ultrajax.training.methods.rewards import find_reward
from ultrajax.training.objective import Objective
from ultrajax.training.state import TrainState
from ultrajax_kernels import dropout

logger = logging.getLogger(__name__)

_LONGEST_SAMPLE = 32
_KERNEL_TILE = 128  # rows are padded to whole tiles, which keeps the fast kernels in reach


class Statistics(NamedTuple):
    """What the advantages were last normalised by. A deviation of 0 means never."""

    mean: jax.Array
    deviation: jax.Array

    @classmethod
    def initial(cls) -> "Statistics":
        return cls(jnp.float32(0), jnp.float32(0))

    def as_aux(self) -> Aux:
        return {"gdpo/advantage_mean": self.mean, "gdpo/advantage_std": self.deviation}


def advantages(
    config: GdpoConfig,
    hard: jax.Array,
    easy: jax.Array,
    before: Statistics,
    valid: jax.Array | None = None,
    factors: Sequence[float] = (1, 1),
) -> tuple[jax.Array, Statistics]:
    """Rewards [R, G] -> advantages [R, G]. Each reward is normalised on its own, in its group.

    Several `easy` rewards are [rewards, R, G]. `factors` weigh the hard one and each easy one.
    A sample that is not `valid` counts for nothing.
    """
    epsilon = max(config.norm_epsilon, 1e-12)

    def normalised(reward: jax.Array) -> jax.Array:
        centred = reward - reward.mean(-1, keepdims=True, where=valid)
        return centred / jnp.sqrt(reward.var(-1, keepdims=True, where=valid) + epsilon)

    hard, easy = (jnp.where(jnp.isnan(reward), 0, reward) for reward in (hard, easy))
    easy = normalised(jnp.where(hard >= _threshold(config, hard, valid), easy, 0))
    each_easy = zip(factors[1:], easy.reshape(-1, *hard.shape), strict=True)
    easy = sum((factor * reward for factor, reward in each_easy), jnp.zeros_like(hard))
    summed = config.hard_weight * factors[0] * normalised(hard) + config.easy_weight * easy
    decay = jnp.where(before.deviation > 0, config.advantage_ema_decay, 0)
    mean = decay * before.mean + (1 - decay) * summed.mean(where=valid)
    deviation = decay * before.deviation + (1 - decay) * jnp.sqrt(summed.var(where=valid) + epsilon)
    limit = config.advantage_clip or math.inf
    clipped = jnp.clip((summed - mean) / deviation, -limit, limit)
    return clipped if valid is None else jnp.where(valid, clipped, 0), Statistics(mean, deviation)


def _threshold(config: GdpoConfig, hard: jax.Array, valid: jax.Array | None) -> jax.Array | float:
    gate = config.hard_gate
    if not isinstance(gate, PercentileGate):
        return gate.threshold if isinstance(gate, FixedGate) else -math.inf
    # The same samples reach the interpolated quantile, which could round to above a tie.
    ranks = [math.ceil(round(gate.quantile * last, 9)) for last in range(hard.shape[1])]
    if valid is None:
        return jnp.sort(hard, axis=1)[:, ranks[-1], None]
    rank = jnp.array(ranks)[valid.sum(1, keepdims=True) - 1]
    return jnp.take_along_axis(jnp.sort(jnp.where(valid, hard, jnp.inf), axis=1), rank, axis=1)


def policy_loss(
    config: GdpoConfig, log_probs: jax.Array, old_log_probs: jax.Array, advantage: jax.Array
) -> jax.Array:
    """Each argument has a number per sample; log-probabilities are means over its tokens."""
    advantage, reach = jax.lax.stop_gradient(advantage), config.policy_clip_range
    if reach == 0:
        return -config.policy_weight * (log_probs * advantage).mean()
    ratio = jnp.exp(jnp.clip(log_probs - old_log_probs, -20, 20))
    gains = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - reach, 1 + reach) * advantage)
    return -config.policy_weight * gains.mean()


class Gdpo(Method):
    """The samples are new, so the policy gradient is that of a cross-entropy with signed weights.

    It therefore takes the step's own path, through any mesh, pipeline or kernel. The task `grpo`
    draws its own samples, and leaves this method only the advantages' statistics to keep.
    """

    name = "gdpo"

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        training = setting.config.training
        self.config = training.gdpo
        self.samples = training.task.type == "next_token"
        self.reward = find_reward(self.config.reward if self.samples else None)
        self.prompt_length = math.ceil(training.block_size / 2)
        self.sample_length = min(_LONGEST_SAMPLE, training.block_size + 1 - self.prompt_length)
        if self.samples and self.config.group_size == 1:
            logger.warning("training.gdpo.group_size = 1 compares no samples, so GDPO is idle.")

    @classmethod
    def is_enabled(cls, config: Config) -> bool:
        return config.training.gdpo.enabled

    def init(self, params: Params) -> Statistics:
        return Statistics.initial()

    def loss_and_grads(
        self, inner: LossAndGrads, plain: OverDevices, objective: Objective
    ) -> LossAndGrads:
        if not self.samples:
            return inner
        parts, partitioner = plain.share.micro_batches, self.setting.partitioner
        decoding = partitioner.without_pipeline(partitioner.blueprint.for_inference())
        decoder = Decoder(Forward.for_inference(decoding, objective.mode.dtype))
        policy = dataclasses.replace(
            plain.replacing(
                objective=objective.in_mode(training=False, keeps_state_form=True),
                micro_batches=parts * self.config.group_size,
            ),
            averages=False,
        )

        def with_policy(
            state: TrainState, batch: Batch, scale: jax.Array | float
        ) -> tuple[Totals, Carry | None]:
            samples, hard, easy = self._rewarded_samples(decoder, parts, state, batch)
            advantage, statistics = advantages(self.config, hard, easy, state.methods[self.name])
            same = jnp.zeros_like(advantage)
            slopes = jax.grad(policy_loss, 1)(self.config, same, same, advantage)
            added, _ = policy(state._replace(carry=None), self._rows(batch, samples, slopes), scale)
            (loss, grads, aux), carry = inner(state, batch, scale)
            aux = aux | {
                "gdpo/loss": added.loss,
                "gdpo/hard_reward": jnp.nan_to_num(hard).mean(),
                "gdpo/easy_reward": jnp.nan_to_num(easy).mean(),
                **statistics.as_aux(),
            }
            return Totals(loss, jax.tree.map(jnp.add, grads, added.grads), aux), carry

        return with_policy

    def after_update(self, state: TrainState, aux: Aux) -> tuple[TrainState, Metrics]:
        statistics = Statistics(aux["gdpo/advantage_mean"], aux["gdpo/advantage_std"])
        return self.with_own(state, statistics), {}

    def _rewarded_samples(
        self, decoder: Decoder, parts: int, state: TrainState, batch: Batch
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """int32[R, G, K], and their hard and easy rewards, [R, G]."""
        rows, group_size = len(batch.inputs), self.config.group_size
        prompts = batch.inputs[:, : self.prompt_length]
        first = jnp.zeros(rows, jnp.int32)
        if self.setting.config.training.isolate_documents:  # only the last document counts
            first = (batch.starts[:, : self.prompt_length] * jnp.arange(self.prompt_length)).max(1)
        # Negative columns keep these seeds apart from those of dropout.
        columns = -1 - jnp.arange(group_size * self.sample_length)
        seeds = dropout.token_seeds(state.seed, state.step, jnp.arange(rows), columns)
        seeds = seeds.reshape(rows, group_size, -1)
        samples = decoder.rollouts(state.params, prompts, first, seeds, parts=parts).tokens
        references = jnp.where(batch.weights > 0, batch.targets, -1)[:, self._sampled]
        hard, easy = self.reward(
            prompts.repeat(group_size, 0),
            samples.reshape(rows * group_size, -1),
            references.repeat(group_size, 0),
        )
        return samples, hard.reshape(rows, group_size), easy.reshape(rows, group_size)

    @property
    def _sampled(self) -> slice:
        """The columns of a row's targets that samples take the place of."""
        return slice(self.prompt_length - 1, self.prompt_length - 1 + self.sample_length)

    def _rows(self, batch: Batch, samples: jax.Array, slopes: jax.Array) -> Batch:
        """A row for each sample, whose weighted losses have these slopes by its log-probability."""
        sampled, group_size = self._sampled, self.config.group_size
        length = sampled.stop + -sampled.stop % _KERNEL_TILE
        inputs, starts = (
            jnp.repeat(a[:, :length], group_size, 0) for a in (batch.inputs, batch.starts)
        )
        samples = samples.reshape(len(inputs), -1)
        weights = -slopes.reshape(-1, 1) / self.sample_length
        return Batch(
            inputs=inputs.at[:, self.prompt_length : sampled.stop].set(samples[:, :-1]),
            targets=jnp.zeros_like(inputs).at[:, sampled].set(samples),
            weights=jnp.zeros(inputs.shape).at[:, sampled].set(weights),
            starts=starts.at[:, self.prompt_length :].set(False),
            resets=jnp.ones(len(inputs), bool),
        )
