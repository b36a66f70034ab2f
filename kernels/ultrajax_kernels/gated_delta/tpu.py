"""The recurrence on a TPU: one head's chunk as matrix products, which `tpu_scan` runs in VMEM."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ultrajax_kernels import tpu_scan
from ultrajax_kernels.gated_delta.call import Call
from ultrajax_kernels.padding import pad
from ultrajax_kernels.ssd.operands import BLOCK, forgetting
from ultrajax_kernels.tpu_scan import CHUNK, Tiles, as_column, product, scan_chunks


def unsupported(call: Call) -> str | None:
    return tpu_scan.unsupported(call.v, call.k)


def gated_delta(call: Call) -> tuple[jax.Array, jax.Array]:
    (rows, tokens, heads, width), size = call.v.shape, call.k.shape[3]

    def tile(x: jax.Array) -> jax.Array:
        return tpu_scan.tile(pad(x, 1, CHUNK))

    q, k = (tile(pad(x.astype(call.v.dtype), 3, BLOCK)) for x in call.queries_and_keys())
    sums = jnp.cumsum(tile(forgetting(call.log_decay, call.starts)), axis=-1)
    own = {"v": tile(call.v), "beta": tile(call.beta), "sums": sums}
    first = pad(call.first_state().mT, 3, BLOCK)
    last, out = scan_chunks("gated_delta", _advance, first, own, {"q": q, "k": k})
    out = jnp.moveaxis(out, -1, 2).reshape(rows, -1, heads, width)
    return out[:, :tokens], last[..., :size].mT


def _advance(h: jax.Array, x: Tiles, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The state [V, K] after the chunk, and the outputs [V, CHUNK]. Pairs are [earlier, later]."""
    q, k, sums, beta = x["q"], x["k"], x["sums"], x["beta"]
    earlier, later = _indices()
    between = jnp.exp(jnp.where(earlier <= later, sums - as_column(sums), -jnp.inf))
    overlaps = jnp.where(earlier < later, product(k, k, (0, 0), dtype) * between * beta, 0)
    error = x["v"] - product(h, k, (1, 0), dtype) * jnp.exp(sums)
    written = product(error * beta, _inverse(overlaps), (1, 0), dtype)
    out = product(h, q, (1, 0), dtype) * jnp.exp(sums)
    out += product(written, product(k, q, (0, 0), dtype) * between, (1, 0), dtype)
    decay, lasting = tpu_scan.to_the_end(sums, h.shape[1])
    return h * decay + product(written * lasting, k, (1, 1), dtype), out


def _indices() -> list[jax.Array]:
    return [lax.broadcasted_iota(jnp.int32, (CHUNK, CHUNK), axis) for axis in (0, 1)]


def _exact(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a, b, precision="highest")


@jax.custom_vjp
def _inverse(x: jax.Array) -> jax.Array:
    """(1 + x)⁻¹ for a strictly triangular x, by doubling the inverted blocks on the diagonal."""
    rows, columns = _indices()
    blocks = jnp.where(rows == columns, 1.0, 0.0)
    for level in range(CHUNK.bit_length() - 1):
        corners = jnp.where((rows ^ columns) >> level == 1, x, 0)
        blocks -= _exact(_exact(blocks, corners), blocks) if level else corners
    return blocks


_inverse.defvjp(
    lambda x: (_inverse(x),) * 2, lambda inverse, d: (-_exact(_exact(inverse.T, d), inverse.T),)
)
