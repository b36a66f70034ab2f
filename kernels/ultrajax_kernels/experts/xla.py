"""The experts in plain JAX.

Only a TPU has a fast `ragged_dot`; elsewhere XLA multiplies every row by every expert. There each
expert's rows are padded to whole tiles instead, and the tiles make one batched product.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax_kernels import backends, routes
from ultrajax_kernels.experts.call import Call, owners

_ROWS_PER_COPY = 128  # copying a matrix takes about as long as multiplying this many rows by it


def unsupported(call: Call) -> str | None:
    return None


def experts(call: Call) -> jax.Array:
    if backends.current_target().platform == "tpu":

        def ragged(rows: jax.Array, bounds: jax.Array) -> jax.Array:
            sizes = jnp.diff(bounds)
            return call.feed_forward(rows, lambda x, matrices: _ragged(x, matrices, sizes))

        return _in_order(call, ragged, tile=1)

    tile = _tile(call)

    def tiled(rows: jax.Array, bounds: jax.Array) -> jax.Array:
        tiles = rows.reshape(-1, tile, rows.shape[1])
        which = owners(bounds, len(tiles))
        return call.feed_forward(tiles, lambda *pair: _product(*pair, which)).reshape(rows.shape)

    return _in_order(call, tiled, tile)


def _in_order(
    call: Call, function: Callable[[jax.Array, jax.Array], jax.Array], tile: int
) -> jax.Array:
    """The op's result, given the experts as `function(rows, bounds)`. Unused rows are zeros."""
    route, bounds, _ = call.sorted_by_expert(tile)
    scales = routes.spread(call.weights.reshape(-1, 1), route.of_copies())
    return routes.collect(function(routes.spread(call.x, route), bounds), scales, route)


def _ragged(rows: jax.Array, matrices: jax.Array, sizes: jax.Array) -> jax.Array:
    return jax.lax.ragged_dot(rows, matrices, sizes, preferred_element_type=rows.dtype)


def _tile(call: Call) -> int:
    """Large tiles waste rows, and small ones need more copies of the matrices."""
    balanced = math.sqrt(_ROWS_PER_COPY * call.most_visits / len(call.up))
    return min(2 ** max(round(math.log2(balanced)), 0), len(call.x))


@jax.custom_vjp
def _product(tiles: jax.Array, matrices: jax.Array, which: jax.Array) -> jax.Array:
    return tiles @ matrices[which]


def _product_backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    tiles, matrices, which = saved
    # Copies the matrices anew, where XLA would keep the forward pass's copies until now.
    which, cotangent = jax.lax.optimization_barrier((which, cotangent))
    owned = jax.nn.one_hot(which, len(matrices), dtype=matrices.dtype)
    dmatrices = jnp.einsum("te,tij->eij", owned, tiles.mT @ cotangent)
    return cotangent @ matrices[which].mT, dmatrices, None


_product.defvjp(lambda *inputs: (_product(*inputs), inputs), _product_backward)
