"""One head's chunk as matrix products. The TPU kernels run it, and its derivative, in VMEM."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ultrajax_kernels.ssd.operands import PAIRS
from ultrajax_kernels.tpu_scan import CHUNK, Tiles, as_column, product, to_the_end


def advance(h: jax.Array, x: Tiles, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the state [P, S] after the chunk, and the outputs [P, CHUNK]; all is float32.

    Args:
        h: the state before the chunk.
        x: v [P, CHUNK]; k and q [S, CHUNK]; weight, own, skip and the running sums of the log
            decays [1, CHUNK]. When turning: step [1, CHUNK], rate [M, CHUNK], the chunk's total
            angles [1, M], and k_bias and q_bias [1, S].
        dtype: what the operands of the products are rounded to.
    """
    v, k, q, sums = x["v"], x["k"], x["q"], x["sums"]
    key, query = (lax.broadcasted_iota(jnp.int32, (CHUNK, CHUNK), axis) for axis in (0, 1))
    if "rate" in x:
        triangle = jnp.where(key <= query, 1.0, 0.0)
        angles = jnp.dot(x["rate"] * x["step"], triangle, precision="highest")
        k = _turn(k + as_column(x["k_bias"]), angles, axis=0)
        q = _turn(q + as_column(x["q_bias"]), angles, axis=0)

    between = jnp.exp(jnp.where(key < query, sums - as_column(sums), -jnp.inf))
    weighted = v * x["weight"]
    out = product(weighted, product(k, q, (0, 0), dtype) * between, (1, 0), dtype)
    out += product(h, q, (1, 0), dtype) * jnp.exp(sums)
    out += v * (x["own"] * (k * q).sum(axis=0, keepdims=True) + x["skip"])

    decay, lasting = to_the_end(sums, h.shape[1])
    h = h * decay + product(weighted * lasting, k, (1, 1), dtype)
    return _turn(h, -x["total"], axis=1) if "rate" in x else h, out


def _turn(x: jax.Array, angles: jax.Array, axis: int) -> jax.Array:
    parts = jnp.split(x, x.shape[axis] // PAIRS, axis)
    for i, angle in enumerate(jnp.split(angles, angles.shape[axis] // PAIRS, axis)):
        first, second, cos, sin = parts[2 * i], parts[2 * i + 1], jnp.cos(angle), jnp.sin(angle)
        parts[2 * i : 2 * i + 2] = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(parts, axis)
