"""Block sizes of the attention kernels, chosen by timing them on an H100."""

from typing import NamedTuple

from ultrajax_kernels.mosaic import MULTIPROCESSORS


class Tiles(NamedTuple):
    warpgroups: int  # that compute, each on 64 rows
    block: int  # rows of the other side in one step
    stages: int  # blocks in shared memory
    overlap: bool = True  # of one step's products with the arithmetic of another
    grid: int = MULTIPROCESSORS  # thread blocks, at most


class Tiling(NamedTuple):
    forward: Tiles
    queries: Tiles  # the kernel for dq
    keys: Tiles  # the kernel for dk and dv


def choose(width: int, has_dropout: bool) -> Tiling:
    if width == 64:
        # Wider blocks spare shared memory's bandwidth, but leave no registers for dropout's hash.
        keys = Tiles(2, 64, 6) if has_dropout else Tiles(2, 128, 4, overlap=False)
        return Tiling(Tiles(3, 128, 4), Tiles(3, 64, 6), keys)
    stages = 2 if has_dropout else 3  # three leave no room for the seeds
    return Tiling(Tiles(2, 128, 2), Tiles(2, 64, stages), Tiles(2, 64, stages, overlap=False))
