"""Float8's rounding around a product in wider types, for ops whose XLA form has no float8."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ultrajax_kernels.float8.formats import (
    E4M3,
    bfloat16_values,
    narrowed,
    rounded_matrix,
    scale_for,
    stored,
)


def emulated_product(
    product: Callable[[jax.Array, jax.Array], jax.Array], rows: jax.Array, matrices: jax.Array
) -> jax.Array:
    """`product(rows, matrices)` of E4M3 values, with a scale for each row and each matrix.

    So is the gradient of the rows. That of the matrices comes from values that are not rounded.
    """
    values, scale = rounded_matrix(matrices.astype(jnp.float32))
    rounded = (values.astype(jnp.float32) * scale[..., None, None]).astype(matrices.dtype)
    y = _with_rounded_gradient(product(_rounded(rows), rounded))
    return y + product(lax.stop_gradient(rows), matrices - lax.stop_gradient(matrices))


@jax.custom_jvp
def _rounded(rows: jax.Array) -> jax.Array:
    wide = bfloat16_values(rows)
    scale = scale_for(jnp.abs(wide).max(-1, keepdims=True), E4M3)
    values = stored(narrowed(wide / scale, E4M3))
    return (values.astype(jnp.float32) * scale).astype(rows.dtype)


_rounded.defjvps(lambda tangent, *_: tangent)
_with_rounded_gradient = jax.custom_vjp(lambda y: y)
_with_rounded_gradient.defvjp(lambda y: (y, None), lambda _, dy: (_rounded(dy),))
