"""Gated DeltaNet (arXiv:2412.06464): a fading memory in which a key's new value replaces its old.

Shapes: B rows, T tokens, J value heads, V their width, G key heads, K their width.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax.models.context import Context
from ultrajax.models.initializers import constant, uniform
from ultrajax.models.linear import Linear, project
from ultrajax.models.mamba.convolution import Convolution
from ultrajax.models.mamba.mixer import gated, inverse_steps, unflatten
from ultrajax.models.mamba.split_scans import before_gated_delta
from ultrajax.models.mixer import Mixer
from ultrajax.models.norm import normalize
from ultrajax.models.spec import GatedDeltaSpec
from ultrajax.models.split_rows import is_split
from ultrajax.models.weights import weight
from ultrajax_kernels import gated_delta

AXIS = "inner"  # the logical axis of both kinds of head, and of their channels
_DECAY_RATES = uniform(0.01, 16)

State = dict[str, jax.Array]


class GatedDelta(Mixer):
    """Its state is float32, and has a fixed size."""

    splits_length = True

    def __init__(self, width: int, spec: GatedDeltaSpec) -> None:
        self.spec = spec
        config, heads = spec.config, spec.config.value_heads
        keys, values = config.key_heads * config.key_dim, heads * config.value_dim

        def from_input(outputs: int) -> Linear:
            return Linear((width, outputs), ("embed", AXIS), group="mamba")

        self.query, self.query_conv = from_input(keys), Convolution(spec, keys, AXIS)
        self.key, self.key_conv = from_input(keys), Convolution(spec, keys, AXIS)
        self.value, self.value_conv = from_input(values), Convolution(spec, values, AXIS)
        self.gate, self.step, self.beta = from_input(values), from_input(heads), from_input(heads)
        self.output = Linear((values, width), (AXIS, "embed"), group="mamba", writes_residual=True)
        step_bias = inverse_steps(config.dt_min, config.dt_max)
        self.step_bias = weight((heads,), (AXIS,), step_bias, "bias", group="mamba")
        self.log_decay_rate = weight(
            (heads,), (AXIS,), lambda *at: jnp.log(_DECAY_RATES(*at)), "coefficient", group="mamba"
        )
        self.norm_gain = weight((config.value_dim,), (None,), constant(1), "gain", group="mamba")

    def __call__(
        self, x: jax.Array, state: State | None, ctx: Context
    ) -> tuple[jax.Array, State | None]:
        config, before = self.spec.config, state or {}
        after: dict[str, Any] = {}
        # A matmul for each: the parts of a joint one would be copied before a kernel read them.
        q, after["query"] = self.query_conv(self.query(x), before.get("query"), ctx)
        k, after["key"] = self.key_conv(self.key(x), before.get("key"), ctx)
        v, after["value"] = self.value_conv(self.value(x), before.get("value"), ctx)
        step, beta = (y.astype(jnp.float32) for y in project(x, self.step, self.beta))
        inputs = (
            unflatten(q, config.key_dim),
            unflatten(k, config.key_dim),
            unflatten(v, config.value_dim),
            -jax.nn.softplus(step + self.step_bias[...]) * jnp.exp(self.log_decay_rate[...]),
            jax.nn.sigmoid(beta),
        )
        rule = functools.partial(
            gated_delta, normalize=True, starts=ctx.starts, backend=self.spec.backend
        )
        memory = before.get("memory")
        if is_split(ctx.mode):
            memory = before_gated_delta(rule, *inputs, mode=ctx.mode)
        y, after["memory"] = rule(*inputs, state=memory)
        out = self.output.row_parallel(self._gated_norm(y, self.gate(x)), ctx.mode)
        return out, None if state is None else after

    def _gated_norm(self, y: jax.Array, gate: jax.Array) -> jax.Array:
        """An RMS norm of each head of y[B, T, J, V], times silu(gate[B, T, J * V])."""

        # Recomputed in the backward pass, so that no float32 value is kept.
        @jax.checkpoint
        def norm(y: jax.Array, gate: jax.Array, gain: jax.Array) -> jax.Array:
            normed = normalize(y, self.spec.norm_eps, center=False) * gain
            return gated(normed.reshape(gate.shape), gate).astype(y.dtype)

        return norm(y, gate, self.norm_gain[...])

    def _convolutions(self) -> dict[str, Convolution]:
        return {"query": self.query_conv, "key": self.key_conv, "value": self.value_conv}

    def init_state(self, rows: int, capacity: int, dtype: jnp.dtype) -> State:
        config = self.spec.config
        shape = rows, config.value_heads, config.key_dim, config.value_dim
        inputs = {name: conv.init_state(rows) for name, conv in self._convolutions().items()}
        return inputs | {"memory": jnp.zeros(shape, jnp.float32)}

    def state_axes(self) -> dict[str, tuple[str | None, ...]]:
        inputs = {name: conv.state_axes() for name, conv in self._convolutions().items()}
        return inputs | {"memory": ("rows", AXIS, None, None)}

    def flops_per_token(self, block_size: int) -> float:
        convolutions = sum(conv.flops_per_token() for conv in self._convolutions().values())
        recurrence = sum(self.scan_flops_per_token().values())
        return super().flops_per_token(block_size) + convolutions + recurrence

    def scan_flops_per_token(self) -> dict[str, float]:
        """The recurrent form's two reads and one write, whichever form runs."""
        config = self.spec.config
        return {"gated_delta": 6 * config.value_heads * config.key_dim * config.value_dim}
