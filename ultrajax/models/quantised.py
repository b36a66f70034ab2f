"""A frozen matrix in eight or four bits: a code for each entry, and a scale for each block.

Eight-bit codes are evenly spaced. Four-bit codes are NF4's (Dettmers et al., 2023;
arXiv:2305.14314): quantiles of the normal distribution, which trained weights nearly follow.

Blocks run along the `embed` axis. It is the one axis that is always whole when a layer runs, so
the codes are the same on any mesh.
"""

import dataclasses
import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np

from ultrajax.errors import InputError
from ultrajax.models.initializers import constant
from ultrajax.models.stored import EncodedMatrix
from ultrajax.models.weights import Weight

BLOCK = 64  # or its greatest common divisor with the model's width


def _normal_float_levels() -> np.ndarray:
    """float32[16] from -1 to 1: seven below zero, zero itself, and eight above."""
    quantile = np.vectorize(statistics.NormalDist().inv_cdf)
    last = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (quantile(np.linspace(0.5, last, count)[1:]) for count in (8, 9))
    return (np.concatenate([-below[::-1], [0], above]) / above[-1]).astype(np.float32)


NF4 = _normal_float_levels()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantised(EncodedMatrix):
    """It decodes into the type of its scales, which inference casts like any matrix."""

    codes: jax.Array  # int8; or uint8, with the first half of the axis in the low four bits
    scales: jax.Array  # each block's largest magnitude, rounded to bfloat16
    axis: int = dataclasses.field(metadata={"static": True})  # of the blocks, from the end

    @classmethod
    def of(cls, matrix: jax.Array, axis: int, bits: int) -> "Quantised":
        count = matrix.shape[axis] // math.gcd(matrix.shape[axis], BLOCK)
        blocks = _in_blocks(matrix.astype(jnp.float32), axis, count)
        largest = jnp.abs(blocks).max(axis, keepdims=True)
        scales = jax.lax.reduce_precision(largest, exponent_bits=8, mantissa_bits=7)
        units = (blocks / jnp.where(scales > 0, scales, 1)).reshape(matrix.shape)
        if bits == 8:
            codes = jnp.clip(jnp.round(127 * units), -127, 127).astype(jnp.int8)
        else:
            passed = [(units > border).astype(jnp.uint8) for border in (NF4[1:] + NF4[:-1]) / 2]
            low, high = jnp.split(sum(passed[1:], passed[0]), 2, axis)
            codes = low | high << 4
        return cls(codes, scales.squeeze(axis), axis)

    @property
    def shape(self) -> tuple[int, ...]:
        per_byte = 1 if self.codes.dtype == jnp.int8 else 2
        return _resized(self.codes.shape, self.axis, per_byte * self.codes.shape[self.axis])

    def decoded(self) -> jax.Array:
        codes, axis = self.codes, self.axis
        if codes.dtype == jnp.int8:
            units = codes.astype(jnp.float32) * (1 / 127)
        else:
            shifts = np.array([0, 4], np.uint8).reshape(2, *[1] * -axis)
            digits = (jnp.expand_dims(codes, axis - 1) >> shifts) & 15
            units = jnp.asarray(NF4).at[digits].get(mode="promise_in_bounds").reshape(self.shape)
        blocks = _in_blocks(units, axis, self.scales.shape[axis])
        values = blocks * jnp.expand_dims(self.scales, axis).astype(jnp.float32)
        return values.astype(self.scales.dtype).reshape(self.shape)


def block_axis(weight: Weight) -> int | None:
    """Counted from the end. None for a weight that is never quantised."""
    if weight.role != "projection" or "embed" not in weight.axes:
        return None
    return weight.axes.index("embed") - len(weight.axes)


def declare(weight: Weight, axis: int, bits: int) -> tuple[Weight, Weight]:
    """The codes and the scales of a frozen weight."""
    width = weight.shape[axis]
    if width * bits % 8:
        raise InputError(f"model.lora.base_bits = {bits} needs an even model.n_embd, not {width}.")
    codes = dataclasses.replace(
        weight,
        shape=_resized(weight.shape, axis, width * bits // 8),
        dtype=jnp.dtype("int8" if bits == 8 else "uint8"),
        init=constant(0),
        exact=True,
    )
    scales = dataclasses.replace(
        weight,
        shape=_resized(weight.shape, axis, width // math.gcd(width, BLOCK)),
        axes=tuple(None if name == "embed" else name for name in weight.axes),
        init=constant(0),
    )
    return codes, scales


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[len(shape) + axis + 1 :])


def _in_blocks(x: jax.Array, axis: int, count: int) -> jax.Array:
    """Splits an axis in two; `axis` then runs within each of the `count` blocks."""
    return x.reshape(*x.shape[:axis], count, -1, *x.shape[x.ndim + axis + 1 :])
