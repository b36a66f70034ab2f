"""Copies tokens into their slots, and sums them back. A block takes one token.

A token is read once for all its slots, and the slots past the last expert's are never touched.
Shapes: N tokens, k slots for each, S slots, D channels, a multiple of 128.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import mosaic

THREADS = 128
VECTORS = (8, 4, 2, 1)  # the values that a thread moves at once; 8 make its widest access


@functools.partial(jax.jit, static_argnames="count")
def spread(x: jax.Array, slots: jax.Array, blanks: jax.Array, count: int) -> jax.Array:
    """[N, D] -> [count, D]: x[n] in slots[n], and zeros in `blanks`. Other rows are undefined.

    In both, `count` stands for nowhere.
    """
    tokens, copies = slots.shape
    blanks = jnp.pad(blanks, (0, -len(blanks) % copies), constant_values=count)

    def body(x: Any, slots: Any, out: Any) -> None:
        token, targets = _own(slots, copies)
        values = [
            lax.select(token < tokens, piece, jnp.zeros_like(piece))
            for piece in load_row(x, jnp.minimum(token, tokens - 1))
        ]
        for slot in targets:
            pl.when(slot < count)(functools.partial(store_row, out, slot, values))

    table = jnp.concatenate([slots.ravel(), blanks])
    return _launch(body, "spread", len(table) // copies, count, x, table)


@jax.jit
def collect(rows: jax.Array, slots: jax.Array) -> jax.Array:
    """[S, D] -> [N, D]: the sum of each token's rows. Slot S adds nothing."""
    (tokens, copies), count = slots.shape, len(rows)

    def body(rows: Any, slots: Any, out: Any) -> None:
        token, sources = _own(slots, copies)

        def term(slot: jax.Array) -> list[jax.Array]:
            # With no branch, all of a token's loads are under way together.
            pieces = [
                one.astype(jnp.float32) for one in load_row(rows, jnp.minimum(slot, count - 1))
            ]
            return [lax.select(slot < count, one, jnp.zeros_like(one)) for one in pieces]

        terms = zip(*map(term, sources), strict=True)
        store_row(out, token, [functools.reduce(jnp.add, pieces) for pieces in terms])

    return _launch(body, "collect", tokens, tokens, rows, slots.ravel())


def _own(slots: Any, copies: int) -> tuple[jax.Array, list[jax.Array]]:
    token = lax.axis_index("token")
    return token, [slots[token * copies + copy] for copy in range(copies)]


def _pieces(width: int) -> list[Any]:
    """Slices of a row, each one access of every thread."""
    pieces, start = [], 0
    for size in (THREADS * vector for vector in VECTORS):
        while start + size <= width:
            pieces.append(pl.ds(start, size))
            start += size
    return pieces


def load_row(ref: Any, row: jax.Array) -> list[jax.Array]:
    def load(piece: Any) -> jax.Array:
        layout = plgpu.Layout.WG_STRIDED((piece.size,), vec_size=piece.size // THREADS)
        return plgpu.load(ref.at[row, piece], layout=layout, optimized=False)

    return [load(piece) for piece in _pieces(ref.shape[1])]


def store_row(ref: Any, row: jax.Array, values: list[jax.Array]) -> None:
    for piece, value in zip(_pieces(ref.shape[1]), values, strict=True):
        mosaic.store(ref.at[row, piece], value)


def _launch(
    body: Callable[..., None], name: str, blocks: int, rows: int, x: jax.Array, table: jax.Array
) -> jax.Array:
    return mosaic.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype),
        grid=(blocks,),
        grid_names=("token",),
        kernel_name=f"pallas_experts_{name}",
        # No memory is both read and written.
        compiler_params=plgpu.CompilerParams(
            unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )(x, table)
