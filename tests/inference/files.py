"""Weights through a model's files, without a run around them."""

import json

import numpy as np

from ultrajax.inference.huggingface.layouts import layout_for_export, layout_for_import
from ultrajax.inference.huggingface.packing import Packing
from ultrajax.inference.huggingface.weight_files import WeightFiles, write_weights
from ultrajax.model_files import ModelFiles


def exported(blueprint, params, folder, dtype="float32", prefer=None):
    """Writes the weights, and returns the config."""
    layout = layout_for_export(blueprint, 8, prefer=prefer)
    write_weights(folder, layout.tensors, lambda name: layout.converted(params, name, dtype), dtype)
    return json.loads(json.dumps(layout.settings))


def imported(settings, folder):
    """(blueprint, params)."""
    layout = layout_for_import(settings, "config.json")
    files = WeightFiles(ModelFiles(folder), layout.tensors, layout.left_out)
    packing, packed = Packing(layout.blueprint), {}
    params = {k: np.zeros(like.shape, like.dtype) for k, like in layout.blueprint.shapes().items()}
    for name, tensor in files.tensors.items():
        for part, values in files.read(name).items():
            if packing.holds(part):
                packed[part] = values
            else:
                params[part][*tensor.index, *map(slice, values.shape)] = values
    return layout.blueprint, params | packing.unpacked(packed)
