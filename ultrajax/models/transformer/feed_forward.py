"""The feed-forward half of a block."""

import functools

import jax
from flax import nnx

from ultrajax.models.context import Aux, Context
from ultrajax.models.initializers import INIT_STD, truncated_normal
from ultrajax.models.linear import Linear, mlp, project, swiglu
from ultrajax.models.spec import FeedForwardSpec


class FeedForward(nnx.Module):
    def __init__(self, width: int, spec: FeedForwardSpec) -> None:
        self.spec = spec
        linear = functools.partial(Linear, bias=spec.bias)
        inward = (width, spec.hidden), ("embed", "mlp"), truncated_normal(INIT_STD)
        outward = (spec.hidden, width), ("mlp", "embed"), truncated_normal(spec.output_std)
        self.gate = linear(*inward) if spec.activation in ("swiglu", "geglu") else None
        self.up = linear(*inward)
        self.down = linear(*outward, writes_residual=True)

    def __call__(self, x: jax.Array, ctx: Context) -> tuple[jax.Array, Aux]:
        """[B, T, D] -> [B, T, D]."""
        if self.gate is not None and self.spec.activation == "geglu":
            gates, values = project(x, self.gate, self.up)
            return self.down.row_parallel(jax.nn.gelu(gates) * values, ctx.mode), {}
        if self.gate is not None:
            return swiglu(x, self.gate, self.up, self.down, ctx.mode, self.spec.backend), {}
        return mlp(x, self.up, self.down, self.spec.activation, ctx.mode, self.spec.backend), {}

    def flops_per_token(self) -> float:
        return (2 if self.gate is None else 3) * self.up.flops_per_token
