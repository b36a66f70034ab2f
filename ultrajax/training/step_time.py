"""An estimate of a step's time, from the work in it and the speeds of the chip.

The shares below are an H100's, each from a benchmark of one op and none from a whole step.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ultrajax.config import Config
from ultrajax.models.blueprint import Blueprint
from ultrajax.parallel.layout import Layout
from ultrajax.parallel.mesh import AXES, CONTEXT_AXIS, DATA_AXIS, Device, neighbours
from ultrajax.parallel.traffic import Route
from ultrajax.training.chips import Chip

PRODUCT_SHARE = 0.7  # of the peak FLOP/s, on a long series of large matrix products
ATTENTION_SHARE = 0.4  # the same, on attention's two passes
# The same, on each scan's two passes. A chunked form does more than the FLOPs that are counted, and
# Mamba-1's has no use for the matrix units.
SCAN_SHARES = {"ssd": 0.12, "ssd_trapezoidal": 0.084, "gated_delta": 0.13, "selective_scan": 0.0075}
MEMORY_SHARE = 0.9  # of the memory's bandwidth, on a copy
LINK_SHARE = 0.8  # of a link's; assumed

METHOD = (
    f"FLOPs at {PRODUCT_SHARE:.0%} of the chip's peak (attention's at {ATTENTION_SHARE:.0%}, and a "
    "scan's at its kernel's own share), plus the memory traffic outside XLA's products at "
    f"{MEMORY_SHARE:.0%} of its bandwidth, plus the collectives at {LINK_SHARE:.0%} of the links', "
    "of which FSDP's hide behind the rest"
)


class StepTime(NamedTuple):
    """In seconds."""

    products: float
    attention: float
    scans: float
    memory_traffic: float
    collectives: float  # those that nothing hides
    pipeline_bubble: float


@dataclasses.dataclass(frozen=True)
class Cluster:
    chip: Chip
    devices: Sequence[Device]

    def step_time(
        self,
        config: Config,
        blueprint: Blueprint,
        layout: Layout,
        sent: Mapping[Route, float],
        moved: float = 0,
    ) -> StepTime:
        """`config` has its batch split for `layout`. A device sends and moves so many bytes."""
        training, pipeline = config.training, config.parallel.pipeline
        rows = training.batch_size * training.gradient_accumulation_steps * layout.replicas
        tokens = rows * training.block_size / layout.devices

        def flops(length: int) -> float:
            again = recomputes(config) * blueprint.layer_flops_per_token(length)
            return tokens * (blueprint.flops_per_token(length) + again)

        passes = 3 + recomputes(config)
        scanned = {op: passes * tokens * n for op, n in blueprint.scan_flops_per_token().items()}
        scans = sum(n / (SCAN_SHARES[op] * self.chip.flops) for op, n in scanned.items())
        # Attention is what grows with the row.
        products = (flops(1) - sum(scanned.values())) / (PRODUCT_SHARE * self.chip.flops)
        attention = (flops(training.block_size) - flops(1)) / (ATTENTION_SHARE * self.chip.flops)
        memory = moved / (MEMORY_SHARE * self.chip.memory)
        busy = products + attention + scans + memory
        seconds = {route: size / self._bandwidth(layout, route) for route, size in sent.items()}
        hidden = min(sum(seconds[route] for route in filter(_is_fsdp, seconds)), busy)
        idle = (layout.stages - 1) / (pipeline.microbatches * pipeline.virtual_stages_per_rank)
        exposed = sum(seconds.values()) - hidden
        return StepTime(products, attention, scans, memory, exposed, idle * busy)

    def _bandwidth(self, layout: Layout, route: Route) -> float:
        machines = np.arange(layout.devices).reshape(layout.shape) // neighbours(self.devices)
        group = machines[tuple(slice(None) if axis in route.axes else 0 for axis in AXES)]
        near = np.count_nonzero(group == 0)
        # A ring leaves a machine once, through the network cards of all its members there.
        network = self.chip.network * (near if route.is_ring else 1)
        return LINK_SHARE * min(self.chip.link, math.inf if near == group.size else network)


def recomputes(config: Config) -> bool:
    """Whether the layers' products run once more. `selective` repeats none."""
    pipeline = config.parallel.pipeline
    by_stage = pipeline.enabled and pipeline.activation_checkpointing
    return config.training.recompute == "full" or by_stage


def _is_fsdp(route: Route) -> bool:
    return route.kind == "gather" and not {DATA_AXIS, CONTEXT_AXIS}.isdisjoint(route.axes)
