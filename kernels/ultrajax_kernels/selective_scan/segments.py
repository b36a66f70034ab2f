"""Splits rows over time, for batches too small to fill a GPU.

The recurrence is linear, so a segment maps the state h to `decay * h + own`, where `own` is what it
leaves when it starts from zero. A first pass finds every segment's `own` at once; chaining them
gives each segment's first state, and the segments then run as rows. Gradients flow back likewise.

In shapes, Z counts the segments of a row.
"""

import dataclasses

import jax
import jax.numpy as jnp

from ultrajax_kernels.selective_scan.call import AXES, Call


def reshape_rows(call: Call, rows: int) -> Call:
    """Cuts each row into equal segments, or joins them again, so that there are `rows` rows."""
    arrays = {
        name: array.reshape(rows, -1, *array.shape[2:])
        for name, axes in AXES.items()
        if "T" in axes and (array := getattr(call, name)) is not None
    }
    return dataclasses.replace(call, **arrays)


def chained(
    segments: Call, outer: jax.Array, own: jax.Array, which: slice, *, reverse: bool = False
) -> jax.Array:
    """The states between the segments `which` of each row, and at their two ends: [B, Z + 1, S, I].

    `outer`, [B, S, I], is the first of them, or with `reverse` the last. `own` is [B * Z, S, I].
    """

    def chosen(x: jax.Array) -> jax.Array:
        return x.reshape(len(outer), -1, *x.shape[1:])[:, which]

    decay = jnp.exp(chosen(segments.step_sizes()).sum(2)[:, :, None] * segments.decay_rate.T)
    if segments.starts is not None:
        decay = jnp.where(chosen(segments.starts).any(2)[..., None, None], 0, decay)
    direction = -1 if reverse else 1
    states = [outer]
    steps = zip(*(jnp.unstack(x.reshape(decay.shape), axis=1) for x in (decay, own)), strict=True)
    for factor, added in list(steps)[::direction]:
        # Selected, so that a boundary empties even a state that is not finite.
        states.append(factor * jnp.where(factor == 0, 0, states[-1]) + added)
    return jnp.stack(states[::direction], axis=1)
