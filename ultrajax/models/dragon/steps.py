"""Fast steps, and other contexts whose columns are not the call's tokens.

With f fast steps a token passes through the layers f times. The passes meet only in the state, so
they run as one sequence in which each token stands f times at its one position.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ultrajax.models.context import Context
from ultrajax_kernels.dropout import fold

_PER_TOKEN = ("tokens", "positions", "starts", "segments", "seeds", "real")


def rearranged(ctx: Context, function: Callable[[jax.Array], jax.Array]) -> Context:
    """Applies `function` to each of the context's arrays [B or 1, T]."""
    arrays = {name: jax.tree.map(function, getattr(ctx, name)) for name in _PER_TOKEN}
    return dataclasses.replace(ctx, **arrays)


def with_fast_steps(ctx: Context, count: int) -> Context:
    if count == 1:
        return ctx
    ctx = rearranged(ctx, lambda array: jnp.repeat(array, count, axis=1))
    passes = _passes(ctx, count)
    return dataclasses.replace(
        ctx,
        starts=None if ctx.starts is None else ctx.starts & (passes == 0),
        seeds=None if ctx.seeds is None else fold(ctx.seeds, passes),
    )


def step_numbers(ctx: Context, count: int) -> jax.Array:
    """int32[B or 1, T]: how many steps of its document come before each step of `ctx`."""
    return ctx.positions * count + _passes(ctx, count)


def _passes(ctx: Context, count: int) -> jax.Array:
    return jnp.arange(ctx.tokens.shape[1], dtype=jnp.int32) % count
