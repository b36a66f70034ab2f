"""The GPU kernel for all that does not depend on the state: a block takes one chunk of one head.

With S the chunk's first state, and a row for each token, the chunk then comes to:

    written = solver @ (v - KEY_READ * (k @ S))
    out = QUERY_READ * (q @ S) + scores @ written
    next S = the chunk's decay * S + k.T @ (LASTING * written)

Queries and keys stay as they came. What normalises them is part of these matrices and scalars.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import instructions, mosaic
from ultrajax_kernels.gated_delta.call import NORM_EPS
from ultrajax_kernels.instructions import TILE, Ref
from ultrajax_kernels.ssd import gpu_tiles as tiles
from ultrajax_kernels.ssd.gpu_tiles import CHUNK, SUMS
from ultrajax_kernels.ssd.operands import BLOCK

# The rows of a chunk's scalars [SCALARS, CHUNK], after SUMS, the running sums of log2(decay).
QUERY_SCALE, KEY_SCALE, QUERY_READ, KEY_READ, LASTING, SCALARS = range(1, 7)
_BETA = 1  # the row after SUMS in `gates`

Arrays = dict[str, jax.Array]
Refs = dict[str, Ref]


def prepare(q: jax.Array, k: jax.Array, gates: jax.Array, scale: float, normalize: bool) -> Arrays:
    """Returns `solver` and `scores` [B, chunks, J, CHUNK, CHUNK], and `scalars`.

    `gates` [B, chunks, J, 2, CHUNK] holds the running sums of log2(decay), and beta.
    """
    grid, blocks = gates.shape[:3], k.shape[3] // BLOCK
    pairs = jax.ShapeDtypeStruct((*grid, CHUNK, CHUNK), jnp.bfloat16)
    scalars = jax.ShapeDtypeStruct((*grid, SCALARS, CHUNK), jnp.float32)
    smem = {name: tiles.matrices(blocks, CHUNK, BLOCK) for name in "qk"}
    smem |= dict.fromkeys(("system", "inverse"), tiles.matrices(CHUNK, CHUNK, dtype=jnp.float16))
    smem["gates"] = plgpu.SMEM((2, CHUNK), jnp.float32)
    smem["key_scales"] = plgpu.SMEM((CHUNK,), jnp.float32)
    smem["ready"] = plgpu.Barrier(num_arrivals=2 * blocks + 1)
    return mosaic.kernel(
        functools.partial(_kernel, scale=scale, normalize=normalize),
        out_type=[{"solver": pairs, "scores": pairs, "scalars": scalars}],
        scratch_types=[smem],
        grid=grid,
        grid_names=("row", "chunk", "head"),
        compiler_params=tiles.COMPILER_PARAMS,
        kernel_name="gated_delta_chunks",
    )({"q": q, "k": k, "gates": gates})[0]


def decays(scalars: Ref) -> jax.Array:
    """What is left at the row's token of the column's. Above the diagonal it has no meaning."""
    rows, columns = (tiles.spread(tiles.vector(scalars.at[SUMS], axis), axis) for axis in (0, 1))
    return jnp.exp2(rows - columns)


def lower(pairs: jax.Array, diagonal: bool) -> jax.Array:
    return jnp.where(tiles.distances(False) >= int(not diagonal), pairs, tiles.zeros(CHUNK))


def row_products(a: list[Ref], b: list[Ref]) -> jax.Array:
    """Each row's dot product, for two matrices that are given as blocks of columns."""
    first, *others = (
        lax.optimization_barrier((tiles.load(x) * tiles.load(y)).sum(1))  # one block at a time
        for x, y in zip(a, b, strict=True)
    )
    return sum(others, first)


def _kernel(inputs: Refs, outputs: Refs, smem: Refs, *, scale: float, normalize: bool) -> None:
    place = row, chunk, head = tuple(map(lax.axis_index, ("row", "chunk", "head")))
    group = lax.div(head, inputs["gates"].shape[2] // inputs["k"].shape[2])
    q, k = ([smem[name].at[i] for i in range(smem[name].shape[0])] for name in "qk")
    for name, blocks in (("q", q), ("k", k)):
        for i, block in enumerate(blocks):
            place_of_block = row, pl.ds(chunk * CHUNK, CHUNK), group, pl.ds(i * BLOCK, BLOCK)
            instructions.copy_in(inputs[name].at[place_of_block], block, smem["ready"])
    instructions.copy_in(inputs["gates"].at[place], smem["gates"], smem["ready"])
    plgpu.barrier_wait(smem["ready"])
    gates = smem["gates"]
    sums, beta = (tiles.vector(gates.at[i], 0) for i in (SUMS, _BETA))

    def inverse_length(blocks: list[Ref]) -> jax.Array:
        if not normalize:
            return plgpu.layout_cast(jnp.ones(CHUNK, jnp.float32), TILE.reduce(1))
        return lax.rsqrt(row_products(blocks, blocks) + NORM_EPS)

    query_scale, key_scale = scale * inverse_length(q), inverse_length(k)
    smem["key_scales"][...] = key_scale
    scores, overlaps = tiles.products(
        *(list(zip(x, map(tiles.transposed, k), strict=True)) for x in (q, k))
    )
    instructions.commit()  # q and k have served, and their memory takes the results
    scalars = {
        SUMS: sums,
        QUERY_SCALE: query_scale,
        KEY_SCALE: key_scale,
        QUERY_READ: jnp.exp2(sums) * query_scale,
        KEY_READ: jnp.exp2(sums) * key_scale,
        LASTING: jnp.exp2(gates[SUMS, CHUNK - 1] - sums),
    }
    between = decays(gates)
    scores = lower(scores * between * tiles.spread(query_scale, 0), diagonal=True)
    q[0][...] = lax.optimization_barrier(scores).astype(jnp.bfloat16)
    key_scales = tiles.spread(key_scale, 0) * tiles.spread(tiles.vector(smem["key_scales"], 1), 1)
    overlaps = lax.optimization_barrier(lower(overlaps * between * key_scales, diagonal=False))
    rounded = overlaps.astype(jnp.float16)

    # With N the overlaps, (1 + βN)⁻¹ β = (1 - βN (1 + βN)⁻¹) β. On the right, both βs multiply in
    # float32, so a token with a tiny β keeps its precision. The gradient of β relies on that.
    _invert(overlaps * tiles.spread(-beta, 0), smem["system"], smem["inverse"])
    solver = _identity() - tiles.spread(beta, 0) * instructions.product(rounded, smem["inverse"])
    solver *= tiles.spread(key_scale, 0) * tiles.spread(tiles.vector(gates.at[_BETA], 1), 1)
    k[0][...] = solver.astype(jnp.bfloat16)
    instructions.commit()
    for name, blocks in (("scores", q), ("solver", k)):
        instructions.copy_out(blocks[0], outputs[name].at[place])
    for index, values in scalars.items():
        outputs["scalars"][*place, index] = values
    instructions.wait_for_copies_out(0, read_only=True)


def _invert(x: jax.Array, system: Ref, inverse: Ref) -> None:
    """Leaves (1 - x)⁻¹ in `inverse`, for a strictly lower triangular x.

    It doubles the size of the inverted blocks on the diagonal: those of T give those of T + T x T.
    A power series would need as few products, but its terms grow huge when keys are alike.
    The factors are float16, which has three more bits than bfloat16.
    """
    rows, columns = (plgpu.broadcasted_iota(jnp.int32, x.shape, i, layout=TILE) for i in (0, 1))

    def corners(matrix: jax.Array, level: int) -> jax.Array:
        """The parts that join two blocks of size 2^level."""
        joins = (rows >> level) ^ 1 == columns >> level
        return lax.optimization_barrier(jnp.where(joins, matrix, tiles.zeros(CHUNK)))

    def publish(blocks: jax.Array) -> jax.Array:
        inverse[...] = rounded = blocks.astype(jnp.float16)
        instructions.commit()
        return rounded

    system[...] = x.astype(jnp.float16)
    blocks = _identity() + corners(x, 0)
    for level in range(1, CHUNK.bit_length() - 1):
        halfway = corners(instructions.product(publish(blocks), system), level)
        blocks = instructions.product(halfway.astype(jnp.float16), inverse, blocks)
        instructions.commit()
    publish(blocks)


def _identity() -> jax.Array:
    return jnp.where(tiles.distances(False) == 0, tiles.zeros(CHUNK) + 1, tiles.zeros(CHUNK))
