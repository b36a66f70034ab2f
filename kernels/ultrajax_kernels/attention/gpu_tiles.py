"""Block sizes of the attention kernels, chosen by timing them on an H100."""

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
    if width == 64:
        return Tiling(Tiles(3, 128, 4), Tiles(3, 64, 6), Tiles(2, 64, 6))
    if has_dropout:  # the seeds need the room of a stage, and the hash needs the registers
        return Tiling(Tiles(2, 128, 2), Tiles(2, 64, 2), Tiles(2, 64, 2, overlap=False))
    backward = Tiles(2, 64, 3, overlap=False)
    return Tiling(Tiles(2, 128, 2), backward._replace(in_registers=3), backward)
