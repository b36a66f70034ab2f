"""Block sizes of the attention kernels, chosen by timing them on an H100."""

import functools
from typing import NamedTuple

from ultrajax_kernels.mosaic import MULTIPROCESSORS


class Tiles(NamedTuple):
    warpgroups: int  # that compute, each on 64 rows
    block: int  # rows of the other side in one step
    stages: int  # blocks in shared memory
    overlap: bool = True  # of one step's products with the arithmetic of another
    grid: int = MULTIPROCESSORS  # thread blocks, at most
    in_registers: int = 0  # owned matrices, at most; this spares shared memory's bandwidth


class Tiling(NamedTuple):
    forward: Tiles
    queries: Tiles  # the kernel for dq
    keys: Tiles  # the kernel for dk and dv


def choose(width: int, has_dropout: bool) -> Tiling:
    held = 0 if has_dropout else 3  # the hash needs those registers
    queries = functools.partial(Tiles, block=64, overlap=has_dropout, in_registers=held)
    if width == 64:
        return Tiling(Tiles(3, 128, 4), queries(3, stages=6), Tiles(2, 64, 6, in_registers=held))
    stages = 2 if has_dropout else 3  # three leave no room for the seeds
    return Tiling(Tiles(2, 128, 2), queries(2, stages=stages), Tiles(2, 64, stages, overlap=False))
