"""A checkpoint's weights on the devices: on one if they fit, and otherwise sharded."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from ultrajax.config.parallel_sizes import tensor_faults
from ultrajax.engine.decode import tree_bytes
from ultrajax.errors import InputError
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.weights import Params
from ultrajax.parallel.layout import Layout
from ultrajax.parallel.mesh import Device, build_mesh
from ultrajax.parallel.padding import placed_like
from ultrajax.parallel.sharding import Partitioner
from ultrajax.runs.checkpoints import restore, stored_shapes
from ultrajax.runs.layout import AVERAGE
from ultrajax.runs.lookup import CheckpointRef

_WEIGHTS_SHARE = 0.8  # of one device's memory; caches and activations need the rest


def on_one_device(blueprint: Blueprint) -> Partitioner:
    return Partitioner(blueprint, build_mesh(Layout(), [_default_device()]))


def partitioner_for(blueprint: Blueprint, dtype: jnp.dtype, count: int | None) -> Partitioner:
    """Over `count` devices. By default over one, or over all if the weights need more."""
    devices = jax.devices(_default_device().platform)
    if count is None:
        size = tree_bytes(_shapes(blueprint, dtype))
        memory = _memory(devices)
        if memory is None or size <= _WEIGHTS_SHARE * memory:
            return on_one_device(blueprint)
        layout = next(filter(None, (_layout(blueprint, n) for n in range(len(devices), 0, -1))))
        if size > memory * layout.devices:
            raise InputError(
                f"The weights take {size / 2**30:.1f} GiB in {dtype.name}, and the "
                f"{layout.devices} devices that can share them have {memory / 2**30:.1f} GiB each. "
                "Use more devices, a 16-bit --precision, or the CPU with JAX_PLATFORMS=cpu."
            )
    elif not 0 < count <= len(devices):
        raise InputError(f"devices = {count} must be from 1 to the {len(devices)} found.")
    elif (found := _layout(blueprint, count)) is None:
        usable = [str(n) for n in range(1, len(devices) + 1) if _layout(blueprint, n)]
        raise InputError(f"devices = {count} cannot share this model; {', '.join(usable)} can.")
    else:
        layout = found
    if layout.devices == 1:
        return on_one_device(blueprint)
    return Partitioner(blueprint, build_mesh(layout, devices), fsdp=layout.fsdp)


def restore_params(
    checkpoint: CheckpointRef, partitioner: Partitioner, dtype: jnp.dtype, ema: bool = False
) -> Params:
    """Each device reads its own shards, and holds the matrices in `dtype`."""
    like = param_shapes(partitioner, dtype)
    places = stored_names(checkpoint, like, ema)
    arrays = restore(checkpoint, {places[name]: shape for name, shape in like.items()})
    return {name: arrays[places[name]] for name in like}


def stored_names(checkpoint: CheckpointRef, weights: Iterable[str], ema: bool) -> dict[str, str]:
    """The name in a checkpoint of each weight, or of its moving average."""
    averaged = {name for name in stored_shapes(checkpoint) if ema and name.startswith(AVERAGE)}
    if ema and not averaged:
        raise InputError(
            f"Step {checkpoint.step} of {checkpoint.run} has no moving average of its weights: it "
            "was trained without training.ema_decay."
        )
    # A frozen weight has no average of its own.
    places = {name: f"params/{name}" for name in weights}
    return places | {
        name: AVERAGE + own for name, own in places.items() if AVERAGE + own in averaged
    }


def param_shapes(partitioner: Partitioner, dtype: jnp.dtype) -> dict[str, jax.ShapeDtypeStruct]:
    """Of what `restore_params` gives, with the shardings if there is a mesh."""
    like, specs = _shapes(partitioner.blueprint, dtype), partitioner.specs
    if partitioner.mesh.size == 1:
        return like
    return {k: placed_like(v, partitioner.sharding(specs[k])) for k, v in like.items()}


def _shapes(blueprint: Blueprint, dtype: jnp.dtype) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        name: like.update(dtype=dtype) if blueprint.weights[name].is_castable else like
        for name, like in blueprint.shapes().items()
    }


def _default_device() -> Device:
    return jnp.zeros(()).device


def _memory(devices: list[Device]) -> int | None:
    """Of one device; None for a CPU."""
    local = jax.local_devices(backend=devices[0].platform)[0]
    return (local.memory_stats() or {}).get("bytes_limit") or None


def _layout(blueprint: Blueprint, devices: int) -> Layout | None:
    """The widest tensor split, which moves no weight. The other devices shard as in FSDP."""
    for tensor in (parts for parts in range(devices, 0, -1) if devices % parts == 0):
        replicas = devices // tensor
        is_even = blueprint.config.n_embd % replicas == 0  # a loaded model's weights are unpadded
        if is_even and not any(tensor_faults(blueprint.config, tensor, "contiguous")):
            return Layout(1, replicas, tensor, replicas > 1)
    return None
