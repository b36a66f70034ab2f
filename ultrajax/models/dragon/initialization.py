"""Dragon's initial weights, and the thresholds that go with them.

Sizes: D model width, H heads, N neurons per head.
"""

import math
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np

from ultrajax.config.dragon import DragonConfig
from ultrajax.config.model import width_ratio
from ultrajax.models.initializers import Initializer, normal
from ultrajax_kernels import lapack
from ultrajax_kernels.dropout import fold

_CRITICAL_KINDS = ("near_critical", "headwise_semi_orthogonal")
_CRITICAL_CAP = 0.02


class Initialization:
    def __init__(self, config: DragonConfig, depth: int) -> None:
        """`depth` is how many times a token passes through the block."""
        self.config = config
        self.table = config.initialization
        scaling = self.table.residual_scaling
        by_default = scaling.kind == "family_default" and self.table.kind in _CRITICAL_KINDS
        scale = scaling.gain / math.sqrt(
            depth if by_default or scaling.kind == "depth_scaled" else 1
        )
        # Under muP all deviations here are the base model's, which `mup.py` then scales.
        ratio = width_ratio(config)
        self.width = width = config.n_embd / ratio
        self.encoder_std = scale * self._deviation(width + config.neurons_per_head / ratio, width)
        self.decoder_std = scale * self._deviation(config.neurons / ratio + width)

    def embedding(self) -> Initializer:
        return normal(self._deviation(self.width, he_fan=2 * self.width))

    def output_head(self, vocab_size: int) -> Initializer:
        return normal(self._deviation(self.width + vocab_size))

    def encoder(self) -> Initializer:
        """For [H, D, N]."""

        def draw(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return self.encoder_std * self._unit(key, shape) * self._structure(key)

        return draw

    def decoder(self) -> Initializer:
        """For [H, N, D], which is one matrix of H * N rows."""

        def draw(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            unit = self._unit(key, (1, shape[0] * shape[1], shape[2])).reshape(shape)
            return self.decoder_std * unit * self._structure(key).mT

        return draw

    def thresholds(self) -> tuple[float, float]:
        """Of the neurons and of their gates."""
        targets = self.table.firing_targets
        if targets.kind == "explicit_thresholds":
            return targets.x_threshold, targets.y_threshold
        if targets.kind == "gaussian_estimate":
            drive = NormalDist(0, math.sqrt(self.width) * self.encoder_std)
            return -drive.inv_cdf(targets.x_target), -drive.inv_cdf(targets.y_target)
        return self.config.relu_threshold, self.config.relu_threshold

    def _deviation(self, fan: float, he_fan: float | None = None) -> float:
        if self.table.kind == "simple_normal":
            return self.table.simple_normal_std
        if self.table.kind == "he_glorot":
            return math.sqrt(2 / (he_fan or fan))
        return min(_CRITICAL_CAP, 1 / math.sqrt(fan))

    def _unit(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """A stack of matrices whose entries have variance 1."""
        orthogonal = self.table.kind == "headwise_semi_orthogonal"
        return (_orthogonal_tiles if orthogonal else normal(1))(fold(key, 0), shape)

    def _structure(self, key: jax.Array) -> jax.Array:
        """Factors with a mean square of 1, which broadcast to [H, D, N]."""
        factors = jnp.ones((1, 1, 1), jnp.float32)
        gains = self.table.neuron_gains
        if gains.kind == "heavy_tailed_log_normal":
            shape = (self.config.n_head, 1, self.config.neurons_per_head)
            logs = normal(gains.log_sigma)(fold(key, 1), shape)
            factors *= _unit_mean_square(jnp.minimum(jnp.exp(logs), gains.max_gain))
        if self.table.topology_prior.kind == "modular_bridges":
            factors *= _unit_mean_square(self._communities())
        return factors

    def _communities(self) -> jax.Array:
        """[D, N]."""
        prior = self.table.topology_prior
        width, neurons = self.config.n_embd, self.config.neurons_per_head
        count = min(prior.community_count, width, neurons)
        of_channel, of_neuron = (
            jnp.asarray(np.arange(size) * count // size) for size in (width, neurons)
        )
        within = of_channel[:, None] == of_neuron
        gains = jnp.where(within, prior.intra_community_gain, prior.inter_community_gain)
        bridges = math.floor(prior.bridge_fraction * neurons + 0.5)
        return jnp.where(jnp.arange(neurons) >= neurons - bridges, prior.bridge_gain, gains)


def _unit_mean_square(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean())


def _orthogonal_tiles(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Each matrix is a row or column of independent orthogonal squares, the last truncated."""
    count, rows, columns = shape
    side, length = sorted((rows, columns))
    draws = normal(1)(key, (count, math.ceil(length / side), side, side))
    q, r = lapack.batched(jnp.linalg.qr, draws)
    # Without these signs, the factorisation's conventions would bias the draw.
    squares = q * jnp.sign(jnp.diagonal(r, axis1=-2, axis2=-1))[..., None, :]
    tall = math.sqrt(side) * squares.reshape(count, -1, side)[:, :length]
    return tall if rows >= columns else tall.mT
