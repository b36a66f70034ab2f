"""The one recurrence that the Pallas kernels compute, and how a call becomes it.

    k, q = write + bias[0], read + bias[1]
    h = exp(log_decay) * turn(h, -step * rate)
    o = h @ q + (own * (q · k) + skip) * v
    h = h + weight * outer(v, k)

All that differs between Mamba-2, Mamba-3, document boundaries and ragged shapes is done here, on
small arrays, and differentiated by JAX.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ultrajax_kernels.padding import pad
from ultrajax_kernels.ssd import trapezoid
from ultrajax_kernels.ssd.call import Call, State
from ultrajax_kernels.ssd.xla import LEAST_LOG_DECAY

BLOCK = 64  # columns of a key that are handled together
PAIRS = BLOCK // 2  # a block that turns holds its pairs' first members, then their second members
_FORGET = -110.0  # a log decay whose exponential is zero in float32


class Turn(NamedTuple):
    step: jax.Array  # float32[B, T, J]
    rate: jax.Array  # float32[B, T, M], M a multiple of PAIRS
    bias: jax.Array  # float32[J, 2, S]


class Operands(NamedTuple):
    """T is a whole number of chunks, and S of blocks."""

    v: jax.Array  # [B, T, J, P]
    write: jax.Array  # [B, T, G, S]
    read: jax.Array  # [B, T, G, S]
    log_decay: jax.Array  # float32[B, T, J], as are the next two
    weight: jax.Array
    own: jax.Array
    skip: jax.Array  # float32[J]
    state: jax.Array | None  # float32[B, J, P, S]
    turn: Turn | None


Recurrence = Callable[[Operands], tuple[jax.Array, jax.Array | None]]


def forgetting(log_decay: jax.Array, starts: jax.Array | None) -> jax.Array:
    """Log decays [B, T, J] that are fit for running sums, and that empty the state at `starts`."""
    log_decay = jnp.maximum(log_decay, LEAST_LOG_DECAY)
    return log_decay if starts is None else jnp.where(starts[..., None], _FORGET, log_decay)


def run(recurrence: Recurrence, call: Call, chunk: int) -> tuple[jax.Array, State | None]:
    """Computes `call` with `recurrence`, which returns o, and the last h if it got a first."""
    tokens, size = call.write.shape[1], call.write.shape[3]

    def whole_chunks(x: jax.Array) -> jax.Array:
        return pad(x, 1, chunk)

    def regroup(x: jax.Array, block: tuple[int, int]) -> jax.Array:
        """When turning, transposes each block of columns, seen as a matrix of shape `block`."""
        if not call.trapezoid:
            return x
        return x.reshape(*x.shape[:-1], -1, *block).swapaxes(-1, -2).reshape(x.shape)

    def columns(x: jax.Array) -> jax.Array:
        return regroup(pad(x, -1, BLOCK), (PAIRS, 2))

    log_decay = forgetting(call.log_decay, call.starts)
    weight, own = trapezoid.weights(call)
    skip = jnp.zeros_like(own[0, 0]) if call.skip is None else call.skip
    turn = None
    if extra := call.trapezoid:
        bias = columns(jnp.stack([extra.write_bias, extra.read_bias], axis=1))
        turn = Turn(whole_chunks(call.step), whole_chunks(pad(extra.rate, -1, PAIRS)), bias)
    first = trapezoid.first_state(call)
    first = None if first is None else columns(first)
    sequences = call.v, columns(call.write), columns(call.read), log_decay, weight, own
    out, last = recurrence(Operands._make((*map(whole_chunks, sequences), skip, first, turn)))
    if last is not None:
        last = regroup(last, (2, PAIRS))[..., :size]
    return out[:, :tokens], trapezoid.last_state(call, last)
