"""The state with which each recurrence enters a device's span of a split row.

The recurrences are linear. So each device finds what its span leaves when it starts from zero, and
how much of an earlier state survives it; only those are sent. Arguments are those of the ops.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax.models.context import Context, Mode
from ultrajax.models.split_rows import decayed_state, entering_state, unless_restarted
from ultrajax_kernels.selective_scan import selective_scan
from ultrajax_kernels.ssd import TrapezoidalState, ssd_trapezoidal, trapezoidal_state
from ultrajax_kernels.ssd.reference import outer, turn


def before_selective_scan(
    v: jax.Array,
    step: jax.Array,
    decay_rate: jax.Array,
    write: jax.Array,
    ctx: Context,
    *,
    step_bias: jax.Array,
    backend: str,
) -> jax.Array:
    empty = jnp.zeros((len(v), *decay_rate.shape), jnp.float32)
    options: dict[str, Any] = {"step_bias": step_bias, "starts": ctx.starts, "backend": backend}
    _, own = selective_scan(v, step, decay_rate, write, write, state=empty, **options)
    assert own is not None

    @jax.checkpoint  # so that no float32 step size is kept
    def total(step: jax.Array, bias: jax.Array) -> jax.Array:
        return jax.nn.softplus(step.astype(jnp.float32) + bias).sum(1)

    return decayed_state(own, jnp.exp(total(step, step_bias)[..., None] * decay_rate), ctx)


def before_ssd(
    v: jax.Array, step: jax.Array, log_decay: jax.Array, write: jax.Array, ctx: Context
) -> jax.Array:
    """With one decay for each head, what a span leaves is one product, and needs no scan."""
    weights = step * jnp.exp(_sum_of_later(log_decay))
    if ctx.segments is not None:
        weights = jnp.where((ctx.segments == ctx.segments[:, -1:])[..., None], weights, 0)

    @jax.checkpoint  # so that the weighted values are not kept
    def written(v: jax.Array, weights: jax.Array, write: jax.Array) -> jax.Array:
        weighted = (v * weights[..., None]).astype(v.dtype).reshape(*write.shape[:3], -1)
        h = jnp.einsum("btgi,btgs->bgis", weighted, write, preferred_element_type=jnp.float32)
        return h.reshape(len(v), *v.shape[2:], -1)

    decay = jnp.exp(log_decay.sum(1))[..., None, None]
    return decayed_state(written(v, weights, write), decay, ctx)


def before_ssd_trapezoidal(
    v: jax.Array,
    step: jax.Array,
    log_decay: jax.Array,
    write: jax.Array,
    read: jax.Array,
    ctx: Context,
    **options: Any,
) -> TrapezoidalState:
    """Outputs depend only on differences of angles, so every span counts its own from zero."""
    rows, _, heads, width = v.shape
    empty = trapezoidal_state(rows, heads, width, write.shape[3], options["rate"].shape[2])
    _, own = ssd_trapezoidal(v, step, log_decay, write, read, state=empty, **options)
    decay = unless_restarted(jnp.exp(log_decay.sum(1)), ctx)
    # The weight with which the token before the span enters the state for the second time.
    second = (1 - options["mix"][:, 0]) * step[:, 0]

    def advance(before: TrapezoidalState, span: tuple[Any, ...]) -> TrapezoidalState:
        own, decay, second = span
        h = decay[..., None, None] * (before.h + outer(second, before.value, before.key)) + own.h
        h, key = turn(h, -own.angles[:, :, None]), turn(own.key, -own.angles)
        return TrapezoidalState(h, before.angles, key, own.value)

    return entering_state(advance, empty, (own, decay, second), ctx.mode)


def before_gated_delta(
    rule: Callable[..., Any], q: jax.Array, k: jax.Array, v: jax.Array, *gates: Any, mode: Mode
) -> jax.Array:
    """Here what survives is a matrix: the last state, from the identity and with no values."""
    (rows, length, heads, width), size = v.shape, k.shape[3]
    empty = jnp.zeros((rows, heads, size, width), jnp.float32)
    identity = jnp.broadcast_to(jnp.eye(size), (rows, heads, size, size))
    _, own = rule(q, k, v, *gates, state=empty)
    _, kept = rule(q, k, jnp.zeros((rows, length, heads, size), v.dtype), *gates, state=identity)

    def advance(h: jax.Array, span: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jnp.matmul(span[0], h, precision="highest") + span[1]

    return entering_state(advance, empty, (kept, own), mode)


def _sum_of_later(x: jax.Array) -> jax.Array:
    """For each token of x[B, T, J], the sum over those after it."""
    return jax.lax.cumsum(jnp.pad(x[:, 1:], ((0, 0), (0, 1), (0, 0))), axis=1, reverse=True)
