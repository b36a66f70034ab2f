"""`y_neuron_recurrence`: the gated neurons at the end of a chunk feed the activity after it.

The recurrence is not linear, so the layer runs on one chunk's worth of steps after another.

Shapes: B rows, T steps, D model width, H heads, N neurons per head.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax.models.context import Aux, Context, Mode
from ultrajax.models.dragon.branch import (
    NEURON_AXES,
    AuxiliaryMemory,
    Nested,
    state_shapes,
    where_rows,
)
from ultrajax.models.dragon.steps import rearranged, step_numbers
from ultrajax.models.dragon.unfused import Run, UnfusedBranch
from ultrajax.models.split_rows import on_whole_rows

_MOST_STATES_KEPT = 16  # beyond so many chunks, the backward pass recomputes most states


class NeuronRecurrence(AuxiliaryMemory):
    """Its own state is float32[B, H, N]."""

    inner: UnfusedBranch

    def __init__(self, inner: UnfusedBranch) -> None:
        super().__init__(inner)
        self.config = inner.block.config
        self.table = self.config.y_neuron_recurrence

    @on_whole_rows
    def increment(self, u: jax.Array, state: Any, ctx: Context) -> tuple[jax.Array, Any, Aux]:
        rows, length, width = u.shape
        size = self.table.chunk_tokens
        window = functools.partial(self._window, self.inner.prepared(ctx.mode), ctx)
        after = state or jax.tree.map(jnp.zeros_like, state_shapes(self, rows, ctx.mode))
        whole = length - length % size
        pieces = []
        if whole:
            windows = u[:, :whole].reshape(rows, -1, size, width).swapaxes(0, 1)
            after, increments = _checkpointed_scan(
                window, after, (windows, jnp.arange(0, whole, size))
            )
            pieces.append(increments.swapaxes(0, 1).reshape(rows, whole, width))
        if whole < length:
            after, rest = window(after, (u[:, whole:], whole))
            pieces.append(rest)
        return jnp.concatenate(pieces, axis=1), state and after, {}

    def _window(
        self, run: Run, ctx: Context, state: Nested, inputs: tuple[jax.Array, Any]
    ) -> tuple[Nested, jax.Array]:
        """At most a chunk's worth of steps from column `first` on, so at most one chunk ends."""
        (u, first), (memory, before), size = inputs, state, self.table.chunk_tokens

        def in_window(array: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(array, first, u.shape[1], axis=1)

        steps, ctx = (
            in_window(step_numbers(ctx, self.config.fast_steps)),
            rearranged(ctx, in_window),
        )
        ends, in_first_chunk = steps % size == size - 1, steps < size

        def with_feedback(feedback: jax.Array) -> tuple[jax.Array, Any, jax.Array]:
            boost = jnp.where(_per_step(in_first_chunk), 0, self.table.carry_in_scale * feedback)
            return run(u, memory, ctx, boost)

        increment, written, y = with_feedback(before[:, :, None])
        kept = where_rows((ends & in_first_chunk).any(1), jnp.zeros_like(before), before)
        last = jnp.where(_per_step(ends), y, 0).sum(2, dtype=jnp.float32)
        after = where_rows(ends.any(1), self._updated(kept, last, ctx.mode), before)
        if u.shape[1] > 1 and ctx.segments is not None:
            # A chunk may have ended in mid-window, and the steps after it need the new state.
            later = _per_step(jnp.cumsum(ends, axis=1) > ends)
            feedback = jnp.where(later, after[:, :, None], before[:, :, None])
            increment, written, _ = with_feedback(feedback)
        return Nested(written, after), increment

    def _updated(self, state: jax.Array, y: jax.Array, mode: Mode) -> jax.Array:
        table = self.table
        state = table.state_decay * state + table.state_update_scale * y
        squares = mode.sum_over("neurons", jnp.square(state).sum(-1, keepdims=True))
        cap = max(float(table.state_rms_cap), 1e-18)  # so that cap**-2 fits in float32
        excess = squares / self.inner.neurons * cap**-2
        return state * jax.lax.rsqrt(jnp.maximum(excess, 1))

    def own_state(self, rows: int) -> jax.Array:
        return jnp.zeros((rows, self.config.n_head, self.inner.neurons), jnp.float32)

    def own_axes(self) -> tuple[str, ...]:
        return "rows", *NEURON_AXES


def _per_step(mask: jax.Array) -> jax.Array:
    """[B or 1, T] -> a shape that broadcasts to [B, H, T, N]."""
    return mask[:, None, :, None]


def _checkpointed_scan(
    body: Any, carry: Any, inputs: tuple[jax.Array, ...]
) -> tuple[Any, jax.Array]:
    """`lax.scan`, whose backward pass keeps about twice the square root of the carries."""
    count = len(inputs[0])
    if count <= _MOST_STATES_KEPT:
        return jax.lax.scan(body, carry, inputs)
    size = math.isqrt(count)
    whole = count - count % size
    groups = [array[:whole].reshape(-1, size, *array.shape[1:]) for array in inputs]
    group = jax.checkpoint(functools.partial(jax.lax.scan, body), prevent_cse=False)
    carry, outputs = jax.lax.scan(group, carry, tuple(groups))
    outputs = outputs.reshape(whole, *outputs.shape[2:])
    if whole < count:
        carry, rest = jax.lax.scan(body, carry, tuple(array[whole:] for array in inputs))
        outputs = jnp.concatenate([outputs, rest])
    return carry, outputs
