"""The steps of the float8 layers in plain JAX, which define them. XLA hands the products to cuBLAS.

Shapes: N tokens, D model width, F hidden units, V vocabulary.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ultrajax_kernels.cross_entropy import call as cross_entropy
from ultrajax_kernels.cross_entropy.xla import by_groups
from ultrajax_kernels.float8.call import Call
from ultrajax_kernels.float8.formats import E5M2, Scaled, bfloat16_values, narrowed, stored
from ultrajax_kernels.low_rank.call import TURN
from ultrajax_kernels.low_rank.xla import joined

MASKED = -1e30  # a logit with no probability; finite, so that it can be a group's shift
Arrays = tuple[jax.Array, ...]


def unsupported(call: Call) -> str | None:
    return "float16 cannot hold its scales" if call.x.dtype == jnp.float16 else None


def cast(x: jax.Array, dtype: Any, factors: jax.Array, transposed_factors: jax.Array) -> Arrays:
    """x[N, K] in eight bits, and its transpose, each after its rows are multiplied by factors[N].

    The matrix units want the summed axis last, and a weight's gradient sums over the tokens.
    Factors [G, N] are for the groups of columns that `exponentiate` makes.
    """
    wide = bfloat16_values(x) if x.dtype == jnp.bfloat16 else x
    straight, other = (
        narrowed(wide * one.reshape(len(x), 1), dtype) for one in (factors, transposed_factors)
    )
    return straight, other.T


def transposed(matrices: list[jax.Array], rounded: Scaled) -> Scaled:
    """Of `rounded`, which was cast from `matrices`: one in bfloat16, or two to interleave."""
    return rounded.transposed()


def product(left: Scaled, right: Scaled, dtype: Any, *, long_sum: bool = False) -> jax.Array:
    """left[M, K] @ right[N, K].T.

    Hopper's matrix units sum in about 14 bits. With `long_sum`, cuBLAS carries on in float32.
    """
    a, b = stored(left.values), stored(right.values)
    # This is the pattern that XLA replaces. It widens nothing, and cuBLAS applies the scales.
    a, b = a.astype(dtype), b.astype(dtype) * right.scale.astype(dtype)
    a = a if left.scale.ndim else a * left.scale.astype(dtype)
    sums = jnp.einsum("mk,nk->mn", a, b, precision="highest" if long_sum else "default")
    return sums * left.scale.astype(dtype)[:, None] if left.scale.ndim else sums


def weight_gradients(x: Scaled, dy: Scaled, dtype: Any, count: int) -> list[jax.Array]:
    """x[D, N] @ dy[count * F, N].T, for one matrix or two that are `interleaved`."""
    gradient = product(x, dy, dtype, long_sum=True)
    return list(halves(gradient)) if count == 2 else [gradient]


def activate(x: Scaled, both: Scaled, dtype: Any) -> tuple[Arrays, jax.Array, jax.Array, jax.Array]:
    """SwiGLU of x[N, D] under both[2F, D].

    Returns what `differentiate` needs, the hidden units [N, F], each token's largest of them, and
    its largest gate or up projection.
    """
    projected = product(x, both, dtype)
    gate, up = (half.astype(jnp.float32) for half in halves(projected))
    hidden = (jax.nn.silu(gate) * up).astype(dtype)
    return (projected,), hidden, jnp.abs(hidden).max(1), jnp.abs(projected).max(1)


def differentiate(
    dy: Scaled, down: Scaled, saved: Arrays, factors: jax.Array, transposed_factors: jax.Array
) -> Arrays:
    """`cast` of the gradient of x @ both.T, [N, 2F], from dy[N, D] and down[F, D]."""
    (projected,) = saved
    dhidden = product(dy, down, projected.dtype).astype(jnp.float32)
    gate, up = (half.astype(jnp.float32) for half in halves(projected))
    dgate, dup = jax.vjp(lambda gate, up: jax.nn.silu(gate) * up, gate, up)[1](dhidden)
    return cast(interleaved(dgate, dup), E5M2, factors, transposed_factors)


def exponentiate(x: Scaled, head: Scaled, chunk: cross_entropy.Call) -> Arrays:
    """exp(logits - shifts), [N, V], of all logits but the target's and the padding's.

    With it come the sums and the shifts of G equal groups of columns, [G, N]; here there is one.
    Under a cap the first result is times the cap's slope.
    """
    logits = chunk.capped(product(x, head, chunk.x.dtype))
    ids, targets = mask_ids(chunk)
    logits = jnp.where((ids < 0) | (ids == targets[:, None]), MASKED, logits)
    shifts = by_groups(jnp.max, logits).max(1)
    exponentials = jnp.exp(logits - shifts[:, None])
    sums = by_groups(jnp.sum, exponentials).sum(1)
    return chunk.through_cap(exponentials, logits).astype(chunk.x.dtype), sums[None], shifts[None]


def mask_ids(chunk: cross_entropy.Call) -> Arrays:
    """Each row of the head's index, and each target's; -1 for padding, or a target elsewhere."""
    rows, here = chunk.local_targets()
    real = jnp.isfinite(chunk.mask_padding(jnp.zeros(len(chunk.head))))
    return jnp.where(real, jnp.arange(len(real)), -1), jnp.where(here, rows, -1)


def interleaved(gate: jax.Array, up: jax.Array) -> jax.Array:
    """Two of [..., F] -> [..., 2F]."""
    return joined([gate, up], interleaves=True)


def halves(both: jax.Array) -> Arrays:
    """The inverse of `interleaved`."""
    pieces = both.reshape(*both.shape[:-1], -1, 2, TURN)
    return tuple(pieces[..., index, :].reshape(*both.shape[:-1], -1) for index in range(2))
