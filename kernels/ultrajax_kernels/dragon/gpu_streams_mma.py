"""Dragon's streams off Hopper, where warpgroups cannot trade registers and the workers copy.

One stream leads: that of the matrices which both workers multiply by. After each product the
workers meet, and its tile is then free. A meeting also ends a group of copies and waits for the
older groups, so no tile needs a barrier.

Staggered workers meet before a step's first product too, and the second runs one meeting behind.
Each one's elementwise work then runs beside a product of the other. Only the second knows that
both have finished with a tile, so it copies the leading stream alone.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from ultrajax_kernels import instructions
from ultrajax_kernels.dragon.gpu_streams import WORKERS, Stream, select
from ultrajax_kernels.instructions import Ref

_VECTOR_LAG = 2  # steps, after which the other worker has read a vector too


@dataclasses.dataclass
class CopiedStream(Stream):
    """Unless it leads, it holds vectors, or matrices of which each worker reads its own half."""

    leads: bool = False  # `run` sets these three
    staggered: bool = False
    pending: int = 0  # groups of copies that may outlast a meeting

    @property
    def steps_to_arrive(self) -> int:
        """For a refill, unless it leads. Half of a vector is the other worker's, a step behind."""
        return self.depth - _VECTOR_LAG - 1 if self._holds_vectors else self.depth

    @property
    def _holds_vectors(self) -> bool:
        return len(self.ring.tiles.shape) == 2

    def take(self, step: jax.Array, index: int = 0) -> Ref:
        # With one slot, the tile's copy began after the last meeting.
        if self.leads and (self.depth == 1 or (self.staggered and index == 0)):
            self.meet()
        return select(self.ring.tiles, self.slot(step, index))

    def free(self, step: jax.Array, index: int = 0) -> None:
        if self.leads:
            self.meet()
        if self.staggered:
            is_second = jax.lax.axis_index("warpgroup") == 1
            pl.when(is_second)(lambda: self._refill(step, index, whole=True))
        elif self._holds_vectors:
            assert self.steps_to_arrive > 0 or self.depth == self.steps
            pl.when(step >= _VECTOR_LAG)(lambda: self._refill(step, -_VECTOR_LAG))
        else:
            self._refill(step, index)

    def meet(self) -> None:
        instructions.wait_for_groups(self.pending, self.ring.freed)

    def prime(self) -> None:
        for count in range(self.depth):
            self._copy(*divmod(count, len(self.sources)))

    def _refill(self, step: jax.Array, index: int, whole: bool = False) -> None:
        ahead, later = divmod(index + self.depth, len(self.sources))
        pl.when(step + ahead < self.steps)(lambda: self._copy(step + ahead, later, whole))

    def _copy(self, step: Any, index: int, whole: bool = False) -> None:
        """Starts copying a tile, or the worker's half of it."""
        size = self.ring.tiles.shape[1] // WORKERS
        rows = slice(None) if whole else pl.ds(jax.lax.axis_index("warpgroup") * size, size)
        tile = self.ring.tiles.at[self.slot(step, index), rows]
        instructions.copy_in_group(self.sources[index](step).at[rows], tile)


def run(
    streams: Sequence[CopiedStream],
    work: Callable[[jax.Array], None],
    lead: CopiedStream,
    staggered: bool,
) -> None:
    worker, products = jax.lax.axis_index("warpgroup"), len(lead.sources)
    assert products <= 2  # with more, the first worker would be ahead of the second's waits
    # Every copy must be waited for at one of the meetings between its start and its tile's use.
    meetings = [x.steps_to_arrive * products for x in streams if x is not lead]
    lead.pending = max(0, min([lead.depth - 1, *meetings]) - 1)
    lead.leads, lead.staggered = True, staggered and lead.depth > 2
    for stream in streams:
        stream.prime()
    instructions.wait_for_groups(0, lead.ring.freed)
    if lead.staggered:
        pl.when(worker == 1)(lead.meet)
    work(worker)
    if lead.staggered:
        pl.when(worker == 0)(lead.meet)
    instructions.wait_for_copies_out()
