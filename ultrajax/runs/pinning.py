"""A save copies a GPU's arrays to pinned host memory, which is quick to fill but slow to get."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ultrajax.loggers import run_threads

logger = logging.getLogger(__name__)

_MIB = 1 << 20


@contextlib.contextmanager
def pinning_for_saves(shapes: Any, devices: Sequence[Any]) -> Iterator[None]:
    """Meanwhile takes what a save of this tree will need. XLA keeps it, so no save has to wait."""
    arrays = jax.tree.leaves(shapes)
    on_devices = [a for a in arrays if getattr(a.sharding, "memory_kind", None) != "pinned_host"]
    share = sum(array.size * array.dtype.itemsize for array in on_devices) / len(devices)
    gpus = [d for d in devices if d.platform == "gpu" and d.process_index == jax.process_index()]
    with run_threads(1, "pinning") as thread:
        pinned = thread.submit(_pin, math.ceil(share / _MIB), gpus)
        yield
    pinned.result()


def _pin(mib: int, devices: Sequence[Any]) -> None:
    meshes = [jax.sharding.Mesh([device], "device") for device in devices]
    places = [jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host") for mesh in meshes]
    try:
        zeros = (np.zeros((mib, _MIB), np.uint8) for _ in places)  # untouched, so they take no room
        jax.block_until_ready(list(map(jax.device_put, zeros, places)))
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        logger.warning("The host may have too little memory to save a checkpoint: %s", error)
