"""Mamba-2 (arXiv:2405.21060): one decay per head, so that chunks are matrix products."""

from typing import Any

import jax
import jax.numpy as jnp

from ultrajax.models.context import Context, Mode
from ultrajax.models.initializers import uniform
from ultrajax.models.mamba.convolution import Convolution
from ultrajax.models.mamba.mixer import MultiHeadMixer, gated, unflatten
from ultrajax.models.mamba.split_scans import before_ssd
from ultrajax.models.spec import MambaSpec
from ultrajax.models.split_rows import is_split
from ultrajax_kernels.ssd import ssd

State = dict[str, jax.Array]


class Mamba2(MultiHeadMixer):
    splits_length = True
    scan_op = "ssd"

    def __init__(self, width: int, spec: MambaSpec) -> None:
        super().__init__(width, spec)
        config, axis = self.config, self.axis
        rates = uniform(config.a_init_min, config.a_init_max)
        self.value_conv = Convolution(spec, self.channels, axis)
        self.write_conv = Convolution(spec, config.ngroups * config.d_state, None)
        self.read_conv = Convolution(spec, config.ngroups * config.d_state, None)
        self.log_decay_rate = self.vector(
            self.heads, "coefficient", lambda key, shape: jnp.log(rates(key, shape))
        )
        self.norm_gain = self.vector(self.channels, "gain")

    def __call__(
        self, u: jax.Array, state: State | None, ctx: Context
    ) -> tuple[jax.Array, State | None]:
        before = state or {}
        after: dict[str, Any] = {}
        write, read, step = self.narrow_projections(u)
        v, after["value"] = self.value_conv(self.value(u), before.get("value"), ctx)
        write, after["write"] = self.write_conv(write, before.get("write"), ctx)
        read, after["read"] = self.read_conv(read, before.get("read"), ctx)
        step = self.step_sizes(step)
        v, log_decay = unflatten(v, self.config.headdim), -step * jnp.exp(self.log_decay_rate[...])
        inputs = v, step, log_decay, self.grouped(write, ctx.mode)
        y, after["memory"] = ssd(
            *inputs,
            self.grouped(read, ctx.mode),
            skip=self.skip[...],
            state=before_ssd(*inputs, ctx) if is_split(ctx.mode) else before.get("memory"),
            starts=ctx.starts,
            chunk_size=self.config.chunk_size,
            backend=self.backend,
        )
        gate = self.gate(u)
        out = self._normed_output(y.reshape(gate.shape), gate, ctx.mode)
        return out, None if state is None else after

    def _normed_output(self, y: jax.Array, gate: jax.Array, mode: Mode) -> jax.Array:
        # In float16, values that are not yet normalised could leave the range.
        if self.config.ngroups > 1 or y.dtype == jnp.float16:
            return self.all_reduce(self.output(self._gated_norm(y, gate, mode)), mode)

        # With one group, the norm's scale is per token and can be applied after the matmul, and
        # its gain can be folded into the matrix. That saves a pass over the inner channels.
        @jax.checkpoint
        def gated_and_squares(y: jax.Array, gate: jax.Array) -> tuple[jax.Array, jax.Array]:
            x = gated(y, gate)
            return x.astype(y.dtype), jnp.square(x).sum(-1, keepdims=True)

        x, squares = gated_and_squares(y, gate)
        scale = jax.lax.rsqrt(self.all_reduce(squares, mode) / self.channels + self.config.norm_eps)
        product = self.output.with_input_gain(x, self.norm_gain[...])
        return (self.all_reduce(product, mode) * scale).astype(x.dtype)

    def _gated_norm(self, y: jax.Array, gate: jax.Array, mode: Mode) -> jax.Array:
        """An RMS norm of y * silu(gate) over each group's channels, which devices may share."""
        count, groups = self.config.ngroups, self.local_groups(mode)

        # Recomputed in the backward pass, so that no float32 value is kept.
        @jax.checkpoint
        def norm(y: jax.Array, gate: jax.Array, gain: jax.Array) -> jax.Array:
            runs = count if groups is None else len(groups)
            x = unflatten(gated(y, gate), y.shape[-1] // runs)
            squares = jnp.square(x).sum(-1)
            if groups is not None:
                member = groups[:, None] == jnp.arange(count)
                squares = self.all_reduce((squares[..., None] * member).sum(-2), mode)[..., groups]
            scale = jax.lax.rsqrt(squares * (count / self.channels) + self.config.norm_eps)
            return ((x * scale[..., None]).reshape(y.shape) * gain).astype(y.dtype)

        return norm(y, gate, self.norm_gain[...])

    def _convolutions(self) -> dict[str, Convolution]:
        return {"value": self.value_conv, "write": self.write_conv, "read": self.read_conv}

    def init_state(self, rows: int, capacity: int, dtype: jnp.dtype) -> State:
        shape = (rows, self.heads, self.config.headdim, self.config.d_state)
        inputs = {name: conv.init_state(rows) for name, conv in self._convolutions().items()}
        return inputs | {"memory": jnp.zeros(shape, jnp.float32)}

    def state_axes(self) -> dict[str, tuple[str | None, ...]]:
        inputs = {name: conv.state_axes() for name, conv in self._convolutions().items()}
        return inputs | {"memory": ("rows", self.axis, None, None)}

    def flops_per_token(self, block_size: int) -> float:
        convolutions = sum(conv.flops_per_token() for conv in self._convolutions().values())
        return super().flops_per_token(block_size) + convolutions
