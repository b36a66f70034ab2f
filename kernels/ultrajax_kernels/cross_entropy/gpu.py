"""A chunk's softmax on a GPU, as the epilogue of the head's product: logits are never stored.

The largest logit is not known in time, so the target's logit is subtracted instead; bfloat16 has
the range for that. Should a token's loss be too large for it, a second launch redoes the chunk
with the largest logits, which the first has found. Otherwise that launch returns at once.

Where cuBLAS is the faster, it stands in for the first launch, with one pass over its logits.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ultrajax_kernels import fusing, mosaic, product
from ultrajax_kernels.cross_entropy import chunked
from ultrajax_kernels.cross_entropy.call import Call
from ultrajax_kernels.cross_entropy.chunked import Softmax
from ultrajax_kernels.cross_entropy.xla import by_groups
from ultrajax_kernels.fast_math import LOG2_E, soft_cap
from ultrajax_kernels.padding import round_up
from ultrajax_kernels.product import PIECE, TILE, Tile, tiled_product
from ultrajax_kernels.varying import checks_varying

LARGEST_EXPONENT = 50  # of the 88 that the type holds, which leaves room to sum and to divide


def unsupported(call: Call) -> str | None:
    if call.x.dtype != jnp.bfloat16:
        return f"it needs bfloat16, not {call.x.dtype}"
    if checks_varying():  # the second launch writes in place
        return "inside shard_map it needs check_vma=False"
    sizes = map(round_up, (len(call.x), *call.head.shape), (TILE, 2 * TILE, PIECE))
    return product.unsupported(*sizes)


def loss_share(call: Call) -> jax.Array:
    padded = call.padded(TILE, product.best_columns(call.x.shape[1]), PIECE)
    return chunked.loss_share(_softmax, padded)


def _softmax(chunk: Call) -> Softmax:
    rows, here = chunk.local_targets()
    products = chunk.x.astype(jnp.float32) * chunk.head[rows].astype(jnp.float32)
    target_logits = chunk.sum_over_vocab(jnp.where(here, chunk.capped(products.sum(-1)), 0))
    padding = chunk.mask_padding(jnp.zeros(len(chunk.head)))

    tokens, vocabulary = len(chunk.x), len(chunk.head)
    per_tile = jax.ShapeDtypeStruct((vocabulary // TILE, tokens), jnp.float32)
    if fusing.prefers_cublas():
        first_shift, outputs = _after_cublas(chunk, per_tile)
    else:
        out_type = [jax.ShapeDtypeStruct((tokens, vocabulary), chunk.x.dtype), per_tile, per_tile]
        first_shift = target_logits
        outputs = _exponentiate(chunk, first_shift, padding, out_type=out_type)
    top = chunk.largest(outputs[2].T)
    redo = jnp.abs(top - first_shift).max() > LARGEST_EXPONENT
    shift = jnp.where(redo, top, first_shift)
    target_logits = jnp.where(redo, target_logits, first_shift)
    refs = [mosaic.in_place(output) for output in outputs]
    _exponentiate(chunk, shift, padding, *refs, out_type=[], enabled=redo.astype(jnp.int32)[None])
    exponentials, sums, _ = map(mosaic.frozen, refs)

    total = chunk.sum_over_vocab(sums.sum(0))
    losses = jnp.where(here, jnp.log(total) + (shift - target_logits), 0)
    target_errors = chunk.through_cap(jnp.exp(target_logits - shift) - total, target_logits)
    return Softmax(losses, total, chunked.with_targets(chunk, exponentials, target_errors))


def _after_cublas(chunk: Call, per_tile: jax.ShapeDtypeStruct) -> tuple[jax.Array, list[jax.Array]]:
    """The targets' logits, rounded like all others, and `_exponentiate`'s results for them."""
    products, (rows, here) = chunk.x @ chunk.head.T, chunk.local_targets()
    own = chunk.capped(products[jnp.arange(len(rows)), rows])
    shift = chunk.sum_over_vocab(jnp.where(here, own, 0))
    logits = chunk.mask_padding(chunk.capped(products))
    exponentials = jnp.exp(logits - shift[:, None])
    total, top = by_groups(jnp.sum, exponentials).sum(-1), by_groups(jnp.max, logits).max(-1)
    sums = jnp.pad(total[None], [(0, per_tile.shape[0] - 1), (0, 0)])
    errors = chunk.through_cap(exponentials, logits).astype(chunk.x.dtype)
    return shift, [errors, sums, jnp.broadcast_to(top, per_tile.shape)]


def _exponentiate(chunk: Call, shift: jax.Array, *operands: Any, **options: Any) -> Any:
    """exp(logits - shift), [N, V], and each tile's sums of it and largest logits, [V / TILE, N].

    Under a cap, the first is times the cap's slope.
    """

    def finish(
        logits: jax.Array, tile: Tile, shift: Any, padding: Any, out: Any, sums: Any, tops: Any
    ) -> None:
        if cap := chunk.cap:
            logits = soft_cap(logits, cap)
        shifts = tile.per_row(shift)  # on their way while the largest logits are found

        def masked(logits: jax.Array) -> jax.Array:
            return logits + tile.per_column(padding)

        if chunk.vocab_axis is not None:
            logits = masked(logits)
        elif chunk.vocab_size < len(chunk.head):
            is_whole = tile.column < chunk.vocab_size // TILE
            logits = jax.lax.cond(is_whole, lambda logits: logits, masked, logits)
        tops[tile.column, tile.rows] = logits.max(1)
        exponentials = jnp.exp2(logits * LOG2_E - shifts)
        sums[tile.column, tile.rows] = exponentials.sum(1)
        tile.write(chunk.through_cap(exponentials, logits), out)

    return tiled_product(
        chunk.x,
        chunk.head,
        shift * LOG2_E,
        *operands,
        transposed=True,
        finish=finish,
        name="cross_entropy",
        **options,
    )
