"""Context parallelism: each device holds one span of every row, the first device the first span.

Only all-gathers, all-to-alls and sums are used. A `ppermute` involves every device of the mesh,
and would wait for ever inside a pipeline, whose stages run different tasks at any one time.

Shapes: B rows, T tokens in a span, C devices that share a row.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from flax.core import FrozenDict

from ultrajax.models.context import Carry, Context, Mode

LENGTH = "length"  # the logical axis

State = TypeVar("State")
Summary = TypeVar("Summary")
Function = TypeVar("Function", bound=Callable[..., Any])


def is_split(mode: Mode) -> bool:
    return LENGTH in mode.split_axes


def whole_rows(tree: Any, mode: Mode) -> Any:
    """Each [B, T, ...] -> [B, C T, ...]."""
    return jax.lax.all_gather(tree, mode.split_axes[LENGTH], axis=1, tiled=True)


def entering_state(
    advance: Callable[[State, Summary], State], empty: State, summary: Summary, mode: Mode
) -> State:
    """The state of a recurrence before this device's span.

    `advance` takes a state across a span, given only its `summary`, which is all that is sent.
    """
    axis = mode.split_axes[LENGTH]
    summaries = jax.tree.map(lambda x: jax.lax.all_gather(x, axis)[:-1], summary)
    is_earlier = jnp.arange(mode.shards(LENGTH) - 1) < jax.lax.axis_index(axis)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(state: State, span: tuple[jax.Array, Summary]) -> tuple[State, None]:
        choose = functools.partial(jnp.where, span[0])
        return jax.tree.map(choose, advance(state, span[1]), state), None

    return jax.lax.scan(step, empty, (is_earlier, summaries))[0]


def decayed_state(own: jax.Array, decay: jax.Array, ctx: Context) -> jax.Array:
    """`entering_state` where a span maps the state h[B, ...] to decay * h + own."""
    summary, empty = (unless_restarted(decay, ctx), own), jnp.zeros_like(own)
    return entering_state(lambda h, span: span[0] * h + span[1], empty, summary, ctx.mode)


def unless_restarted(x: jax.Array, ctx: Context) -> jax.Array:
    """x[B or 1, ...], with zeros for the rows in whose span a document starts."""
    if ctx.starts is None:
        return x
    return jnp.where(jnp.expand_dims(ctx.starts.any(1), range(1, x.ndim)), 0, x)


def sum_of_earlier_spans(x: jax.Array, mode: Mode) -> jax.Array:
    """From each device's total `x`. Zeros if the rows are whole."""
    zeros = jnp.zeros_like(x)
    return entering_state(jnp.add, zeros, x, mode) if is_split(mode) else zeros


def preceding_inputs(x: jax.Array, count: int, ctx: Context) -> jax.Array:
    """[B, count, width]: what precedes the span x[B, T, width] in its document; else zeros."""

    def preceding(values: jax.Array) -> jax.Array:
        ends = whole_rows(values[:, -count:], ctx.mode)
        first = ctx.mode.first_index(LENGTH, min(count, values.shape[1]))
        ends = jnp.pad(ends, [(0, 0), (count, 0), (0, 0)])
        return jax.lax.dynamic_slice_in_dim(ends, first, count, axis=1)

    if ctx.segments is None:
        return preceding(x)
    segments = ctx.segments[..., None]
    return jnp.where(preceding(segments) == segments[:, :1], preceding(x), 0)


def placed_in_row(ctx: Context) -> Context:
    """From the context of a span taken as a row of its own, that of the span within its row."""
    mode = ctx.mode
    if not is_split(mode):
        return ctx
    length = ctx.tokens.shape[1]
    if ctx.segments is None:
        return dataclasses.replace(ctx, positions=ctx.positions + mode.first_index(LENGTH, length))

    def advance(before: Carry, span: Carry) -> Carry:
        position = span.position + jnp.where(span.documents > 0, 0, before.position)
        return Carry(position, before.documents + span.documents, ())

    own = ctx.carry_after(())
    before = entering_state(advance, jax.tree.map(jnp.zeros_like, own), own, mode)
    placed = Context.of(ctx.tokens, mode, carry=before, starts=ctx.starts)
    return dataclasses.replace(ctx, positions=placed.positions, segments=placed.segments)


def on_whole_rows(function: Function) -> Function:
    """For a (..., x, state, ctx) -> (y, state[, aux]) that cannot work on a span.

    Every device runs it on the whole rows, and keeps its own span of the result.
    """

    @functools.wraps(function, updated=())
    def run(*args: Any) -> tuple[Any, ...]:
        *others, x, state, ctx = args
        mode = ctx.mode
        if not is_split(mode):
            return tuple(function(*args))
        first = mode.first_index(LENGTH, x.shape[1])
        span = functools.partial(
            jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=x.shape[1]
        )

        def own_part(value: jax.Array) -> jax.Array:
            if not mode.training and jnp.ndim(value) == 3:  # it marks tokens
                return span(value, axis=2)
            is_count = jnp.issubdtype(value.dtype, jnp.integer)  # which all devices add up
            return jnp.where(first == 0, value, 0) if is_count else value

        unsplit = {axis: on for axis, on in mode.split_axes.items() if axis != LENGTH}
        ctx = jax.tree.map(lambda a: whole_rows(a, mode) if jnp.ndim(a) == 2 else a, ctx)
        whole = dataclasses.replace(mode, split_axes=FrozenDict(unsplit))
        ctx = dataclasses.replace(ctx, mode=whole)
        y, state, *aux = function(*others, whole_rows(x, mode), state, ctx)
        return span(y, axis=1), state, *jax.tree.map(own_part, aux)

    return cast(Function, run)
