"""The gradients of a and b, for a product with the matrix `frozen + a @ b`.

The matrix's own gradient would cost as much as the product. These cost four narrow products.

Shapes: N tokens, D inputs, F outputs, R the rank.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag

from ultrajax_kernels.varying import vary_like


class Factors(NamedTuple):
    """An op that takes these is given a matrix that already includes `a @ b`.

    They add nothing to its result, and are there to get their gradients.
    """

    a: jax.Array  # [D, R]
    b: jax.Array  # [R, F]


LayerFactors = tuple[Factors | None, Factors | None]
"""Of a feed-forward layer's first product and of its second."""


def side_by_side(parts: Sequence[Factors | None], widths: Sequence[int]) -> Factors | None:
    """Of matrices that are joined along their outputs, of which each has so many."""
    if not any(parts):
        return None
    seconds = (
        part.b if part else jnp.zeros((0, width)) for part, width in zip(parts, widths, strict=True)
    )
    return Factors(jnp.concatenate([part.a for part in parts if part], 1), block_diag(*seconds))


def gradients(factors: Factors | None, x: jax.Array, dy: jax.Array) -> Factors | None:
    """From the product's input, x[..., D], and the gradient of its output, dy[..., F]."""
    if factors is None:
        return None
    x, dy = (array.reshape(-1, array.shape[-1]) for array in (x, dy))
    a, b = (factor.astype(x.dtype) for factor in factors)
    da = jnp.matmul(x.T, dy @ b.T, preferred_element_type=jnp.float32)
    db = jnp.matmul((x @ a).T, dy, preferred_element_type=jnp.float32)
    return Factors(da.astype(factors.a.dtype), db.astype(factors.b.dtype))


def reference_product(x: jax.Array, matrix: jax.Array, factors: Factors | None) -> jax.Array:
    """x @ matrix, from which the factors get their gradients by the chain rule alone."""
    if factors is None:
        return x @ matrix
    change = factors.a.astype(x.dtype) @ factors.b.astype(x.dtype)
    return x @ (matrix + (change - jax.lax.stop_gradient(change)))


def with_gradients(y: jax.Array, x: jax.Array, factors: Factors | None) -> jax.Array:
    """y, which is x times the matrix, as a value whose gradient also reaches the factors."""
    return y if factors is None else _with_gradients(*vary_like((y, x, factors)))


_with_gradients = jax.custom_vjp(lambda y, x, factors: y)
_with_gradients.defvjp(
    lambda y, x, factors: (y, (x, factors)),
    lambda saved, dy: (dy, None, gradients(saved[1], saved[0], dy)),
)
