"""From a model to its `config.json` and tensors, and back: a Hugging Face class, or our layout."""

import dataclasses
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ultrajax.config.huggingface import writing
from ultrajax.config.huggingface.families import FAMILIES, WRAPPED
from ultrajax.config.huggingface.family import Table
from ultrajax.config.huggingface.reading import OWN_TYPE, OWN_VERSION, Description, describe
from ultrajax.config.huggingface.rows import MATRIX, TRANSPOSED, Row
from ultrajax.config.transformer import TransformerConfig
from ultrajax.inference.huggingface.equivalents import equivalents
from ultrajax.inference.huggingface.packing import Packing
from ultrajax.inference.huggingface.tensors import Tensor, tensors_of
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.weights import Weight
from ultrajax.runs.slices import tiles

logger = logging.getLogger(__name__)

_DRAGON_TENSORS = (
    Row("embed", ("embedding",)),
    Row("encoder", ("block.encoder",)),
    Row("encoder_v", ("block.encoder_v",)),
    Row("decoder", ("block.decoder",), MATRIX),
    Row("lm_head", ("output",), TRANSPOSED),
)
_VISION = r"(model\.)?(vision_tower|visual|multi_modal_projector)\."


@dataclasses.dataclass(frozen=True)
class Exported:
    settings: Table  # config.json
    tensors: dict[str, Tensor]
    weights: dict[str, Weight]  # of the model that is written, which computes the same
    factors: dict[str, float]
    packing: Packing | None = None

    def converted(self, params: Mapping[str, Any], name: str, dtype: str = "float32") -> Any:
        """One of `weights`, to be indexed: the run's times a factor, or zeros if it is added.

        Matrices come in `dtype`, so that no float32 copy of one is ever whole.
        """
        if self.packing and self.packing.holds(name):
            return self.packing.packed(params, name)
        weight = self.weights[name]
        values = params[name] if name in params else np.broadcast_to(np.float32(0), weight.shape)
        kind = dtype if weight.is_matrix else "float32"
        return _Converted(values, self.factors.get(name, 1), jnp.dtype(kind))


@dataclasses.dataclass(frozen=True)
class _Converted:
    values: Any
    factor: float
    dtype: np.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        source = self.values[index]
        result = np.empty(source.shape, self.dtype)
        for tile in tiles(source):
            block = np.asarray(source[tile])
            result[tile] = block if self.factor == 1 else block.astype(np.float32) * self.factor
        return result


@dataclasses.dataclass(frozen=True)
class Imported:
    description: Description
    blueprint: Blueprint
    tensors: dict[str, Tensor]
    left_out: dict[str, re.Pattern[str]]  # parts of their model, and the names of their tensors


def layout_for_export(
    blueprint: Blueprint, block_size: int, avoid: Collection[str] = (), prefer: str | None = None
) -> Exported:
    """The first Hugging Face class that computes the same function, or else our own layout.

    `avoid` holds the `model_type` of classes to pass over, and `prefer` is one to try first.
    """
    first = WRAPPED.get(prefer or "") or FAMILIES.get(prefer or "")
    families = [family for family in FAMILIES.values() if family.model_type not in avoid]
    families.sort(key=lambda family: family is not first)
    obstacles: dict[str, list[str]] = {}
    variants = []
    if isinstance(model := blueprint.config, TransformerConfig):
        longest = max(model.max_positions or 0, block_size)
        stated = {"vocab_size": blueprint.vocab_size, "max_positions": longest}
        variants = equivalents(model.model_copy(update=stated))
    for variant in variants:
        for family in families:
            if (written := writing.write(family, variant.model)) is None:
                continue
            settings, lost = written
            if not lost:
                weights = Blueprint(variant.model, blueprint.vocab_size).weights
                tensors = tensors_of(family.rows(variant.model), weights)
                if not (lost := _without_tensor(weights, tensors)):
                    factors = {name: variant.factor(name, one) for name, one in weights.items()}
                    return Exported(settings, tensors, weights, factors)
            obstacles.setdefault(family.class_name, lost)
    nearest = min(obstacles, key=lambda name: len(obstacles[name]), default=None)
    logger.info(
        "No Hugging Face class computes this model%s, so it is written in ultrajax's own layout.",
        f" ({nearest} cannot hold its {', '.join(obstacles[nearest])})" if nearest else "",
    )
    table = model.model_dump(mode="json", exclude=set(writing.MACHINE_KEYS))
    settings = {
        "model_type": OWN_TYPE,
        "format_version": OWN_VERSION,
        "block_size": block_size,
        "model": table | {"vocab_size": blueprint.vocab_size},
    }
    return Exported(settings, _own_tensors(blueprint), blueprint.weights, {}, Packing(blueprint))


def layout_for_import(settings: Table, origin: str) -> Imported:
    """Raises InputError, by the name of the option, unless we compute exactly this model."""
    described = describe(settings, origin)
    model, family, text = described.config.model, described.family, described.settings
    assert model.vocab_size is not None
    blueprint = Blueprint(model, model.vocab_size)
    if family is None:
        return Imported(described, blueprint, _own_tensors(blueprint), {})
    # Layers that draft further tokens have a prefix of their own, or follow the last layer.
    drafting = r"mtp\."
    if text.get("num_nextn_predict_layers") or text.get("num_mtp_layers"):
        drafting += rf"|model\.layers\.{model.n_layer}\."
    left_out = {"multi-token prediction layers": re.compile(drafting)}
    if described.is_wrapped:
        left_out["vision tower"] = re.compile(_VISION)
    return Imported(
        described, blueprint, tensors_of(family.rows(model), blueprint.weights), left_out
    )


def _own_tensors(blueprint: Blueprint) -> dict[str, Tensor]:
    named = _DRAGON_TENSORS if blueprint.config.architecture == "dragon" else ()
    tensors = tensors_of(named, blueprint.weights)
    others = (Row(name, (name,)) for name in _without_tensor(blueprint.weights, tensors))
    return Packing(blueprint).tensors(tensors | tensors_of(others, blueprint.weights))


def _without_tensor(weights: Mapping[str, Weight], tensors: Mapping[str, Tensor]) -> list[str]:
    taken = {part for tensor in tensors.values() for part in tensor.parts}
    return [name for name in weights if name not in taken]
