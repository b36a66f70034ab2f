"""Reads another run's weights into this run's form: plain or quantised, with adapters or without.

A run with the same adapters continues them. For any other, they are added into their projections.
"""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from ultrajax.errors import InputError
from ultrajax.inference.merging import Merged, stored_lora
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.lora import Lora, factor_names
from ultrajax.models.weights import Params, Weight
from ultrajax.parallel.padding import padded
from ultrajax.runs.checkpoints import require_shapes, restore
from ultrajax.runs.launch import CheckpointRef, Launch
from ultrajax.runs.layout import read_info
from ultrajax.runs.slices import stored_arrays

logger = logging.getLogger(__name__)

Shapes = Mapping[str, jax.ShapeDtypeStruct]


def read_weights(
    checkpoint: CheckpointRef, blueprint: Blueprint, names: Iterable[str], shapes: Shapes
) -> Params:
    """The arrays of these declared weights, as `shapes` has them. New adapters are left out."""
    ours, theirs = blueprint.lora, stored_lora(checkpoint)
    continues = _has_same_adapters(ours, theirs)
    if theirs:
        fate = "are trained further" if continues else "are added into the weights"
        logger.info("The adapters of %s %s.", checkpoint.run, fate)
    params: Params = {}
    as_stored: list[str] = []
    for name in names:
        merges = bool(theirs and name in theirs.targets and not continues)
        if ours and continues and name in ours.targets:
            as_stored += factor_names(name)
        if not merges and _bits(ours, name) == _bits(theirs, name):
            as_stored += ours.base_parts(name) if ours else [name]
            continue
        if (bits := _bits(ours, name)) and bits == _bits(theirs, name):
            raise InputError(
                f"Added to its {bits}-bit weights, the adapters of {checkpoint.run} would be "
                "rounded away. Keep its model.lora.rank, alpha and targets, or raise base_bits."
            )
        weight = blueprint.declared[name]
        _require_shape(checkpoint, name, weight, theirs)
        parts = theirs.parts(name) if theirs else [name]
        with stored_arrays(checkpoint, {part: f"params/{part}" for part in parts}) as stored:
            dtype = shapes[name].dtype if name in shapes else np.float32
            values = (Merged(theirs, stored, dtype, merges) if theirs else stored)[name]
            indices = np.ndindex(weight.shape[: bool(weight.layers)])
            layers = (np.asarray(values[index]) for index in indices)
            params |= _converted(blueprint, name, layers, shapes)
    # `shapes` would let a near size pass for the padding of a shard.
    unpadded = blueprint.shapes()
    require_shapes(checkpoint, {f"params/{name}": unpadded[name] for name in as_stored})
    arrays = restore(checkpoint, {f"params/{name}": shapes[name] for name in as_stored})
    return params | {name: arrays[f"params/{name}"] for name in as_stored}


def base_model(launch: Launch, blueprint: Blueprint) -> dict[str, Any]:
    """An entry of run.json: the Hugging Face model that the run's adapters belong on, if any."""
    source = launch.resume or launch.init
    if blueprint.lora is None or source is None:
        return {}
    info, theirs = read_info(source.run), stored_lora(source)
    if theirs is None:
        return {"base_model": info.get("imported_from")}
    continues = _has_same_adapters(blueprint.lora, theirs)
    return {"base_model": info.get("base_model") if continues else None}


def _has_same_adapters(ours: Lora | None, theirs: Lora | None) -> bool:
    if ours is None or theirs is None:
        return False
    first, second = ((one.targets, one.config.rank, one.config.scale) for one in (ours, theirs))
    return first == second


def _bits(lora: Lora | None, name: str) -> int | None:
    return lora.config.base_bits if lora and name in lora.block_axes else None


def _require_shape(
    checkpoint: CheckpointRef, name: str, weight: Weight, theirs: Lora | None
) -> None:
    if theirs is None:
        return require_shapes(checkpoint, {f"params/{name}": weight.stored_like})
    found = theirs.declared.get(name)
    if found is None or found.shape != weight.shape:
        fault = f"has shape {found.shape}, not {weight.shape}" if found else "is missing"
        raise InputError(f"The checkpoint {checkpoint.path} does not fit:\n  {name} {fault}")


def _converted(blueprint: Blueprint, name: str, layers: Iterable[Any], shapes: Shapes) -> Params:
    """The device never holds more than one layer in float32."""
    lora = blueprint.lora
    quantises = lora is not None and name in lora.block_axes
    pieces = [
        jax.device_get(lora.quantised(name, layer) if lora and quantises else {name: layer})
        for layer in layers
    ]
    params: Params = {}
    for part in pieces[0]:
        like, unpadded = shapes[part], blueprint.weights[part].stored_shape
        values = np.stack([piece[part].astype(like.dtype) for piece in pieces]).reshape(unpadded)
        values = padded(values, like.sharding)
        sharding = like.sharding or jax.numpy.zeros(()).sharding
        params[part] = jax.make_array_from_callback(like.shape, sharding, values.__getitem__)
    return params
