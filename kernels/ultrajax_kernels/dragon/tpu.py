"""Dragon on TPUs: a block of tokens meets a tile of neurons in VMEM.

The grid is (head, slab, block, tile). A block's result is summed in VMEM over the tiles of a slab,
and a slab's weight gradient over all blocks. What the heads and slabs give is summed outside.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ultrajax_kernels import backends, dropout, phases, varying
from ultrajax_kernels.dragon import fused, tiles
from ultrajax_kernels.dragon.call import Gate, Read
from ultrajax_kernels.dragon.fused import GateOperands, GateOptions, KeyOperands, KeyOptions

Ref = Any
LANES = 128
BLOCK = 512  # tokens, at most
TILE = 256  # neurons; each half of a "rope" tile fills the lanes
SLAB = 8  # tiles, at most
SCORE_BLOCK = 256  # queries and keys, at most
SCORE_DEPTH = 2048  # neurons per step of the scores, at most
VMEM_BYTES = 48 * 2**20


def unsupported(call: Read | Gate) -> str | None:
    _, width, neurons = call.encoder.shape
    if backends.current_target().is_tpu_before_v5:
        return "it needs the VMEM of a TPU v5 or later"
    if call.u.dtype not in (jnp.bfloat16, jnp.float32):
        return f"it needs bfloat16 or float32, not {call.u.dtype}"
    if width % LANES or width > 512:
        return f"it needs a width of 128, 256, 384 or 512, not {width}"
    if neurons % TILE:
        return f"it needs a multiple of {TILE} neurons per head, not {neurons}"
    if varying.checks_varying():
        return "inside shard_map it needs check_vma=False"
    return None


class _Grid(NamedTuple):
    heads: int
    slabs: int
    blocks: int
    tiles: int  # of a slab
    block: int  # tokens
    width: int

    @classmethod
    def of(cls, encoder: jax.Array, tokens: int, block: int) -> "_Grid":
        heads, neurons, width = encoder.shape
        slab = math.gcd(neurons // TILE, SLAB)
        return cls(heads, neurons // TILE // slab, tokens // block, slab, block, width)

    def per_token(self, columns: int) -> pl.BlockSpec:  # of [M, columns]
        return pl.BlockSpec((self.block, columns), lambda h, s, b, t: (b, 0))

    def weights(self) -> pl.BlockSpec:  # of [H, N, D]
        return pl.BlockSpec((None, TILE, self.width), lambda h, s, b, t: (h, s * self.tiles + t, 0))

    def token_sums(self) -> tuple[jax.ShapeDtypeStruct, pl.BlockSpec]:
        shape = (self.heads, self.slabs, self.blocks * self.block, self.width)
        spec = pl.BlockSpec((None, None, self.block, self.width), lambda h, s, b, t: (h, s, b, 0))
        return jax.ShapeDtypeStruct(shape, jnp.float32), spec

    def weight_sums(self) -> tuple[jax.ShapeDtypeStruct, pl.BlockSpec]:
        shape = (self.heads, self.slabs * self.tiles * TILE, self.width)
        spec = pl.BlockSpec((None, self.tiles * TILE, self.width), lambda h, s, b, t: (h, s, 0))
        return jax.ShapeDtypeStruct(shape, jnp.float32), spec


def _launch(
    body: Callable[..., None], grid: Sequence[int], in_specs: list, outs: list[tuple]
) -> Callable[..., Any]:
    semantics = ("parallel", "parallel", "arbitrary", "arbitrary")
    return pl.pallas_call(
        body,
        out_shape=[shape for shape, _ in outs],
        grid=tuple(grid[:4]),
        in_specs=in_specs,
        out_specs=[spec for _, spec in outs],
        compiler_params=pltpu.CompilerParams(semantics, vmem_limit_bytes=VMEM_BYTES),  # type: ignore[arg-type]
        interpret=backends.current_target().interpret,
    )


def _product(left: jax.Array, right: jax.Array, over: tuple[int, int]) -> jax.Array:
    """Sums over one axis of each matrix, in the dtype of `right`."""
    axes = (((over[0],), (over[1],)), ((), ()))
    left = left.astype(right.dtype)
    return jax.lax.dot_general(left, right, axes, preferred_element_type=jnp.float32)


def _add(total: Ref, term: jax.Array, index: jax.Array) -> None:
    @pl.when(index == 0)
    def _() -> None:
        total[...] = jnp.zeros_like(term)

    total[...] += term


def _add_over_tiles(total: Ref, term: jax.Array) -> None:
    _add(total, term, pl.program_id(3))


def _add_over_blocks(slab: Ref, term: jax.Array) -> None:
    start = pl.multiple_of(pl.program_id(3) * TILE, TILE)
    _add(slab.at[pl.ds(start, TILE)], term, pl.program_id(2))


def _activity(x: Ref, encoder: Ref, threshold: float) -> jax.Array:
    return tiles.fire(_product(x[...], encoder[...], (1, 1)), threshold)


def _key_layout(
    options: KeyOptions, operands: KeyOperands
) -> tuple[_Grid, KeyOperands, KeyOperands, pl.BlockSpec]:
    """The grid, the operands with two axes each and their blocks, and the keys' blocks."""
    rows, tokens, width = operands.u.shape
    grid = _Grid.of(operands.encoder, rows * tokens, math.gcd(tokens, BLOCK))
    arrays = operands._replace(u=operands.u.reshape(-1, width))
    specs = KeyOperands(grid.per_token(width), grid.weights(), None, None)
    if options.code != "alibi":
        count = tiles.angles_per_tile(options.code, TILE)
        fractions = pl.BlockSpec((1, count), lambda h, s, b, t: (0, s * grid.tiles + t))
        specs = specs._replace(positions=grid.per_token(1), fractions=fractions)
        positions = operands.positions.reshape(-1, 1)
        arrays = arrays._replace(positions=positions, fractions=operands.fractions[None])
    per_row = tokens // grid.block
    keys = pl.BlockSpec(
        (None, None, grid.block, tiles.keys_per_tile(options.code, TILE)),
        lambda h, s, b, t: (b // per_row, h, b % per_row, s * grid.tiles + t),
    )
    return grid, arrays, specs, keys


def _angles(refs: KeyOperands) -> jax.Array | None:
    if refs.positions is None:
        return None
    return phases.angles(refs.positions[...], refs.fractions[...])


def _keys(options: KeyOptions, operands: KeyOperands) -> jax.Array:
    def body(refs: KeyOperands, keys: Ref) -> None:
        r = _activity(refs.u, refs.encoder, options.threshold)
        keys[...] = tiles.encode(options.code, r, _angles(refs)).astype(keys.dtype)

    grid, arrays, specs, keys = _key_layout(options, operands)
    rows, tokens, _ = operands.u.shape
    key_width = tiles.keys_per_tile(options.code, operands.encoder.shape[1])
    shape = jax.ShapeDtypeStruct((rows, grid.heads, tokens, key_width), operands.u.dtype)
    return _launch(body, grid, [specs], [(shape, keys)])(arrays)[0]


def _read_backward(
    options: KeyOptions, operands: KeyOperands, given: fused.ReadGradients
) -> tuple[jax.Array, jax.Array]:
    def body(refs: KeyOperands, d_keys: Ref, d_u: Ref, d_encoder: Ref) -> None:
        r = _activity(refs.u, refs.encoder, options.threshold)
        d_k = d_keys[...].astype(jnp.float32)
        d_drive = tiles.encode_backward(options.code, r, _angles(refs), d_k)
        _add_over_tiles(d_u, _product(d_drive, refs.encoder[...], (1, 0)))
        _add_over_blocks(d_encoder, _product(d_drive, refs.u[...], (0, 0)))

    grid, arrays, specs, keys = _key_layout(options, operands)
    outs = [grid.token_sums(), grid.weight_sums()]
    d_u, d_encoder = _launch(body, grid, [specs, keys], outs)(arrays, given.of_keys())
    return d_u.sum(axis=(0, 1)).reshape(operands.u.shape), d_encoder


def _lower_scores(keys: jax.Array) -> jax.Array:
    def body(left: Ref, right: Ref, scores: Ref) -> None:
        step = pl.program_id(3)

        @pl.when(pl.program_id(2) <= pl.program_id(1))
        def _() -> None:
            _add(scores, _product(left[...], right[...], (1, 1)), step)

    *leading, size, key_width = keys.shape
    block, depth = math.gcd(size, SCORE_BLOCK), math.gcd(key_width, SCORE_DEPTH)
    grid = (math.prod(leading), size // block, size // block, key_width // depth)
    last = grid[3] - 1
    # Above the diagonal the indices stay as they last were, so that nothing is fetched.
    specs = [
        pl.BlockSpec((None, block, depth), lambda z, i, j, k: (z, i, jnp.where(j > i, last, k))),
        pl.BlockSpec(
            (None, block, depth),
            lambda z, i, j, k: (z, jnp.minimum(i, j), jnp.where(j > i, last, k)),
        ),
    ]
    shape = jax.ShapeDtypeStruct((grid[0], size, size), jnp.float32)
    out = (shape, pl.BlockSpec((None, block, block), lambda z, i, j, k: (z, i, j)))
    chunks = keys.reshape(-1, size, key_width)
    return _launch(body, grid, specs, [out])(chunks, chunks)[0].reshape(*leading, size, size)


def _gate_layout(operands: GateOperands) -> tuple[_Grid, GateOperands, GateOperands]:
    """The grid, and the operands as the kernels take them, with their blocks."""
    tokens, width = operands.u.shape
    grid = _Grid.of(operands.encoder, tokens, math.gcd(tokens, BLOCK))
    shared = len(operands.read) == 1
    read = pl.BlockSpec((None, grid.block, width), lambda h, s, b, t: (0 if shared else h, b, 0))
    weights = grid.weights()
    specs = GateOperands(grid.per_token(width), read, weights, weights, weights, None, None)
    if operands.seeds is not None:
        operands = operands._replace(seeds=operands.seeds[:, None])
        scalars = pl.BlockSpec(memory_space=pltpu.SMEM)
        specs = specs._replace(seeds=grid.per_token(1), first_elements=scalars)
    return grid, operands, specs


def _factors(options: GateOptions, refs: GateOperands) -> tuple[jax.Array, jax.Array]:
    """The activity after dropout, and its gate."""
    r = _activity(refs.u, refs.encoder, options.thresholds[0])
    if refs.seeds is not None:
        tile = pl.program_id(1) * pl.num_programs(3) + pl.program_id(3)
        first = refs.first_elements[pl.program_id(0)] + tile * TILE
        elements = first + jax.lax.broadcasted_iota(jnp.int32, (1, TILE), 1)
        r = jnp.where(dropout.keep(refs.seeds[...], elements, options.dropout_rate), r, 0)
    return r, _activity(refs.read, refs.encoder_v, options.thresholds[1])


def _gate(options: GateOptions, operands: GateOperands) -> list[jax.Array]:
    def body(refs: GateOperands, out: Ref) -> None:
        r, g = _factors(options, refs)
        _add_over_tiles(out, _product(r * g, refs.decoder[...], (1, 0)))

    grid, arrays, specs = _gate_layout(operands)
    return [_launch(body, grid, [specs], [grid.token_sums()])(arrays)[0].sum(axis=(0, 1))]


def _gate_backward(
    options: GateOptions, operands: GateOperands, d_out: jax.Array
) -> list[jax.Array]:
    def body(refs: GateOperands, d_out: Ref, *outs: Ref) -> None:
        d_u, d_read, d_encoder, d_encoder_v, d_decoder = outs
        r, g = _factors(options, refs)
        d_y = _product(d_out[...], refs.decoder[...], (1, 1))
        d_drive, d_gate = jnp.where(r > 0, d_y * g, 0), jnp.where(g > 0, d_y * r, 0)
        _add_over_tiles(d_u, _product(d_drive, refs.encoder[...], (1, 0)))
        _add_over_tiles(d_read, _product(d_gate, refs.encoder_v[...], (1, 0)))
        _add_over_blocks(d_encoder, _product(d_drive, refs.u[...], (0, 0)))
        _add_over_blocks(d_encoder_v, _product(d_gate, refs.read[...], (0, 0)))
        _add_over_blocks(d_decoder, _product(r * g, d_out[...], (0, 0)))

    grid, arrays, specs = _gate_layout(operands)
    outs = [grid.token_sums()] * 2 + [grid.weight_sums()] * 3
    d_u, d_read, *d_weights = _launch(body, grid, [specs, specs.u], outs)(arrays, d_out)
    return [d_u.sum(axis=(0, 1)), d_read.sum(axis=1), *d_weights]


_KERNELS = fused.Kernels(LANES, TILE, _keys, _lower_scores, _read_backward, _gate, _gate_backward)

# A TPU has less memory than a GPU, so no layer keeps its keys.
read = jax.checkpoint(functools.partial(fused.read, _KERNELS))
gate = functools.partial(fused.gate, _KERNELS)
