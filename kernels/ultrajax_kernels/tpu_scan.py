"""A chunked recurrence on a TPU: the states of a group's heads stay in VMEM while chunks pass by.

Every array is cut into tiles [B, chunks, heads or groups, rows, columns]. Tokens lie along the
lanes, so that a scalar per token is a row and a narrow head wastes none. The forward kernel keeps
each chunk's first state; from it, the backward kernel recomputes and differentiates the chunk.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ultrajax_kernels import backends
from ultrajax_kernels.padding import round_up
from ultrajax_kernels.varying import checks_varying

CHUNK = 128  # tokens: one row of lanes
HEADS_AT_ONCE = 8  # at most, in one step of the grid
LARGEST_SIDE = 256  # of a head's state
LARGEST_GROUP_STATE = 2**20  # elements; VMEM holds four copies
_VMEM_BYTES = 48 * 2**20

Refs = dict[str, Any]
Tiles = dict[str, jax.Array]
Advance = Callable[[jax.Array, Tiles, Any], tuple[jax.Array, jax.Array]]
"""(a head's state [P, S], its tiles and its group's, the products' dtype) -> (state, outputs)."""


def unsupported(v: jax.Array, k: jax.Array) -> str | None:
    """For values [B, T, J, P] and keys [B, T, G, S]."""
    (heads, width), (groups, size) = v.shape[2:], k.shape[2:]
    if v.dtype not in (jnp.bfloat16, jnp.float32):
        return f"it takes bfloat16 or float32, not {v.dtype}"
    if width % 16 or max(width, size) > LARGEST_SIDE:
        return f"it needs P a multiple of 16, and P and S up to {LARGEST_SIDE}, not {width, size}"
    if heads // groups * width * round_up(size, 128) > LARGEST_GROUP_STATE:
        return "the states of one group's heads do not fit in VMEM"
    if checks_varying():
        return "inside shard_map it needs check_vma=False"
    return None


def tile(x: jax.Array) -> jax.Array:
    """[B, T, N, ...] -> [B, chunks, N, rows, CHUNK]."""
    return jnp.moveaxis(x.reshape(len(x), x.shape[1] // CHUNK, CHUNK, x.shape[2], -1), 2, -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def scan_chunks(
    name: str, advance: Advance, first: jax.Array, own: Tiles, shared: Tiles
) -> tuple[jax.Array, jax.Array]:
    """The last states and the outputs' tiles. The heads' tiles include v, and the groups' k."""
    last, results = _sweep(name, advance, (first, own, shared), {"out": own["v"]})
    return last, results["out"]


def _sweep(name: str, advance: Advance, inputs: Any, wanted: Refs) -> tuple[jax.Array, Tiles]:
    def head_step(h: jax.Array, x: Tiles, dtype: Any) -> tuple[jax.Array, Tiles]:
        after, out = advance(h, x, dtype)
        return after, {"out": out, "h": h}

    return _launch(name, head_step, inputs, wanted, {})[:2]


def _forward(
    name: str, advance: Advance, first: jax.Array, own: Tiles, shared: Tiles
) -> tuple[Any, tuple[Tiles, Tiles]]:
    v = own["v"]
    wanted = {"out": v, "h": jax.ShapeDtypeStruct((*v.shape[:2], *first.shape[1:]), v.dtype)}
    last, results = _sweep(name, advance, (first, own, shared), wanted)
    return (last, results["out"]), (own | {"h": results["h"]}, shared)


def _backward(
    name: str, advance: Advance, saved: tuple[Tiles, Tiles], d: tuple[jax.Array, jax.Array]
) -> tuple[Any, ...]:
    def head_step(d_h: jax.Array, x: Tiles, dtype: Any) -> tuple[jax.Array, Tiles]:
        h, d_out = x.pop("h"), x.pop("d_out")
        return jax.vjp(lambda h, x: advance(h, x, dtype), h, x)[1]((d_h, d_out))

    (own, shared), (d_last, d_out) = saved, d
    wanted = {key: x for key, x in own.items() if key != "h"}
    inputs = d_last, own | {"d_out": d_out}, shared
    d_first, d_own, d_shared = _launch(name, head_step, inputs, wanted, shared, reverse=True)
    return d_first, d_own, {key: x.astype(shared[key].dtype) for key, x in d_shared.items()}


scan_chunks.defvjp(_forward, _backward)


def _launch(
    name: str,
    head_step: Callable[[jax.Array, Tiles, Any], tuple[jax.Array, Tiles]],
    inputs: tuple[jax.Array, Tiles, Tiles],
    own_results: Refs,
    summed_results: Refs,
    reverse: bool = False,
) -> tuple[jax.Array, Tiles, Tiles]:
    """Carries each head's state through `head_step`, chunk after chunk.

    Args:
        name: of the op, for profiles.
        head_step: (state, the head's and its group's tiles, dtype) -> (state, named results).
        inputs: the first states [B, J, P, S], the heads' own tiles, and the groups' tiles.
        own_results: arrays shaped like the results that are kept for each head.
        summed_results: the same for results that are summed over a group, in float32.
        reverse: whether the last chunk comes first.
    """
    first, own, shared = inputs
    rows, chunks, groups = shared["k"].shape[:3]
    heads = first.shape[1] // groups
    at_once = max(n for n in range(1, HEADS_AT_ONCE + 1) if heads % n == 0)
    blocks = heads // at_once

    def kernel(first: Any, own: Refs, shared: Refs, state: Any, kept: Refs, summed: Refs) -> None:
        block = pl.program_id(3)

        @pl.when((pl.program_id(2) == 0) & (block == 0))
        def start_row() -> None:
            state[...] = first[...]

        @pl.when(block == 0)
        def start_chunk() -> None:
            for ref in summed.values():
                ref[...] = jnp.zeros(ref.shape, ref.dtype)

        @pl.loop(0, at_once)
        def one_head(i: jax.Array) -> None:
            x = {name: ref[i].astype(jnp.float32) for name, ref in own.items()}
            x |= {name: ref[0].astype(jnp.float32) for name, ref in shared.items()}
            head = block * at_once + i
            state[head], results = head_step(state[head], x, own["v"].dtype)
            for name, ref in kept.items():
                ref[i] = results[name].astype(ref.dtype)
            for name, ref in summed.items():
                ref[0] += results[name]

    def specs(arrays: Refs, per_head: bool) -> dict[str, pl.BlockSpec]:
        def place(row: Any, group: Any, index: Any, block: Any) -> tuple[Any, ...]:
            chunk = chunks - 1 - index if reverse else index
            return row, chunk, group * blocks + block if per_head else group, 0, 0

        front = None, None, at_once if per_head else 1
        return {name: pl.BlockSpec((*front, *x.shape[3:]), place) for name, x in arrays.items()}

    states = pl.BlockSpec((None, heads, *first.shape[2:]), lambda row, g, *_: (row, g, 0, 0))
    return pl.pallas_call(
        kernel,
        out_shape=(
            jax.ShapeDtypeStruct(first.shape, jnp.float32),
            {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in own_results.items()},
            {
                name: jax.ShapeDtypeStruct(x.shape, jnp.float32)
                for name, x in summed_results.items()
            },
        ),
        grid=(rows, groups, chunks, blocks),
        in_specs=(states, specs(own, True), specs(shared, False)),
        out_specs=(states, specs(own_results, True), specs(summed_results, False)),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary", "arbitrary"),
            vmem_limit_bytes=_VMEM_BYTES,
        ),
        interpret=pltpu.InterpretParams() if backends.current_target().interpret else False,
        name=f"{name}_backward" if reverse else f"{name}_forward",
    )(*inputs)


def to_the_end(sums: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """What a chunk leaves of its first state [1, size] and of each token [1, CHUNK].

    `sums` [1, CHUNK] are the running sums of its log decays.
    """
    is_last = lax.broadcasted_iota(jnp.int32, (1, CHUNK), 1) == CHUNK - 1
    total = jnp.where(is_last, sums, 0).sum(axis=1, keepdims=True)
    return jnp.exp(jnp.broadcast_to(total, (1, size))), jnp.exp(total - sums)


def as_column(row: jax.Array) -> jax.Array:
    """[1, N] -> [N, CHUNK]."""
    return jnp.broadcast_to(row, (CHUNK, row.shape[1])).T


def _rounded_product(a: jax.Array, b: jax.Array, axes: tuple[int, int], dtype: Any) -> jax.Array:
    dimensions = ((axes[0],), (axes[1],)), ((), ())
    a, b = a.astype(dtype), b.astype(dtype)
    return lax.dot_general(a, b, dimensions, preferred_element_type=jnp.float32)


# JAX's own derivative would round the products' results, and not their operands.
@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def product(a: jax.Array, b: jax.Array, axes: tuple[int, int], dtype: Any) -> jax.Array:
    """Contracts one axis of each matrix."""
    return _rounded_product(a, b, axes, dtype)


def _product_forward(
    a: jax.Array, b: jax.Array, axes: tuple[int, int], dtype: Any
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _rounded_product(a, b, axes, dtype), (a, b)


def _product_backward(
    axes: tuple[int, int], dtype: Any, saved: tuple[jax.Array, jax.Array], d: jax.Array
) -> tuple[jax.Array, jax.Array]:
    def gradient(side: int) -> jax.Array:
        other, free = saved[1 - side], 1 - axes[1 - side]
        if axes[side] == 0:
            return _rounded_product(other, d, (free, 1 - side), dtype)
        return _rounded_product(d, other, (1 - side, free), dtype)

    return gradient(0), gradient(1)


product.defvjp(_product_forward, _product_backward)
