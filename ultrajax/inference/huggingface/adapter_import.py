"""A LoRA adapter in PEFT's layout, as a `model.lora` table and its factors.

Ours have one rank and one scale, and are on every layer. So a narrower or missing one is padded
with zeros, which get no gradient, and another scale goes into B.
"""

import dataclasses
import json
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ultrajax.config.huggingface.family import Table, unsupported
from ultrajax.config.huggingface.reading import settings_of
from ultrajax.config.huggingface.rows import SAME
from ultrajax.data.tokenizers import Tokenizer
from ultrajax.errors import InputError
from ultrajax.inference.huggingface.layouts import Imported
from ultrajax.inference.huggingface.tensors import Tensor
from ultrajax.inference.huggingface.tokenizer_files import import_tokenizer
from ultrajax.inference.huggingface.weight_files import holds_weights, opened, usual_name
from ultrajax.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_PREFIX,
    ADAPTER_WEIGHTS,
    CONFIG,
    DEFINITION,
    ModelFiles,
)
from ultrajax.models.lora import factor_names

# Those that are read, and those that change nothing in a trained adapter. PEFT keeps adding
# variants, so any other option must be unset.
_KNOWN = re.compile(
    r"r|lora_alpha|use_rslora|(rank|alpha|layers)_pattern|base_model_name_or_path|revision"
    r"|(target|exclude)_modules|layers_to_transform|lora_dropout|fan_in_fan_out|inference_mode"
    r"|auto_mapping|peft_version|megatron_core|qalora_group_size|eva_config|runtime_config"
    r"|ensure_weight_tying"
)
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # others alter the base
}
_FACTOR = re.compile(rf"{re.escape(ADAPTER_PREFIX)}(.+)\.lora_([AB])\.weight")


class _Module(NamedTuple):
    tensor: Tensor
    a: np.ndarray  # [inputs, rank]
    b: np.ndarray  # [rank, outputs], of the tensor's parts side by side
    scale: float


class Adapter:
    def __init__(self, files: ModelFiles, base: str | None) -> None:
        """`base` replaces the model that its config names. No weight is fetched yet."""
        self._files, self._settings = files, files.table(ADAPTER_CONFIG)
        if not self._settings:
            raise InputError(f"--base is for an adapter, but {files.name} has no {ADAPTER_CONFIG}.")
        if not base and files.file(CONFIG) is not None and holds_weights(files):
            raise InputError(
                f"{files.name} holds both a model and an adapter. If that model is the adapter's "
                f"base, add --base {files.name}. If the adapter is already merged into it, move "
                f"{ADAPTER_CONFIG} away, or give the original model with --base."
            )
        if faults := list(_unsupported(self._settings)):
            heading = f"{ADAPTER_CONFIG} of {files.name} cannot be imported:"
            raise InputError("\n  ".join([heading, *faults]))
        named, revision = map(self._settings.get, ("base_model_name_or_path", "revision"))
        if not base and not (named and isinstance(named, str) and revision in (None, "main")):
            fault = f"is for revision {revision} of {named}" if revision else "names no base model"
            raise InputError(f"The adapter {files.name} {fault}. Give its base with --base.")
        try:
            self.base = ModelFiles(base or str(named))
        except InputError as error:
            raise InputError(f"The base of {files.name}: {error} --base names another.") from error

    def base_settings(self) -> Table:
        """The base may lie beside this adapter, but may have no other."""
        own, base = (f.folder.resolve() if f.folder else f.name for f in (self._files, self.base))
        return (self.base.table(CONFIG) if own == base else None) or settings_of(self.base)

    def tokenizer(self, of_base: Tokenizer, model: Imported) -> Tokenizer:
        """Its own if it has one, since tuning often sets a chat template."""
        if self._files.file(DEFINITION) is None:
            return of_base
        own = import_tokenizer(self._files, model.description)
        fields = ("chat_template", "stop_ids", "generation", "model_type")
        lacking = {key: getattr(of_base.extras, key) for key in fields}
        lacking = {key: value for key, value in lacking.items() if not getattr(own.extras, key)}
        own.extras = dataclasses.replace(own.extras, **lacking)
        return own

    def read(self, model: Imported) -> tuple[Table, dict[str, np.ndarray]]:
        """The `model.lora` table, and the factors by our names."""
        modules, weights = list(self._modules(model)), model.blueprint.weights
        if not modules:
            raise InputError(f"{self._files.name} has no adapter for the text model.")
        widest = max(modules, key=lambda module: len(module.b))
        rank, factors, adapted = len(widest.b), dict[str, np.ndarray](), set()
        for tensor, a, b, scale in modules:
            pieces = tensor.cut(b * (scale / widest.scale))
            for part, piece in pieces.items():
                first, second = factor_names(part)
                if part not in adapted:
                    adapted.add(part)
                    *leading, inputs, outputs = weights[part].shape
                    factors[first] = np.zeros((*leading, inputs, rank), np.float32)
                    factors[second] = np.zeros((*leading, rank, outputs), np.float32)
                factors[first][tensor.index][:, : len(b)] = a
                factors[second][tensor.index][: len(b)] = piece
        projections = {name for name, weight in weights.items() if weight.role == "projection"}
        targets = ["*"] if adapted == projections else sorted(adapted)
        alpha = round(widest.scale * rank, 12)
        return {"rank": rank, "alpha": alpha, "targets": targets}, factors

    def _modules(self, model: Imported) -> Iterator[_Module]:
        if (path := self._files.file(ADAPTER_WEIGHTS)) is None:
            raise InputError(
                f"{self._files.name} has no {ADAPTER_WEIGHTS}. Pickled weights (.bin) can run code "
                "and are never read: convert them to safetensors first."
            )
        pairs: dict[str, dict[str, np.ndarray]] = {}
        with opened(path) as file:
            for key in file.keys():  # noqa: SIM118
                if not (match := _FACTOR.fullmatch(key)):
                    raise InputError(f"{path}: {key} is no factor of an adapter on a projection.")
                if not any(pattern.match(match[1]) for pattern in model.left_out.values()):
                    values = file.get_tensor(key).astype(np.float32)
                    pairs.setdefault(match[1], {})[match[2]] = values
        for module, pair in pairs.items():
            try:
                yield self._module(model, module, pair)
            except InputError as error:
                raise InputError(f"{path}: the adapter on {module} {error}.") from error

    def _module(self, model: Imported, module: str, pair: dict[str, np.ndarray]) -> _Module:
        tensor = model.tensors.get(usual_name(f"{module}.weight", model.tensors))
        weights = model.blueprint.weights
        if tensor is None or any(
            weights[part].role != "projection" or len(shape) != 2
            for part, shape in tensor.parts.items()
        ):
            raise InputError(f"fits no projection of {self.base.name}")
        rank, alpha = self._option("r", "rank", module), self._option("lora_alpha", "alpha", module)
        inputs, outputs = tensor.joined_shape
        shapes = {key: pair[key].shape for key in sorted(pair)}
        if shapes != (expected := {"A": (rank, inputs), "B": (outputs, rank)}):
            raise InputError(f"has shapes {shapes}, but r and {self.base.name} imply {expected}")
        if not all(np.isfinite(values).all() for values in pair.values()):
            raise InputError("is not finite")
        b = pair["B"].T if tensor.form is SAME else tensor.form.back(pair["B"])
        scale = alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
        return _Module(tensor, pair["A"].T, b, scale)

    def _option(self, key: str, kind: str, module: str) -> float:
        """The first pattern that matches the end of the module's name overrules the key."""
        patterns = self._settings.get(f"{kind}_pattern") or {}
        try:
            own = (one for end, one in patterns.items() if re.match(rf"(.*\.)?({end})$", module))
            value = next(own, self._settings.get(key, 8))
        except (re.error, AttributeError) as error:
            raise InputError(f"has a {kind}_pattern that cannot be read: {error}") from error
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise InputError(f"has {key} = {json.dumps(value)}, which is no positive number")
        return value


def _unsupported(settings: Table) -> Iterator[str]:
    for key, value in settings.items():
        if value and key in _CHOICES:
            if value not in _CHOICES[key]:
                yield unsupported(key, value, *_CHOICES[key])
        elif value and not _KNOWN.fullmatch(key):
            yield f"{key} = {json.dumps(value)} is not supported"
