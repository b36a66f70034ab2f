"""The recurrence in plain JAX: matrix products within chunks, and a scan from chunk to chunk.

Axes: b row, n chunk, t and s tokens of a chunk, g group, j head of a group, p and z the state.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax_kernels.ssd import reference, trapezoid
from ultrajax_kernels.ssd.call import Call, State
from ultrajax_kernels.ssd.trapezoid import in_chunks
from ultrajax_kernels.varying import vary_like

# Decays between tokens are differences of running sums, which one huge term would blur.
# Below this, what survives a token is far under float32's rounding anyway.
LEAST_LOG_DECAY = -30.0

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def unsupported(call: Call) -> str | None:
    return None


def ssd(call: Call) -> tuple[jax.Array, State | None]:
    rows, tokens, heads, width = call.v.shape
    if tokens == 1:
        return reference.ssd(call)
    chunk, dtype = min(call.chunk_size, tokens), call.v.dtype
    k, q, turns = _keys_and_queries(call, chunk)
    groups = k.shape[3]

    def per_head(x: jax.Array) -> jax.Array:
        """[B, T, J, ...] -> [b, n, t, g, j, ...]."""
        return in_chunks(x.reshape(rows, tokens, groups, -1, *x.shape[3:]), chunk)

    def per_token(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, -1, 2)[..., None]  # bngjt -> bntgj1

    v = per_head(call.v)
    log_decay, weight, own = (
        jnp.moveaxis(per_head(x), 2, -1) for x in (call.log_decay, *trapezoid.weights(call))
    )
    starts = None if call.starts is None else in_chunks(call.starts, chunk)
    between, since_start = decays(log_decay, starts)

    pairs = jnp.where(jnp.eye(chunk, dtype=bool), own[..., None, :], between * weight[..., None, :])
    scores = _product("bntgz,bnsgz->bngts", q, k)[:, :, :, None] * pairs
    out = _product("bngjts,bnsgjp->bntgjp", scores.astype(dtype), v)

    lasting = weight * between[..., -1, :].at[..., -1].set(1)
    written = _product("bnsgjp,bnsgz->nbgjpz", (v * per_token(lasting)).astype(dtype), k)

    def advance(h: jax.Array, xs: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        decay, new, angles = xs
        after = decay[..., None, None] * h + new
        if angles is not None:
            after = reference.turn(after, -angles[:, :, None, None])
        return after, h.astype(dtype)

    first = trapezoid.first_state(call)
    first = jnp.zeros_like(written[0]) if first is None else first.reshape(written.shape[1:])
    chunks = since_start[..., -1].swapaxes(0, 1), written, turns
    last, entering = jax.lax.scan(advance, vary_like(first, call), chunks)
    out += _product("bntgz,nbgjpz->bntgjp", q, entering) * per_token(since_start)

    out = out.reshape(rows, -1, heads, width)[:, :tokens]
    if call.skip is not None:
        out += call.skip[:, None] * call.v
    return out.astype(dtype), trapezoid.last_state(call, last.reshape(rows, heads, width, -1))


def _keys_and_queries(call: Call, chunk: int) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """k and q [b, n, t, g, z]; in Mamba-3 each head is a group, and turns [n, b, g, M] a chunk."""
    k, q = in_chunks(call.write, chunk), in_chunks(call.read, chunk)
    if not (extra := call.trapezoid):
        return k, q, None
    turns = in_chunks(call.step, chunk)[..., None] * in_chunks(extra.rate, chunk)[:, :, :, None]
    angles = jnp.cumsum(turns, axis=2)
    k, q = (
        reference.turn(reference.per_head(x, len(bias)) + bias, angles).astype(x.dtype)
        for x, bias in ((k, extra.write_bias), (q, extra.read_bias))
    )
    return k, q, angles[:, :, -1].swapaxes(0, 1)


def decays(log_decay: jax.Array, starts: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """What is left at token t of an earlier token s [b, n, g, j, t, s], and of the first state."""
    log_decay = jnp.maximum(log_decay, LEAST_LOG_DECAY)
    seen = jnp.tri(log_decay.shape[-1], k=-1, dtype=bool)
    unbroken = jnp.asarray(True)
    if starts is not None:
        starts = starts[:, :, None, None]
        log_decay = jnp.where(starts, 0, log_decay)
        document = jnp.cumsum(starts, axis=-1)
        seen &= document[..., None] == document[..., None, :]
        unbroken = document == 0
    sums = jnp.cumsum(log_decay, axis=-1)
    between = jnp.exp(jnp.where(seen, sums[..., None] - sums[..., None, :], -jnp.inf))
    return between, jnp.where(unbroken, jnp.exp(sums), 0)
