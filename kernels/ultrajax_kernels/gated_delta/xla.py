"""The recurrence in plain JAX: matrix products within chunks, and a scan from chunk to chunk.

What a token writes depends on what the earlier ones of its chunk wrote. That is a triangular
system, and its inverse does not depend on the state, so all chunks find theirs at once.

Axes: b row, n chunk, t and s tokens of a chunk, g group, j head of a group, k and v the state.
"""

import functools

import jax
import jax.numpy as jnp

from ultrajax_kernels import lapack
from ultrajax_kernels.gated_delta import reference
from ultrajax_kernels.gated_delta.call import Call
from ultrajax_kernels.ssd.trapezoid import in_chunks
from ultrajax_kernels.ssd.xla import decays
from ultrajax_kernels.varying import vary_like

CHUNK = 64  # tokens

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
_solve = functools.partial(
    jax.lax.linalg.triangular_solve, left_side=True, lower=True, unit_diagonal=True
)


def unsupported(call: Call) -> str | None:
    return None


def gated_delta(call: Call) -> tuple[jax.Array, jax.Array]:
    (rows, tokens, heads, width), (groups, size) = call.v.shape, call.k.shape[2:]
    if tokens == 1:
        return reference.gated_delta(call)
    chunk, dtype = min(CHUNK, tokens), call.v.dtype

    def per_head(x: jax.Array) -> jax.Array:
        """[B, T, J, ...] -> [b, n, g, j, t, ...]."""
        grouped = x.reshape(rows, tokens, groups, -1, *x.shape[3:])
        return jnp.moveaxis(in_chunks(grouped, chunk), 2, 4)

    q, k = (in_chunks(x.astype(dtype), chunk).swapaxes(2, 3) for x in call.queries_and_keys())
    v, log_decay, beta = map(per_head, (call.v, call.log_decay, call.beta))
    starts = None if call.starts is None else in_chunks(call.starts, chunk)
    between, since_start = decays(log_decay, starts)
    own = jnp.eye(chunk)
    scores, overlaps = (_product("bngtk,bngsk->bngts", x, k)[:, :, :, None] for x in (q, k))
    scores = (scores * (between + own)).astype(dtype)
    system = beta[..., None] * overlaps * between
    solver = lapack.batched(_solve, system, beta[..., None] * own)
    lasting = between[..., -1, :] + own[-1]

    def advance(h: jax.Array, xs: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        q, k, v, solver, scores, since_start, lasting = xs
        from_state, known = (
            _product("bgtk,bgjkv->bgjtv", x, h.astype(dtype)) * since_start[..., None]
            for x in (q, k)
        )
        written = _product("bgjts,bgjsv->bgjtv", solver, (v - known).astype(dtype))
        out = from_state + _product("bgjts,bgjsv->bgjtv", scores, written.astype(dtype))
        added = _product("bgsk,bgjsv->bgjkv", k, (written * lasting[..., None]).astype(dtype))
        return h * since_start[..., -1, None, None] + added, out.astype(dtype)

    chunks = q, k, v, solver.astype(dtype), scores, since_start, lasting
    first = vary_like(call.first_state().reshape(rows, groups, -1, size, width), call)
    # The backward pass then keeps each chunk's first state, and none of its float32 products.
    step = jax.checkpoint(advance, prevent_cse=False)
    last, out = jax.lax.scan(step, first, tuple(x.swapaxes(0, 1) for x in chunks))
    out = out.transpose(1, 0, 4, 2, 3, 5).reshape(rows, -1, heads, width)
    return out[:, :tokens], last.reshape(call.state_shape)
