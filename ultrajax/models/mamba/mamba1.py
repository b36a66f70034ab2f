"""Mamba-1 (arXiv:2312.00752): a step size per channel, and a decay per state entry."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax.models.context import Context
from ultrajax.models.initializers import uniform
from ultrajax.models.linear import Linear, project
from ultrajax.models.mamba.convolution import Convolution
from ultrajax.models.mamba.mixer import MambaMixer, readout
from ultrajax.models.mamba.split_scans import before_selective_scan
from ultrajax.models.spec import MambaSpec
from ultrajax.models.split_rows import is_split
from ultrajax.models.weights import redeclared, weight
from ultrajax_kernels.selective_scan import selective_scan

State = dict[str, jax.Array]


class Mamba1(MambaMixer):
    splits_length = True
    scan_op = "selective_scan"

    def __init__(self, width: int, spec: MambaSpec) -> None:
        super().__init__(width, spec)
        config, channels, axis = self.config, self.channels, self.axis
        rank = config.dt_rank or math.ceil(self.width / 16)
        bound = config.dt_scale / math.sqrt(rank)
        self.value_conv = Convolution(spec, channels, axis)
        self.step_down = Linear((channels, rank), (axis, None), group="mamba")
        self.write = readout(Linear((channels, config.d_state), (axis, None), group="mamba"))
        self.read = readout(Linear((channels, config.d_state), (axis, None), group="mamba"))
        step = Linear((rank, channels), (None, axis), uniform(-bound, bound), "mamba")
        self.step = redeclared(step, init_follows_fan_in=True, mup="hidden")
        if config.dt_rank:  # which then does not grow with the width
            self.step_down, self.step = readout(self.step_down), redeclared(step, mup="input")
        self.step_bias = self.vector(channels, "bias", self.initial_step_bias())
        self.log_decay_rate = weight(
            (channels, config.d_state), (axis, None), _log_of_1_2_3, "coefficient", group="mamba"
        )
        self.skip = self.vector(channels, "gain")

    def __call__(
        self, u: jax.Array, state: State | None, ctx: Context
    ) -> tuple[jax.Array, State | None]:
        before = state or {}
        after: dict[str, Any] = {}
        v, after["value"] = self.value_conv(self.value(u), before.get("value"), ctx)
        low_rank, write, read = (
            self.all_reduce(part, ctx.mode)
            for part in project(v, self.step_down, self.write, self.read)
        )
        inputs = v, self.step(low_rank), -jnp.exp(self.log_decay_rate[...]), write
        memory, bias = before.get("memory"), self.step_bias[...]
        if is_split(ctx.mode):
            memory = before_selective_scan(*inputs, ctx, step_bias=bias, backend=self.backend)
        y, after["memory"] = selective_scan(
            *inputs,
            read,
            step_bias=bias,
            skip=self.skip[...],
            gate=self.gate(u),
            state=memory,
            starts=ctx.starts,
            backend=self.backend,
        )
        return self.all_reduce(self.output(y), ctx.mode), None if state is None else after

    def init_state(self, rows: int, capacity: int, dtype: jnp.dtype) -> State:
        memory = jnp.zeros((rows, self.channels, self.config.d_state), jnp.float32)
        return {"value": self.value_conv.init_state(rows), "memory": memory}

    def state_axes(self) -> dict[str, tuple[str | None, ...]]:
        return {"value": self.value_conv.state_axes(), "memory": ("rows", self.axis, None)}

    def flops_per_token(self, block_size: int) -> float:
        return super().flops_per_token(block_size) + self.value_conv.flops_per_token()


def _log_of_1_2_3(_: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.log1p(jax.lax.broadcasted_iota(jnp.float32, shape, 1))
