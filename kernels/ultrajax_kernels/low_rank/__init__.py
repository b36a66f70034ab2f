"""Products with the matrix `frozen + a @ b`, and the gradients of a and b.

The sum is formed anew for each product, so that any fused kernel can take it. Its own gradient
would cost as much as the product. Those of a and b cost four narrow products.

Shapes: N tokens, D inputs, F outputs, R the rank.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag

from ultrajax_kernels import backends
from ultrajax_kernels.linear import linear
from ultrajax_kernels.low_rank import xla
from ultrajax_kernels.low_rank.call import Factors, Merge, Products
from ultrajax_kernels.varying import vary_like

LayerFactors = tuple[Factors | None, Factors | None]
"""Of a feed-forward layer's first product and of its second."""

_ORDER = "pallas", "xla"


def side_by_side(parts: Sequence[Factors | None], widths: Sequence[int]) -> Factors | None:
    """Of matrices that are joined along their outputs, of which each has so many."""
    if not (present := [part for part in parts if part]):
        return None
    seconds = (
        part.b if part else jnp.zeros((0, width)) for part, width in zip(parts, widths, strict=True)
    )
    firsts = jnp.concatenate([part.a for part in present], 1)
    return Factors(firsts, block_diag(*seconds), present[0].backend)


def merged(
    matrices: Sequence[jax.Array], factors: Factors | None, interleaves: bool = False
) -> jax.Array:
    """The matrices side by side, plus `a @ b` if there are factors. That sum has no gradient.

    If it `interleaves`, the matrices take turns every 64 columns, as those of b already do.
    """
    if factors is None:
        return xla.joined(matrices, interleaves)
    a, b = (factor.astype(matrices[0].dtype) for factor in (factors.a, factors.b))
    call = Merge(*vary_like(jax.lax.stop_gradient((tuple(matrices), a, b))), interleaves)
    return backends.choose("low_rank", factors.backend, _ORDER, call).merged(call)


def gradients(factors: Factors | None, x: jax.Array, dy: jax.Array) -> Factors | None:
    """From the product's input, x[..., D], and the gradient of its output, dy[..., F]."""
    if factors is None:
        return None
    x, dy = (array.reshape(-1, array.shape[-1]) for array in (x, dy))
    call = Products(x, dy, factors.a.astype(x.dtype), factors.b.astype(x.dtype))
    da, db = backends.choose("low_rank", factors.backend, _ORDER, call).gradients(call)
    return dataclasses.replace(factors, a=da.astype(factors.a.dtype), b=db.astype(factors.b.dtype))


def product(x: jax.Array, matrices: Sequence[jax.Array], factors: Factors | None) -> jax.Array:
    """x[..., D] times `merged`, in x's dtype."""
    matrix = merged([one.astype(x.dtype) for one in matrices], factors)
    return with_gradients(linear(x, matrix), x, factors)


def reference_product(x: jax.Array, matrix: jax.Array, factors: Factors | None) -> jax.Array:
    """`product`, from which the factors get their gradients by the chain rule alone."""
    if factors is None:
        return x @ matrix
    change = factors.a.astype(x.dtype) @ factors.b.astype(x.dtype)
    return x @ (jax.lax.stop_gradient(matrix) + change)


def with_gradients(y: jax.Array, x: jax.Array, factors: Factors | None) -> jax.Array:
    """y, which is x times `merged`, as a value whose gradient also reaches the factors."""
    return y if factors is None else _with_gradients(*vary_like((y, x, factors)))


_with_gradients = jax.custom_vjp(lambda y, x, factors: y)
_with_gradients.defvjp(
    lambda y, x, factors: (y, (x, factors)),
    lambda saved, dy: (dy, None, gradients(saved[1], saved[0], dy)),
)
