"""The short causal convolution of Mamba-1, Mamba-2 and Gated DeltaNet, with its SiLU.

Shapes: B rows, T tokens, C channels, K taps.
"""

import functools
import math

import jax
import jax.numpy as jnp
from flax import nnx

from ultrajax.models.context import Context
from ultrajax.models.initializers import uniform
from ultrajax.models.spec import GatedDeltaSpec, MambaSpec
from ultrajax.models.split_rows import is_split, preceding_inputs
from ultrajax.models.weights import weight
from ultrajax_kernels.causal_conv import causal_conv


class Convolution(nnx.Module):
    def __init__(self, spec: MambaSpec | GatedDeltaSpec, channels: int, axis: str | None) -> None:
        config, self.backend = spec.config, spec.conv_backend
        self.taps, self.channels, self.axis = config.d_conv, channels, axis
        init = uniform(-1 / math.sqrt(self.taps), 1 / math.sqrt(self.taps))
        # The last tap weighs the current token.
        self.kernel = weight(
            (self.taps, channels), (None, axis), init, "convolution", group="mamba"
        )
        self.bias = (
            weight((channels,), (axis,), init, "bias", group="mamba") if config.conv_bias else None
        )

    def __call__(
        self, x: jax.Array, history: jax.Array | None, ctx: Context
    ) -> tuple[jax.Array, jax.Array | None]:
        """silu(conv(x)) for x[B, T, C]. The history is the last inputs, float32[B, K - 1, C]."""
        bias = None if self.bias is None else self.bias[...]
        convolve = functools.partial(causal_conv, kernel=self.kernel[...], bias=bias)
        if not is_split(ctx.mode) or self.taps == 1:
            return convolve(x, history=history, starts=ctx.starts, backend=self.backend)
        # The kernel would copy x to put a history before it, so the first outputs are made apart.
        reach = self.taps - 1
        first, _ = convolve(
            x[:, :reach],
            history=preceding_inputs(x, reach, ctx).astype(jnp.float32),
            starts=None if ctx.starts is None else ctx.starts[:, :reach],
            backend="xla",
        )
        y, _ = convolve(x, starts=ctx.starts, backend=self.backend)
        return jax.lax.dynamic_update_slice_in_dim(y, first, 0, axis=1), None

    def init_state(self, rows: int) -> jax.Array:
        return jnp.zeros((rows, self.taps - 1, self.channels), jnp.float32)

    def state_axes(self) -> tuple[str | None, ...]:
        return "rows", None, self.axis

    def flops_per_token(self) -> float:
        return 2 * self.taps * self.channels
