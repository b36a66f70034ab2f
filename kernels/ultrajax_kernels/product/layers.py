"""Fits a feed-forward layer of any size to the product's tiles. Zeros change none of its sums."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ultrajax_kernels import product
from ultrajax_kernels.low_rank import Factors, LayerFactors
from ultrajax_kernels.padding import pad, round_up
from ultrajax_kernels.product import PIECE, TILE


def unsupported(x: jax.Array, up: jax.Array, down: jax.Array, projections: int = 1) -> str | None:
    """For x[N, D], as many `projections` as up[D, F], and down[F, E]."""
    if x.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, not {x.dtype}"
    tokens, columns = round_up(len(x), TILE), projections * round_up(len(down), TILE)
    depth = round_up(max(len(up), down.shape[1]), PIECE)
    return product.unsupported(tokens, columns, depth, tokens * columns)


def padded(
    x: jax.Array, projections: Sequence[jax.Array], down: jax.Array
) -> tuple[jax.Array, list[jax.Array], jax.Array]:
    """The padding of the weights costs nothing where XLA can make it part of their cast."""
    projections = [pad(pad(weight, 0, PIECE), 1, TILE) for weight in projections]
    return pad(pad(x, 0, TILE), 1, PIECE), projections, pad(pad(down, 0, TILE), 1, PIECE)


def padded_factors(factors: LayerFactors, projections: int = 1) -> LayerFactors:
    """Of the matrices that `padded` returns."""
    first, second = factors
    if first:
        columns = [pad(part, 1, TILE) for part in jnp.split(first.b, projections, axis=1)]
        first = Factors(pad(first.a, 0, PIECE), jnp.concatenate(columns, axis=1), first.backend)
    if second:
        second = Factors(pad(second.a, 0, TILE), pad(second.b, 1, PIECE), second.backend)
    return first, second
