"""The sum and the narrow products on Hopper. Each takes as long as moving its wide arrays."""

import jax
import jax.numpy as jnp

from ultrajax_kernels import mosaic
from ultrajax_kernels.low_rank import gpu_merge, gpu_products
from ultrajax_kernels.low_rank.call import Merge, Products
from ultrajax_kernels.low_rank.gpu_products import narrow_products

merged = gpu_merge.merged


def unsupported(call: Merge | Products) -> str | None:
    if call.a.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, not {call.a.dtype}"
    if isinstance(call, Merge):
        return mosaic.unsupported(len(call.a) * call.b.shape[1]) or gpu_merge.unsupported(call)
    return mosaic.unsupported(call.x.size, call.dy.size) or gpu_products.unsupported(call)


@jax.jit
def gradients(call: Products) -> tuple[jax.Array, jax.Array]:
    """Two products read x and two read dy. The wider array is read once, for both of its own."""
    x, dy, a, b = call
    if x.shape[1] > dy.shape[1]:
        da, inner = narrow_products(x, b @ dy.T, a.T)
        (db,) = narrow_products(dy, inner)
    else:
        db, dinner = narrow_products(dy, a.T @ x.T, b)
        (da,) = narrow_products(x, dinner)
    return da, db.T
