"""The loss and both its gradients in one pass over chunks of tokens.

A back end supplies a chunk's softmax, unnormalised. Dividing it by its sum would take another pass
over the logits, so the narrow side of each product is divided instead.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ultrajax_kernels import backends
from ultrajax_kernels.cross_entropy.call import Call
from ultrajax_kernels.varying import Tree, vary_like

# Bytes of logits in a chunk. Each chunk reads and writes the head's whole gradient, so few is fast.
CHUNK_BYTES = {"gpu": 2**30, "tpu": 2**29, "cpu": 2**26}
ROW_MULTIPLE = 128
_EVEN_ROWS = 1024  # multiples of these fill a GPU's waves of tiles
# Float16 probabilities are stored times this, which keeps all that a loss scale could have kept.
FLOAT16_GAIN = 2.0**15


_Rows = tuple[jax.Array, jax.Array, jax.Array]  # x, targets and weights


class Softmax(NamedTuple):
    losses: jax.Array  # float32[N], 0 where the target is not on this device
    total: jax.Array  # float32[N], the sum of a token's exponentials
    errors: (
        jax.Array
    )  # [N, V] in x's dtype: total * (probabilities - one-hot targets) * cap's slope


SoftmaxOf = Callable[[Call], Softmax]


class Gradients(NamedTuple):
    """Float32 gradients of the loss, which the backward pass has only to scale."""

    x: jax.Array
    head: jax.Array  # in units of `head_unit`
    head_unit: jax.Array
    weights: jax.Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def loss_share(softmax: SoftmaxOf, call: Call) -> jax.Array:
    return (call.weights * token_loss_shares(softmax, call)).sum()


def _loss_share_forward(softmax: SoftmaxOf, call: Call) -> tuple[jax.Array, tuple[Call, Gradients]]:
    gradients = _gradients(softmax, call)
    return (call.weights * gradients.weights).sum(), (call, gradients)


def _loss_share_backward(
    softmax: SoftmaxOf, saved: tuple[Call, Gradients], cotangent: jax.Array
) -> tuple[Call]:
    return (cotangents(*saved, cotangent),)


loss_share.defvjp(_loss_share_forward, _loss_share_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def token_loss_shares(softmax: SoftmaxOf, call: Call) -> jax.Array:
    """This device's share of each token's loss, float32[N], whatever the weights."""
    head = call.head.astype(call.x.dtype)
    losses = jax.lax.map(lambda rows: softmax(chunk_of(call, head, rows)).losses, split(call))
    return losses.ravel()[: len(call.x)]


def _token_loss_shares_backward(
    softmax: SoftmaxOf, call: Call, cotangent: jax.Array
) -> tuple[Call]:
    # The gradient wanted is that of the sum which has the tokens' cotangents as its weights.
    gradients = _gradients(softmax, dataclasses.replace(call, weights=cotangent))
    gradients = gradients._replace(weights=jnp.zeros_like(gradients.weights))
    return (cotangents(call, gradients, jnp.float32(1)),)


token_loss_shares.defvjp(
    lambda softmax, call: (token_loss_shares(softmax, call), call), _token_loss_shares_backward
)


def cotangents(call: Call, gradients: Gradients, scale: jax.Array) -> Call:
    """Rounds only after scaling, so that a loss scale saves small gradients."""
    return dataclasses.replace(
        call,
        x=(gradients.x * scale).astype(call.x.dtype),
        head=(gradients.head * (gradients.head_unit * scale)).astype(call.head.dtype),
        targets=np.zeros(call.targets.shape, jax.dtypes.float0),  # type: ignore[arg-type]
        weights=gradients.weights * scale,
    )


def _gradients(softmax: SoftmaxOf, call: Call) -> Gradients:
    tokens, dtype = len(call.x), call.x.dtype
    head = call.head.astype(dtype)
    head_unit = jnp.float32(1)
    if dtype == jnp.float16:  # In this unit the largest factor is 1, so x keeps its range.
        heaviest = jnp.abs(call.weights).max()
        head_unit = jnp.where(heaviest > 0, heaviest, 1) / FLOAT16_GAIN

    def add_chunk(dhead: jax.Array, rows: _Rows) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        chunk = chunk_of(call, head, rows)
        losses, total, errors = softmax(chunk)
        factor = (chunk.weights / total)[:, None]
        dx = factor * jnp.matmul(errors, head, preferred_element_type=jnp.float32)
        weighted_x = (chunk.x * (factor / head_unit)).astype(dtype)
        dhead += jnp.einsum("nv,nd->vd", errors, weighted_x, preferred_element_type=jnp.float32)
        return dhead, (dx, losses)

    zeros = vary_like(jnp.zeros(head.shape, jnp.float32), call)
    dhead, per_chunk = jax.lax.scan(add_chunk, zeros, split(call))
    dx, losses = per_chunk
    dx = dx.reshape(-1, dx.shape[-1])[:tokens]
    return Gradients(dx, dhead, head_unit, losses.ravel()[:tokens])


def with_targets(chunk: Call, exponentials: jax.Array, target_errors: jax.Array) -> jax.Array:
    """Overwrites one element per token, in place, unless its target is on another device."""
    rows, here = chunk.local_targets()
    at_targets = exponentials.at[jnp.arange(len(rows)), jnp.where(here, rows, len(chunk.head))]
    return at_targets.set(
        target_errors.astype(exponentials.dtype), mode="drop", unique_indices=True
    )


def split(call: Call) -> _Rows:
    """The tokens as [chunks, rows, ...], padded with tokens of no weight."""
    row_bytes = len(call.head) * call.x.dtype.itemsize
    return in_chunks((call.x, call.targets, call.weights), row_bytes)


def in_chunks(arrays: Tree, row_bytes: int) -> Tree:
    """Each [N, ...] as [chunks, rows, ...], padded with zeros, for logits of that size a token."""
    tokens = len(jax.tree.leaves(arrays)[0])
    most_rows = max(
        CHUNK_BYTES[backends.current_target().platform] // (row_bytes * ROW_MULTIPLE), 1
    )
    chunks = max(math.ceil(tokens / (most_rows * ROW_MULTIPLE)), 1)
    if chunks > 4 and tokens % (chunks * _EVEN_ROWS) and not tokens % ((chunks - 1) * _EVEN_ROWS):
        chunks -= 1  # each grows by a quarter at most
    rows = tokens if chunks == 1 else math.ceil(tokens / (chunks * ROW_MULTIPLE)) * ROW_MULTIPLE

    def cut(x: jax.Array) -> jax.Array:
        padding = [(0, chunks * rows - tokens)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(chunks, rows, *x.shape[1:])

    chunked: Tree = jax.tree.map(cut, arrays)
    return chunked


def chunk_of(call: Call, head: jax.Array, rows: _Rows) -> Call:
    x, targets, weights = rows
    return dataclasses.replace(call, x=x, head=head, targets=targets, weights=weights)
