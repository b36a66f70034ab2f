"""The two float8 formats, and the scales that bring values into their range.

Every scale is a power of two. It then moves only exponents, so a value is rounded alike under any
scale that leaves it in the format's normal range.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint

E4M3 = jnp.float8_e4m3fn  # weights and activations: 2^15 from the least normal value to the most
E5M2 = jnp.float8_e5m2  # gradients: 2^30
SCALE = "float8_scale"  # for checkpoint policies: it is small, but takes a pass over memory
_MANTISSA_BITS, _BIAS = 23, 127  # of float32
_LEAST_EXPONENT = -60  # so that the product of two scales is no zero

OverShards = Callable[[jax.Array], jax.Array]


class Scaled(NamedTuple):
    """Stands for `values * scale`."""

    values: jax.Array  # [..., M, K]
    scale: jax.Array  # float32: a scalar, [M] for the rows of tokens, or [E] for stacked matrices

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def transposed(self) -> "Scaled":
        """Of a weight, whose rows share their scale."""
        return Scaled(self.values.mT, self.scale)


def scale_for(largest: jax.Array, dtype: Any) -> jax.Array:
    """The least power of two by which `largest` must be divided to fit; NaN if it is not finite."""
    # Up to here values round to the format's largest. So rounded values keep their scale.
    limit = np.float32(float(jnp.finfo(dtype).max) * 29 / 28).view(np.int32)
    bits = lax.bitcast_convert_type(largest.astype(jnp.float32), jnp.int32)
    exponent = jnp.maximum(-((limit - bits) >> _MANTISSA_BITS), _LEAST_EXPONENT)
    power = lax.bitcast_convert_type((exponent + _BIAS) << _MANTISSA_BITS, jnp.float32)
    return jnp.where(largest < jnp.inf, power, jnp.nan)


def bfloat16_values(x: jax.Array) -> jax.Array:
    """In float32. XLA would skip plain conversions, or not, depending on what surrounds them."""
    return lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)


def narrowed(values: jax.Array, dtype: Any) -> jax.Array:
    """Float32 values in eight bits. Those that are too large saturate, as in the kernels."""
    most = float(jnp.finfo(dtype).max)
    return jnp.clip(values, -most, most).astype(dtype)


def stored(values: jax.Array) -> jax.Array:
    """Makes XLA write these eight-bit values to memory, row by row.

    Or it may skip their rounding, or move a transposition to where they are wider.
    """
    row_major = Layout(tuple(range(values.ndim)))
    return lax.optimization_barrier(with_layout_constraint(values, row_major))


def rounded_matrix(matrix: jax.Array, over_shards: OverShards = lambda largest: largest) -> Scaled:
    """A weight [..., inputs, outputs] in E4M3, with a scale for each matrix.

    `over_shards` completes the maximum, where devices share the matrix out.
    """
    return joined_matrices([matrix], lambda values: values, over_shards)


def joined_matrices(
    matrices: Sequence[jax.Array],
    join: Callable[..., jax.Array],
    over_shards: OverShards = lambda largest: largest,
) -> Scaled:
    """`join(*matrices)` under one scale.

    They go by way of bfloat16, so it makes no difference which type they come in. One that was
    just cast to bfloat16 must be widened again, or XLA would skip that cast.
    """
    matrices = lax.stop_gradient(list(matrices))
    largest = functools.reduce(jnp.maximum, (jnp.abs(one).max((-2, -1)) for one in matrices))
    scale = checkpoint_name(scale_for(over_shards(bfloat16_values(largest)), E4M3), SCALE)

    def cast(matrix: jax.Array) -> jax.Array:
        wide = matrix if matrix.dtype == jnp.bfloat16 else bfloat16_values(matrix)
        return narrowed(wide * (1 / scale)[..., None, None], E4M3)

    return Scaled(stored(join(*map(cast, matrices))), scale)
