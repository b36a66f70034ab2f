"""On Hopper, the kernel for dk and dv can add up dq as well, which spares two of seven products.

Its two warpgroups pass their tiles of ds through shared memory. Each then computes one half of the
step's dq from both tiles, and adds it to float32 sums in device memory. It does so a step late, so
that neither waits for the other. Thread blocks add in no fixed order.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import mosaic
from ultrajax_kernels.attention.gpu_jobs import Job, Plan
from ultrajax_kernels.instructions import Accumulator, accumulate

HALF = 64  # a step's dq is [128, 64] for heads of 64, and [64, 128] for heads of 128


def buffers(plan: Plan, dtype: Any) -> dict[str, Any]:
    rows, block = plan.tiles.rows, plan.tiles.block
    return {
        "ds": plgpu.SMEM((2, 2, rows, block), dtype, transforms=mosaic.swizzled()),
        "leaving": plgpu.SMEM((2, HALF, HALF), jnp.float32, transforms=mosaic.swizzled(32)),
    }


def barriers() -> Any:
    """One for each slot of `ds`, and one for the end of a job."""
    return plgpu.Barrier(num_arrivals=2, num_barriers=3)


@dataclasses.dataclass(frozen=True)
class SharedDq:
    sums: Any  # float32[T, H, h], of the job's row
    keys: Any  # [warpgroups, rows, h]
    ready: Any
    ds: Any  # [slots, warpgroups, rows, block]
    leaving: Any

    def step(self, job: Job, step: jax.Array, ds: jax.Array, others: Callable[[], None]) -> None:
        """Passes on this step's ds and adds the last one's dq. `others` starts two products."""

        def meanwhile() -> None:
            others()
            self.ds[step & 1, lax.axis_index("warpgroup")] = ds

        self._add(job, step - 1, meanwhile, pending=2)
        plgpu.barrier_arrive(self.ready.at[step & 1])

    def finish(self, job: Job) -> None:
        """Afterwards neither warpgroup reads the other's keys."""
        self._add(job, job.stop - 1, lambda: None, pending=0)
        plgpu.barrier_arrive(self.ready.at[2])
        plgpu.barrier_wait(self.ready.at[2])

    def _add(self, job: Job, step: jax.Array, meanwhile: Callable[[], None], pending: int) -> None:
        """Before the first step it multiplies stale tiles, as a branch would stall the products."""
        group, is_real = lax.axis_index("warpgroup"), step >= job.start
        top, left = (group * HALF, 0) if self.keys.shape[2] == HALF else (0, group * HALF)
        columns, leaving = pl.ds(left, HALF), self.leaving.at[group]
        pl.when(is_real)(lambda: plgpu.barrier_wait(self.ready.at[step & 1]))

        def run(dq: Accumulator) -> None:
            for owner in range(2):
                ds = self.ds.at[step & 1, owner, :, pl.ds(top, HALF)]
                dq.add(ds.transpose((1, 0)), self.keys.at[owner, :, columns])
            meanwhile()
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            leaving[...] = dq.read(pending)

        accumulate(run, leaving.shape)
        plgpu.commit_smem()
        first, head = job.place(jnp.maximum(step, job.start))
        place = self.sums.at[pl.ds(first + top, HALF), head, columns]
        plgpu.copy_smem_to_gmem(leaving, place, predicate=is_real, reduction_op="add")
