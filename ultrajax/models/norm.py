"""RMS norm and layer norm."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from ultrajax.config.methods import RateTarget
from ultrajax.models.context import Mode
from ultrajax.models.initializers import constant
from ultrajax.models.spec import NormSpec
from ultrajax.models.weights import weight
from ultrajax_kernels import rms_norm

RESIDUAL_STREAM = "residual_stream"  # its name for checkpoint policies


def add_residual(stream: jax.Array, branch: jax.Array) -> jax.Array:
    """Adds a branch to the residual stream.

    Both are flattened first, so that XLA fuses the addition into the preceding matmul.
    """
    width = stream.shape[-1]
    total = stream.reshape(-1, width) + branch.reshape(-1, width)
    return checkpoint_name(total, RESIDUAL_STREAM).reshape(stream.shape)


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """In float32, since a 16-bit type would round the factor itself."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


def normalize(x: jax.Array, eps: float, *, center: bool) -> jax.Array:
    """Unit mean square over the last axis, in float32."""
    x = x.astype(jnp.float32)
    if center:
        x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


class Norm(nnx.Module):
    def __init__(self, width: int, spec: NormSpec, group: RateTarget = "normalization") -> None:
        self.spec = spec
        self.gain = weight((width,), (None,), constant(1), "gain", group=group)
        self.bias = (
            weight((width,), (None,), constant(0), "bias", group=group) if spec.bias else None
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        y = normalize(x, self.spec.eps, center=self.spec.center) * self.gain[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)

    def with_residual(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The normed input of a branch, and the residual stream to add the branch's output to."""
        spec, bias = self.spec, None if self.bias is None else self.bias[...]
        return rms_norm(
            x, self.gain[...], spec.eps, bias=bias, center=spec.center, backend=spec.backend
        )


class ShardedNorm(nnx.Module):
    """An RMS norm along a logical axis that devices may share out."""

    def __init__(self, width: int, axis: str, eps: float, group: RateTarget) -> None:
        self.width, self.axis, self.eps = width, axis, eps
        self.gain = weight((width,), (axis,), constant(1), "gain", group=group)

    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        wide = x.astype(jnp.float32)
        squares = mode.sum_over(self.axis, jnp.square(wide).sum(-1, keepdims=True))
        scale = jax.lax.rsqrt(squares / self.width + self.eps)
        return (wide * scale * self.gain[...]).astype(x.dtype)
