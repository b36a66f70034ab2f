"""The weights of a low-bit Dragon as packed codes and one scale each, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ultrajax.config.dragon import DragonConfig
from ultrajax.config.huggingface.rows import SAME
from ultrajax.errors import InputError
from ultrajax.inference.huggingface.tensors import Tensor
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.formats import FORMATS, Format
from ultrajax.models.low_bit import WEIGHT_NAMES
from ultrajax.models.weights import Weight

Arrays = dict[str, np.ndarray]


class Packing:
    """A packed weight keeps its name for its bytes. Any other weight or model is left alone."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._weights = blueprint.weights
        self._formats: dict[str, Format] = {}
        model = blueprint.config
        if isinstance(model, DragonConfig) and model.quant.inference_mode == "offline_pack":
            for target, name in WEIGHT_NAMES.items():
                if form := FORMATS.get(model.quant.formats(target)[1]):
                    self._formats[f"block.{name}"] = form

    def _stored(self) -> dict[str, Weight]:
        """As the files hold them."""
        stored = dict(self._weights)
        for name, form in self._formats.items():
            *leading, last = (weight := stored[name]).shape
            stored[name] = dataclasses.replace(weight, shape=(*leading, -(-last // form.per_byte)))
            stored[_scale_of(name)] = dataclasses.replace(weight, shape=(1,), axes=(None,))
        return stored

    def tensors(self, unpacked: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weights, tensors = self._stored(), {}
        for name, tensor in unpacked.items():
            part = next(iter(tensor.parts))
            if (form := self._formats.get(part)) is None:
                tensors[name] = tensor
                continue
            byte = "int8" if form.per_byte == 1 else "uint8"
            tensors[f"{name}.codes"] = Tensor({part: weights[part].shape}, (), tensor.form, byte)
            tensors[f"{name}.scale"] = Tensor({_scale_of(part): (1,)}, (), SAME, "float32")
        return tensors

    def holds(self, name: str) -> bool:
        """Whether this is a packed weight, or the scale of one."""
        return name.removesuffix(".scale") in self._formats

    def packed(self, params: Mapping[str, Any], name: str) -> np.ndarray:
        weight = name.removesuffix(".scale")
        form = self._formats[weight]
        codes, scale = _coded(form, np.asarray(params[weight]))
        return np.asarray(form.pack(codes)) if name == weight else np.ravel(scale)

    def unpacked(self, stored: Arrays) -> Arrays:
        """Float weights that the model rounds to these very codes and scales."""
        params = {}
        for name, form in self._formats.items():
            packed: Any = stored[name].astype(np.int32)
            codes = np.asarray(form.unpack(packed, self._weights[name].shape[-1]))
            # A scale that is the mean magnitude would otherwise shrink by the share of zeros.
            share = float(np.abs(codes).mean(dtype=np.float64)) if form.scales_by_mean else 1
            params[name] = codes * (stored[_scale_of(name)] / (share or 1))
            if not np.array_equal(_coded(form, params[name])[0], codes):
                raise InputError(
                    f"The codes and scale of {name.removeprefix('block.')} are not those of any "
                    "weight in the format that model.quant names."
                )
        return params


def _scale_of(name: str) -> str:
    return f"{name}.scale"


def _coded(form: Format, weight: Any) -> tuple[Any, Any]:
    scale = form.scale(weight, None)
    return form.codes(weight, scale), scale
