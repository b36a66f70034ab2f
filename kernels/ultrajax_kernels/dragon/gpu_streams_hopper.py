"""Dragon's streams on Hopper, where a third warpgroup fills them and barriers guard each tile."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import instructions
from ultrajax_kernels.dragon.gpu_streams import WORKERS, Stream, select
from ultrajax_kernels.instructions import Ref


class FedStream(Stream):
    def take(self, step: jax.Array, index: int = 0) -> Ref:
        plgpu.barrier_wait(self.ring.filled.at[self.slot(step, index)])
        return select(self.ring.tiles, self.slot(step, index))

    def free(self, step: jax.Array, index: int = 0) -> None:
        plgpu.barrier_arrive(self.ring.freed.at[self.slot(step, index)])

    def feed(self, step: jax.Array) -> None:
        for index, source in enumerate(self.sources):
            slot, reused = self.slot(step, index), self.count(step, index) >= self.depth
            pl.when(reused)(functools.partial(self._await_free, step, index))
            tile, filled = self.ring.tiles.at[slot], self.ring.filled.at[slot]
            instructions.copy_in(source(step), tile, filled, self.cluster)

    def drain(self) -> None:
        """Awaits the last signals: a block must outlast those of its partner in a cluster."""
        for back in range(self.depth):
            self._await_free(self.steps, -1 - back)

    def _await_free(self, step: Any, index: int) -> None:
        plgpu.barrier_wait(self.ring.freed.at[self.slot(step, index)])


def run(streams: Sequence[FedStream], work: Callable[[jax.Array], None]) -> None:
    warpgroup = jax.lax.axis_index("warpgroup")

    @pl.when(warpgroup < WORKERS)
    def _work() -> None:
        plgpu.set_max_registers(240, action="increase")
        work(warpgroup)
        instructions.wait_for_copies_out()

    @pl.when(warpgroup == WORKERS)
    def _feed() -> None:
        plgpu.set_max_registers(24, action="decrease")

        @pl.loop(0, streams[0].steps)
        def _step(step: jax.Array) -> None:
            for stream in streams:
                stream.feed(step)

        for stream in streams:
            stream.drain()
