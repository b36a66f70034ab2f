"""The head and its loss with all three products in float8, a chunk of tokens at a time.

The gradient of the logits is `(1 - p) * (softmax of the other logits - one-hot target)`, where p is
the target's probability. Only the second factor is cast. It needs no maximum to scale it, keeps its
digits however sure the model is, and its largest term is exact.

Shapes: N tokens, D model width, V vocabulary, G groups of it that share a shift.
"""

import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax_kernels.cross_entropy import chunked
from ultrajax_kernels.cross_entropy.call import Call
from ultrajax_kernels.float8.formats import E4M3, E5M2, Scaled, rounded_matrix, scale_for
from ultrajax_kernels.varying import vary_like

_GAIN = 2.0**14  # brings probabilities to the top of E5M2's range
_LEAST_FACTOR = 2.0**-60  # rounds all to zero, but can still be divided by


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def loss_share(form: ModuleType, call: Call) -> jax.Array:
    """See `cross_entropy.call`."""
    return _forward(form, call)[0]


def _forward(form: ModuleType, call: Call) -> tuple[jax.Array, Any]:
    head = rounded_matrix(call.head)
    transposed = jax.lax.optimization_barrier(head.transposed())  # once for all chunks

    def add_chunk(dhead: jax.Array, rows: Any) -> tuple[jax.Array, Any]:
        chunk = chunked.chunk_of(call, call.head, rows)
        losses, factors, errors, transposed_errors = _softmax(form, chunk, head)
        factors *= chunk.weights
        dx = form.product(errors, transposed, call.x.dtype, long_sum=True) * factors[:, None]
        scale = scale_for((jnp.abs(chunk.x).max(1) * jnp.abs(factors)).max(), E4M3)
        weighted_x = Scaled(form.cast(chunk.x, E4M3, *[factors / scale] * 2)[1], scale)
        dhead += form.product(transposed_errors, weighted_x, jnp.float32, long_sum=True)
        return dhead, (dx, losses)

    zeros = vary_like(jnp.zeros(call.head.shape, jnp.float32), call)
    dhead, per_chunk = jax.lax.scan(add_chunk, zeros, chunked.split(call))
    dx, losses = (jax.lax.collapse(part, 0, 2)[: len(call.x)] for part in per_chunk)
    gradients = chunked.Gradients(dx, dhead, jnp.float32(1), losses)
    return (call.weights * losses).sum(), (call, gradients)


def _backward(form: ModuleType, saved: tuple[Call, chunked.Gradients], scale: jax.Array) -> Any:
    return (chunked.cotangents(*saved, scale),)


loss_share.defvjp(_forward, _backward)


def _softmax(form: ModuleType, chunk: Call, head: Scaled) -> tuple[Any, ...]:
    """Each token's loss, and the gradient of its products: a factor, a row, and the transpose."""
    scale = scale_for(jnp.abs(chunk.x).max(1), E4M3)
    x = Scaled(form.cast(chunk.x, E4M3, *[1 / scale] * 2)[0], scale)
    rows, here = chunk.local_targets()
    terms = x.values.astype(jnp.float32) * head.values[rows].astype(jnp.float32)
    own = chunk.capped(terms.sum(1) * (x.scale * head.scale))
    target_logits = chunk.sum_over_vocab(jnp.where(here, own, 0))

    exponentials, sums, shifts = form.exponentiate(x, head, chunk)
    top = chunk.largest(shifts.T)
    others = top + jnp.log(chunk.sum_over_vocab((sums * jnp.exp(shifts - top)).sum(0)))
    losses = jnp.where(here, jax.nn.softplus(others - target_logits), 0)

    # Under a cap the target's term has the cap's slope, of which only the exponent is cast.
    slope = chunk.through_cap(jnp.ones_like(others), target_logits)
    mantissa = jnp.where(slope > 0, jnp.frexp(slope)[0], 1)
    factors = jnp.maximum(jnp.exp(shifts - others) * (_GAIN / mantissa), _LEAST_FACTOR)  # [G, N]
    at_targets = factors[rows // (len(chunk.head) // len(factors)), jnp.arange(len(rows))]
    errors = chunked.with_targets(chunk, exponentials, -_GAIN * slope / mantissa / at_targets)
    copies = (
        Scaled(one, jnp.float32(1 / _GAIN)) for one in form.cast(errors, E5M2, *[factors] * 2)
    )
    return losses, jax.nn.sigmoid(others - target_logits) * mantissa, *copies
