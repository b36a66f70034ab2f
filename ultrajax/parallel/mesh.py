"""Arranges devices so that the axes with the most traffic have the fastest links."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from ultrajax.config.parallel import ParallelConfig
from ultrajax.errors import InputError
from ultrajax.parallel.layout import Layout

logger = logging.getLogger(__name__)

STAGE_AXIS = "stage"
COPY_AXIS = "copy"  # groups of replicas, each of which shards its own copy of the weights
DATA_AXIS = "data"
EXPERT_AXIS = "expert"
CONTEXT_AXIS = "context"
TENSOR_AXIS = "tensor"
# From the least traffic to the most.
AXES = (STAGE_AXIS, COPY_AXIS, DATA_AXIS, EXPERT_AXIS, CONTEXT_AXIS, TENSOR_AXIS)
GPUS_PER_MACHINE = 8

Device = Any  # a jax.Device, perhaps of a topology that is only compiled for


def available_devices(parallel: ParallelConfig) -> list[Device]:
    """Every process's devices. A config that sets no size keeps to `jax.default_device`."""
    chosen = jax.config.jax_default_device
    if chosen is None:
        return jax.devices()
    if isinstance(chosen, str):
        return jax.devices(chosen)
    return [chosen] if parallel.devices == 1 else jax.devices(chosen.platform)


def neighbours(devices: Sequence[Device]) -> int:
    """How many consecutive devices have fast links between them: a TPU slice's or a machine's."""
    if devices[0].platform == "tpu":
        return len(devices) // _slices(devices)
    return min(len(devices), GPUS_PER_MACHINE)


def build_mesh(layout: Layout, devices: Sequence[Device]) -> jax.sharding.Mesh:
    used = list(devices[: layout.devices])
    if idle := _processes(devices) - _processes(used):
        raise InputError(
            f"parallel.world_size = {layout.devices} leaves {len(idle)} processes without a "
            f"device. Start fewer, or use all {len(devices)} devices."
        )
    return jax.sharding.Mesh(_arrange(layout, used), AXES)


def _arrange(layout: Layout, devices: list[Device]) -> np.ndarray:
    if len(devices) == 1 or devices[0].platform != "tpu":
        # A machine's devices have consecutive ids, and so share the last axes.
        return np.array(devices).reshape(layout.shape)
    slices = _slices(devices)
    stages = math.gcd(slices, layout.stages)
    copies = math.gcd(slices // stages, layout.copies)
    across = (stages, copies, slices // (stages * copies), 1, 1, 1)
    if layout.shape[AXES.index(DATA_AXIS)] % across[2]:
        inner = {"expert": layout.experts, "context": layout.context, "tensor": layout.tensor}
        keys = {f"parallel.{axis}.size": size for axis, size in inner.items() if size > 1}
        raise InputError(
            f"The {slices} TPU slices must divide parallel.data.size = "
            f"{layout.replicas // layout.experts} times parallel.pipeline.stage_count = "
            f"{layout.stages}, since {' x '.join(f'{key} = {keys[key]}' for key in keys)} cannot "
            "span the network between them. This would work: parallel.data.size = "
            f"{layout.devices // layout.stages}{''.join(f', {key} = 1' for key in keys)}."
        )
    within = [size // outer for size, outer in zip(layout.shape, across, strict=True)]
    try:
        if slices == 1:
            return mesh_utils.create_device_mesh(within, devices, allow_split_physical_axes=True)
        return mesh_utils.create_hybrid_device_mesh(
            within, across, devices, allow_split_physical_axes=True
        )
    except (AssertionError, NotImplementedError, ValueError) as error:
        logger.warning("The mesh cannot follow the links between these chips: %s", error)
        return np.array(devices).reshape(layout.shape)


def _slices(devices: Sequence[Device]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices})


def _processes(devices: Sequence[Device]) -> set[int]:
    return {device.process_index for device in devices}
