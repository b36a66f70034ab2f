"""Block sizes of the attention kernels: the largest that stay within a thread's registers."""

from typing import NamedTuple

from ultrajax_kernels import backends, cards, instructions


class Tiles(NamedTuple):
    warpgroups: int  # that compute, in one thread block
    rows: int  # that each of them owns
    block: int  # rows of the other side in one step
    stages: int  # blocks in shared memory; fewer, if these do not fit
    overlap: bool = False  # of one step's products with the arithmetic of another
    lean: bool = False  # spares shared memory: what it can, a warpgroup moves through registers
    cluster: int = 1  # thread blocks that share their copies, if their heads share the keys


class Tiling(NamedTuple):
    forward: Tiles
    queries: Tiles  # the kernel for dq
    keys: Tiles  # the kernel for dk and dv
    keys_apart: bool  # dk and dv together would fill the registers, so each has a kernel


def widest_head() -> int:
    return 256 if backends.current_card().compute_capability >= cards.AMPERE else 128


def choose(width: int, has_dropout: bool) -> Tiling:
    tiles = (_for_hopper if instructions.is_hopper() else _for_mma)(width, has_dropout)
    return Tiling(*tiles, keys_apart=width > 128)


def _for_hopper(width: int, has_dropout: bool) -> tuple[Tiles, Tiles, Tiles]:
    if width <= 64:
        # Wider blocks spare shared memory's bandwidth, but leave no registers for dropout's hash.
        keys = Tiles(2, 64, 64, 6) if has_dropout else Tiles(2, 64, 128, 4)
        return Tiles(3, 64, 128, 4, overlap=True), Tiles(3, 64, 64, 6), keys
    if width <= 128:
        forward, backward = Tiles(2, 64, 128, 3, overlap=True), Tiles(2, 64, 64, 4)
        if width < 128:
            return forward, backward, backward
        return forward._replace(cluster=2), backward._replace(overlap=True, cluster=2), backward
    backward = Tiles(2, 64, 64 if width <= 192 else 32, 4, lean=True)
    return Tiles(2, 64, 64, 3, overlap=True, lean=True), backward, backward


def _for_mma(width: int, has_dropout: bool) -> tuple[Tiles, Tiles, Tiles]:
    """Up to a width of 128, two thread blocks fit on a multiprocessor."""

    def held(rows: int, block: int) -> Tiles:
        return Tiles(1, rows, block, stages=2)

    def lean(rows: int, block: int) -> Tiles:
        return Tiles(1, rows, block, stages=2, lean=True)

    if width > 128:
        return held(64, 32), held(64, 16), held(64, 16)
    # With 128 rows, two products share each fragment that a warp reads from shared memory. That
    # pays on the cards with much of it, which are also those with the fastest products.
    if has_dropout or backends.current_card().shared_memory < 128 * 1024:
        if width <= 64:
            return lean(64, 64), lean(64, 64), lean(64, 32)
        return lean(64, 32), lean(64, 32), lean(64, 16 if width == 128 else 32)
    if width <= 64:
        return held(128, 64), held(128, 64), held(128, 32)
    return held(128, 32), lean(64, 64), held(64, 32)
