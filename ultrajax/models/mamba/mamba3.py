"""Mamba-3 (SISO): trapezoidal discretisation and a rotating state, with no convolution."""

from typing import Any

import jax
import jax.numpy as jnp

from ultrajax.models.context import Context
from ultrajax.models.initializers import constant
from ultrajax.models.mamba.mixer import MultiHeadMixer, gated, readout, unflatten
from ultrajax.models.mamba.split_scans import before_ssd_trapezoidal
from ultrajax.models.norm import Norm, normalize
from ultrajax.models.spec import MambaSpec, NormSpec
from ultrajax.models.split_rows import is_split
from ultrajax.models.weights import weight
from ultrajax_kernels.ssd import TrapezoidalState, ssd_trapezoidal, trapezoidal_state


class Mamba3(MultiHeadMixer):
    splits_length = True
    scan_op = "ssd_trapezoidal"

    def __init__(self, width: int, spec: MambaSpec) -> None:
        super().__init__(width, spec)
        config, axis = self.config, self.axis
        self.decay_rate = self.from_input(self.heads, axis)
        self.mix = self.from_input(self.heads, axis)
        self.turn_rate = readout(self.from_input(config.angles, None))
        self.write_norm = Norm(config.d_state, NormSpec(config.norm_eps), group="mamba")
        self.read_norm = Norm(config.d_state, NormSpec(config.norm_eps), group="mamba")
        per_head = (self.heads, config.d_state), (axis, None)
        self.write_bias = weight(*per_head, constant(1), "bias", group="mamba")
        self.read_bias = weight(*per_head, constant(1), "bias", group="mamba")
        self.norm_gain = self.vector(self.channels, "gain") if config.is_outproj_norm else None

    def __call__(
        self, u: jax.Array, state: TrapezoidalState | None, ctx: Context
    ) -> tuple[jax.Array, TrapezoidalState | None]:
        config = self.config
        write, read, *rest = self.narrow_projections(u, self.decay_rate, self.mix, self.turn_rate)
        step, decay_rate, mix, turn_rate = (part.astype(jnp.float32) for part in rest)
        step = self.step_sizes(step)
        inputs = (
            unflatten(self.value(u), config.headdim),
            step,
            -step * jnp.maximum(_heavy_tailed(decay_rate), config.a_floor),
            self.write_norm(self.grouped(write, ctx.mode)),
            self.read_norm(self.grouped(read, ctx.mode)),
        )
        options: dict[str, Any] = {
            "mix": jax.nn.sigmoid(mix),
            "rate": jnp.pi * jnp.tanh(turn_rate),
            "write_bias": self.write_bias[...],
            "read_bias": self.read_bias[...],
            "starts": ctx.starts,
            "chunk_size": config.chunk_size,
            "backend": self.backend,
        }
        before = before_ssd_trapezoidal(*inputs, ctx, **options) if is_split(ctx.mode) else state
        y, after = ssd_trapezoidal(*inputs, skip=self.skip[...], state=before, **options)
        out = self.all_reduce(self.output(self._gated(y, self.gate(u))), ctx.mode)
        return out, None if state is None else after

    def _gated(self, y: jax.Array, gate: jax.Array) -> jax.Array:
        """[B, T, J, P] and [B, T, I] -> [B, T, I]."""

        # Recomputed in the backward pass, so that no float32 value is kept.
        @jax.checkpoint
        def apply(y: jax.Array, gate: jax.Array, gain: jax.Array | None) -> jax.Array:
            if gain is not None:
                y = normalize(y, self.config.norm_eps, center=False) * gain.reshape(y.shape[2:])
            return gated(y.reshape(gate.shape), gate).astype(gate.dtype)

        return apply(y, gate, None if self.norm_gain is None else self.norm_gain[...])

    def init_state(self, rows: int, capacity: int, dtype: jnp.dtype) -> TrapezoidalState:
        config = self.config
        return trapezoidal_state(rows, self.heads, config.headdim, config.d_state, config.angles)

    def state_axes(self) -> TrapezoidalState:
        vectors: Any = ("rows", self.axis, None)
        matrices: Any = (*vectors, None)
        return TrapezoidalState(matrices, vectors, vectors, vectors)


def _heavy_tailed(x: jax.Array) -> jax.Array:
    """1 + x from 0 up, and 1 / (1 - x) below."""
    return jnp.where(x >= 0, 1 + x, 1 / (1 - jnp.minimum(x, 0)))
