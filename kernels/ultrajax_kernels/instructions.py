"""A warpgroup's matrix products and copies, in the instructions of the target's card.

Hopper has `wgmma` and TMA. Ampere, Ada and both Blackwells get `mma` and `cp.async`. A kernel body
written with these functions keeps Hopper's rules and runs on all of them:

- Tiles in registers have the layout TILE, and a multiple of 64 rows.
- Matrices in shared memory are `mosaic.swizzled`. A product's factors have 16 bits.
- Copies move whole 16-byte pieces, aligned on both sides. Off Hopper they must stay in bounds.
- A copy in arrives once on a `plgpu.Barrier`, for which any warpgroup may wait.

Turing has the products in float16, but no barriers, no `copy_in` and no `jnp.maximum` of floats.

The interpreter has no `mma`. There each of its products is a `wgmma` that is waited for at once.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import ampere, backends, cards

Ref = Any  # Pallas has no public type for references
Result = TypeVar("Result")
TILE = plgpu.Layout.WGMMA  # `mma` spreads a tile over the threads in the same way


def is_hopper() -> bool:
    """Only Hopper has asynchronous products, clusters and `set_max_registers` in our kernels."""
    return backends.current_target().compute_capability == cards.HOPPER


class Accumulator(Protocol):
    """A float32 tile in registers. It lasts across `pl.loop` and `pl.when`, without a carry."""

    def add(self, a: Ref | jax.Array, b: Ref) -> None:
        """Starts adding a[M, K] @ b[K, N]. A reference may end in `.transpose((1, 0))`."""

    def read(self, pending: int = 0) -> jax.Array:
        """The sum, once no more than the latest `pending` products of any tile are running."""


def accumulate(body: Callable[..., Result], *starts: tuple[int, int] | jax.Array) -> Result:
    """Returns `body(*accumulators)`. Each starts from a float32 tile, or from a shape's zeros."""
    shapes: list[Any] = [start if isinstance(start, tuple) else start.shape for start in starts]
    values = [None if isinstance(start, tuple) else start for start in starts]
    if _uses_ampere_instructions() or not starts:
        return body(*map(ampere.Accumulator, shapes, values))
    return pl.run_scoped(
        lambda *refs: body(*map(_WgmmaAccumulator, refs, values)),
        *(plgpu.ACC(shape, jnp.float32) for shape in shapes),
    )


def product(a: Ref | jax.Array, b: Ref, start: jax.Array | None = None) -> jax.Array:
    """start + a @ b in float32, waited for."""

    def run(total: Accumulator) -> jax.Array:
        total.add(a, b)
        return total.read()

    return accumulate(run, (a.shape[0], b.shape[1]) if start is None else start)


def wait_for_products(pending: int = 0) -> None:
    """After this, the factors of all but the latest `pending` products may be overwritten."""
    if is_hopper():
        plgpu.wgmma_wait(pending)


def row_maximum(tile: jax.Array) -> jax.Array:
    """Of a float32 tile, on Turing too. A NaN may be passed over."""
    return ampere.row_maximum(tile) if _uses_ampere_instructions() else tile.max(axis=1)


def reciprocal(tile: jax.Array) -> jax.Array:
    """Of a float32 tile with no subnormal values, whose care would cost six more instructions."""
    return 1 / tile if backends.current_target().interpret else ampere.reciprocal(tile)


def copy_in(source: Ref, destination: Ref, barrier: Ref, cluster: str | None = None) -> None:
    """Starts a copy from device to shared memory. Only Hopper can share it with a `cluster`."""
    if _uses_ampere_instructions():
        assert cluster is None
        ampere.copy_in(source, destination, barrier)
    else:
        plgpu.copy_gmem_to_smem(source, destination, barrier, collective_axes=cluster)


def copy_in_group(source: Ref, destination: Ref) -> None:
    """Off Hopper, starts a copy in that has no barrier. It joins the open group of copies."""
    if _uses_ampere_instructions():
        ampere.copy_in(source, destination, None)
    else:
        destination[...] = source[...]


def wait_for_groups(pending: int, everyone: Ref) -> None:
    """Ends the open group. Waits for all but the latest `pending`, and for the whole block.

    `everyone` is a barrier with an arrival for each warpgroup. Only the interpreter needs it: a
    card has its own, which unlike Ampere's `plgpu.Barrier` takes no memory fence and no polling.
    """
    if _uses_ampere_instructions():
        ampere.wait_for_groups(pending)
    else:
        plgpu.commit_smem()
        plgpu.barrier_arrive(everyone)
        plgpu.barrier_wait(everyone)
        plgpu.commit_smem()


def copy_out(source: Ref, destination: Ref) -> None:
    """Starts a copy from shared to device memory. `commit` what was stored there first."""
    if _uses_ampere_instructions():
        ampere.copy_out(source, destination)
    else:
        plgpu.copy_smem_to_gmem(source, destination)


def wait_for_copies_out(pending: int = 0, *, read_only: bool = False) -> None:
    """Waits for all but the latest `pending`; with `read_only`, until their sources are free."""
    if _uses_ampere_instructions():
        ampere.synchronize()
    else:
        plgpu.wait_smem_to_gmem(pending, wait_read_only=read_only)


def commit() -> None:
    """Orders the warpgroup's accesses to shared memory before its later ones, of any kind."""
    if _uses_ampere_instructions():
        ampere.synchronize()
    else:
        plgpu.commit_smem()


def _uses_ampere_instructions() -> bool:
    return not is_hopper() and not backends.current_target().interpret


class _WgmmaAccumulator:
    def __init__(self, ref: Ref, start: jax.Array | None) -> None:
        self.ref, self.added_last = ref, None
        if backends.current_target().interpret:  # the interpreter cannot fill an accumulator
            self.added_last = start
        elif start is not None:
            ref[...] = start

    def add(self, a: Ref | jax.Array, b: Ref) -> None:
        plgpu.wgmma(self.ref, a, b)
        if not is_hopper():
            self.read()

    def read(self, pending: int = 0) -> jax.Array:
        total = plgpu.wgmma_accumulator_load(self.ref, wait_n=pending)
        return total if self.added_last is None else total + self.added_last
