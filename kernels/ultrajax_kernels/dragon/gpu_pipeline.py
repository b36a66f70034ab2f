"""The frame of Dragon's GPU kernels.

A block has two warpgroups that compute, each on its own tokens, from the same streams of tiles.
While one of the two does elementwise work, the other has the matrix units.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import backends, instructions, mosaic
from ultrajax_kernels.dragon import gpu_streams_hopper, gpu_streams_mma
from ultrajax_kernels.dragon.gpu_streams import WORKERS, Ring, Stream, Wanted, select, shared
from ultrajax_kernels.instructions import Ref

ROWS = 64  # tokens per worker, unless a sweep is given more
BLOCK = WORKERS * ROWS
TILE = 64  # neurons
LAYOUT = instructions.TILE


class Sweep(NamedTuple):
    """A grid in which each block of tokens goes through a head's neurons, or a part of them."""

    heads: int
    parts: int
    blocks: int
    steps: int  # tiles of a part
    cluster: str | None  # on Hopper two blocks share each load, or the L2 cache would bound them

    @classmethod
    def of(
        cls, encoder: jax.Array, tokens: int, multiple: int = 1, alike: int = 0, rows: int = ROWS
    ) -> "Sweep":
        """Few tokens fill the GPU by taking more parts. The steps are a multiple of `multiple`.

        `alike` is how many neighbouring tokens take the same tiles, if not all do. A worker
        takes `rows` of them.
        """
        heads, tiles, blocks = len(encoder), encoder.shape[1] // TILE, tokens // (WORKERS * rows)
        at_once = backends.current_card().multiprocessors

        def duration(parts: int) -> int:  # in steps; starting and ending a block costs about four
            return math.ceil(heads * parts * blocks / at_once) * (tiles // parts + 4)

        parts = min((n for n in (1, 2, 4, 8, 16) if tiles % (n * multiple) == 0), key=duration)
        paired = instructions.is_hopper() and (alike or tokens) % (2 * BLOCK) == 0
        return cls(heads, parts, blocks, tiles // parts, "pair" if paired else None)

    def launch(self, body: Callable[..., None], name: str, **options: Any) -> Any:
        grid = {"head": self.heads, "part": self.parts, "block": self.blocks}
        if self.cluster:
            grid["block"] //= 2
            options |= {"cluster": (2,), "cluster_names": (self.cluster,)}
        return launch(body, name, grid, **options)

    def place(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """This block's head, its part, and its index among the blocks of tokens."""
        head, part, block = map(jax.lax.axis_index, ("head", "part", "block"))
        return head, part, 2 * block + jax.lax.axis_index(self.cluster) if self.cluster else block

    def tile(self, step: jax.Array) -> jax.Array:
        return jax.lax.axis_index("part") * self.steps + step

    def ring(self, depth: int, width: int, per_step: int = 1) -> Wanted:
        """The scratch for `weights`."""
        return Wanted(depth, per_step * self.steps, (TILE, width), self.cluster)

    def weights(self, ring: Ring, *weights: Ref) -> Stream:
        """Each step's tile of each of the weights[H, N, D]."""

        def source(matrix: Ref) -> Callable[[Any], Ref]:
            return lambda step: matrix.at[jax.lax.axis_index("head"), span(self.tile(step), TILE)]

        return stream(ring, self.steps, list(map(source, weights)), self.cluster)

    def neurons(self, ring: Ring, rows: Ref) -> Stream:
        """Each step's columns of rows[BLOCK, all tiles]."""
        columns = ring.tiles.shape[2]
        return stream(ring, self.steps, [lambda step: rows.at[:, span(self.tile(step), columns)]])


def launch(body: Callable[..., None], name: str, grid: dict[str, int], **options: Any) -> Any:
    parameters = plgpu.CompilerParams(
        approx_math=True,  # these sines are good to 1e-6 on [-π, π]
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        reduction_scratch_bytes=0,
        unsafe_no_auto_barriers=True,  # those in `write` are enough
    )
    return mosaic.kernel(
        body,
        kernel_name=name,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=WORKERS + instructions.is_hopper(),
        thread_name="warpgroup",
        compiler_params=parameters,
        **options,
    )


def stream(
    ring: Ring, steps: int, sources: list[Callable[[Any], Ref]], cluster: str | None = None
) -> Stream:
    if instructions.is_hopper():
        return gpu_streams_hopper.FedStream(ring, steps, sources, cluster)
    return gpu_streams_mma.CopiedStream(ring, steps, sources)


def run(
    streams: Sequence[Any], work: Callable[[jax.Array], None], lead: int = 0, staggered: bool = True
) -> None:
    """Runs `work(worker)` on the workers, and keeps the streams filled.

    The rest is for `gpu_streams_mma`. A step frees its tiles of `streams[lead]` before it takes
    those of the others.
    """
    if instructions.is_hopper():
        gpu_streams_hopper.run(streams, work)
    else:
        gpu_streams_mma.run(streams, work, streams[lead], staggered)


def is_large_mma_card() -> bool:
    """An A100 or a B200. Beside much shared memory they have fast products, and 24 GB or more."""
    return not instructions.is_hopper() and backends.current_card().shared_memory >= 128 * 1024


def staging(columns: int = TILE, buffers: int = 2, rows: int = ROWS) -> Any:
    """The scratch type for `write`. Only Hopper's copies out run on, and can use two buffers."""
    return shared(WORKERS, buffers if instructions.is_hopper() else 1, rows, columns)


def span(index: jax.Array | int, size: int) -> pl.Slice:
    return pl.ds(index * size, size)


def row_and_block(block: jax.Array, tokens: int, size: int = BLOCK) -> tuple[jax.Array, jax.Array]:
    """The row of `tokens` in which a block of `size` lies, and its index there."""
    return jax.lax.div(block, tokens // size), jax.lax.rem(block, tokens // size)


def transposed(matrix: Ref) -> Ref:
    return matrix.transpose((1, 0))


def in_registers(source: Ref) -> jax.Array:
    return plgpu.load(source, layout=LAYOUT, optimized=False)


def transposed_in_registers(source: Ref) -> jax.Array:
    values = plgpu.load(transposed(source), layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False)
    return plgpu.layout_cast(values, LAYOUT)


def held(
    source: Ref, worker: jax.Array, buffers: Ref | None = None, arrived: Ref | None = None
) -> Callable[[], Any]:
    """Loads `source` to the worker's buffer, or else to registers. Returns what gives it."""
    if buffers is None or arrived is None:
        values = in_registers(source)
        return lambda: values
    instructions.copy_in(source, buffers.at[worker], arrived.at[worker])
    plgpu.barrier_wait(arrived.at[worker])
    return lambda: select(buffers, worker)


def per_row(source: Ref, columns: int) -> jax.Array:
    """source[rows] -> [rows, columns]."""
    values = plgpu.load(source, layout=LAYOUT.reduce(1), optimized=False)
    tile = jax.lax.broadcast_in_dim(values, (*source.shape, columns), [0])
    return plgpu.layout_cast(tile, LAYOUT)


def per_column(source: Ref, rows: int) -> jax.Array:
    """source[columns] -> [rows, columns]."""
    values = plgpu.load(source, layout=LAYOUT.reduce(0), optimized=False)
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(values, (rows, *source.shape), [1]), LAYOUT)


def nonzero(sizes: jax.Array) -> jax.Array:
    """1 or 0, for bfloat16 sizes >= 0. Comparing and selecting would take their pairs apart."""
    return jnp.minimum(sizes * 2.0**127, 1)


def write(tile: jax.Array, staging: Ref, count: jax.Array | int, destination: Ref) -> None:
    """Starts a worker's `count`th copy to device memory, through its staging buffers in turn."""
    buffers = staging.shape[0]
    buffer = staging.at[jax.lax.rem(count, buffers)]
    instructions.wait_for_copies_out(buffers - 1, read_only=True)
    buffer[...] = tile
    instructions.commit()
    instructions.copy_out(buffer, destination)


def with_accumulators(*columns: int, rows: int = ROWS) -> Callable[[Callable[..., Any]], Any]:
    """Decorates a function, and calls it at once with a zeroed accumulator of each width."""
    return lambda body: instructions.accumulate(body, *((rows, n) for n in columns))
