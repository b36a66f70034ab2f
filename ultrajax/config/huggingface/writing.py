"""From our `model` table to the `config.json` of a class, and what that class would lose of it."""

import math
from collections.abc import Iterator
from typing import Any

from ultrajax.config.huggingface.family import Family, Table
from ultrajax.config.huggingface.reading import describe
from ultrajax.config.idle import unused_keys
from ultrajax.config.mamba import MambaConfig
from ultrajax.config.rope import SCALING_KEYS
from ultrajax.config.transformer import TransformerConfig
from ultrajax.errors import InputError

MACHINE_KEYS = ("kernels", "fused_kernels", "scan_layers")

# Keys that leave a trained model's predictions alone. Any other key that a class cannot hold,
# one added after this list included, rules that class out.
_INITIAL_KEYS = ("dt_min", "dt_max", "dt_init_floor", "dt_scale", "a_init_min", "a_init_max")
_LOSS_KEYS = ("load_balance_weight", "z_loss_weight", "importance_weight")
_INERT_KEYS = (
    *MACHINE_KEYS,
    "dropout",
    "attention_dropout",
    "mup_base_width",
    *(f"mamba.{key}" for key in (*_INITIAL_KEYS, "chunk_size", "use_fast_path")),
    *(f"moe.{key}" for key in (*_LOSS_KEYS, "capacity_factor", "bias_update_rate")),
)
_SAID_BY_LAYERS = ("attention_layers", "moe.every", "moe.dense_layers")


def write(family: Family, model: TransformerConfig) -> tuple[Table, list[str]] | None:
    """The nearest config, and our keys that do not come back from it. None if none is near."""
    ours = spelled_out(model)
    kind = {
        key: family.implied.get(key, ours.get(key)) for key in ("architecture", "sequence_kernel")
    }
    if not kind.items() <= ({"sequence_kernel": None} | ours).items():
        return None
    settings = family.write(ours)
    try:
        returned = describe(settings, "").config.model
    except InputError:
        return None
    assert isinstance(returned, TransformerConfig)
    back = spelled_out(returned)
    ignored = [*_INERT_KEYS, *_SAID_BY_LAYERS, *unused_keys(model)]
    if not any(layer["feed_forward"] and not layer["experts"] for layer in ours["layers"]):
        ignored.append("intermediate_size")
    prefixes = tuple(f"{key}." for key in ignored)
    compared = (key for key in ours | back if not f"{key}.".startswith(prefixes))
    lost = [key for key in compared if not _is_same(ours.get(key), back.get(key))]
    return settings, [f"model.{key}" for key in lost]


def spelled_out(model: TransformerConfig) -> Table:
    """Dotted keys, with one spelling for each meaning and no default left to be derived.

    `layers` has all that holds for each layer, with `experts` and its own `rope_scaling`. The
    model's window and rotary keys are those of the first layer that has any.
    """
    keys: Table = dict(_leaves(model.model_dump(mode="json", exclude={"rope_scaling"})))
    keys["layers"] = layers = [_layer(model, index) for index in range(model.n_layer)]
    for key in ("sliding_window", "rope_theta", "rope_scaling"):
        keys[key] = next((layer[key] for layer in layers if layer[key]), None)
    keys["qkv_bias"] = model.bias or model.qkv_bias
    keys["attention_scale"] = model.attention_scale or max(model.head_dim, 1) ** -0.5
    keys["moe.intermediate_size"] = model.expert_size
    if isinstance(model, MambaConfig):
        keys["mamba.dt_rank"] = model.mamba.dt_rank or math.ceil(model.n_embd / 16)
        keys["mamba.d_inner"] = model.mamba.inner_size(model.n_embd)
        keys["mamba.expand"] = keys["mamba.d_inner"] // model.n_embd
    return keys


def _layer(model: TransformerConfig, index: int) -> Table:
    layer = model.layer(index)
    attends = layer.mixer == "attention"
    rotates = attends and model.position == "rope"
    scaling = None
    if rotates and layer.scale_rope and (table := model.rope_scaling):
        used = {"rope_type", "factor", *SCALING_KEYS[table.rope_type]}
        scaling = table.model_dump(mode="json", include=used, exclude_none=True)
    return layer.model_dump(mode="json", exclude={"scale_rope"}) | {
        "experts": bool(layer.feed_forward) and model.moe.applies_to(index),
        "sliding_window": (layer.sliding_window or 0) if attends else 0,
        "rope_theta": (layer.rope_theta or model.rope_theta) if rotates else None,
        "rope_scaling": scaling,
    }


def _is_same(ours: Any, back: Any) -> bool:
    """A scale may come back through a square root."""
    are_floats = isinstance(ours, float) and isinstance(back, float)
    return math.isclose(ours, back, rel_tol=1e-12) if are_floats else bool(ours == back)


def _leaves(table: Table, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
