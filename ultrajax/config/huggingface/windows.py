"""Classes in which some layers have a sliding window, as `layer_types` says."""

from ultrajax.config.huggingface import rope
from ultrajax.config.huggingface.family import Rule, Table, layer_types
from ultrajax.errors import InputError

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"


def sliding_layers(theirs: Table) -> list[bool]:
    """Empty without `layer_types`."""
    return layer_types(theirs, {_LOCAL: True, _GLOBAL: False})


def read_windows(window: int | None, slides: list[bool]) -> Table:
    if not (window and any(slides)):
        return {}
    layers = [{} if one else {"sliding_window": 0} for one in slides]
    return {"sliding_window": window, "layers": layers}


def write_windows(ours: Table) -> Table:
    kinds = [_LOCAL if layer["sliding_window"] else _GLOBAL for layer in ours["layers"]]
    return {"sliding_window": ours["sliding_window"], "layer_types": kinds}


def local_and_global(period: int, theta: float, local_key: str, local_theta: float) -> Rule:
    """Two kinds of layer, each with its own rotary parameters.

    By default the last of every `period` layers is global. In transformers 4, `rope_scaling`
    holds for those alone, and `local_key` is the base of the others.
    """

    def read(theirs: Table) -> Table:
        every = theirs.get("sliding_window_pattern") or period
        layers = range(theirs["num_hidden_layers"])
        slides = sliding_layers(theirs) or [(index + 1) % every > 0 for index in layers]
        tables = theirs.get("rope_parameters") or {}
        if tables.keys() - {_LOCAL, _GLOBAL}:
            raise InputError(f"rope_parameters must hold a table for {_LOCAL} and for {_GLOBAL}")
        near = {"rope_theta": theirs.get(local_key, local_theta)} | (tables.get(_LOCAL) or {})
        far = {"rope_theta": theirs.get("rope_theta", theta)} | (tables.get(_GLOBAL) or {})
        far |= theirs.get("rope_scaling") or {}
        near_scaling, scaling = (
            rope.read_scaling("rope_parameters", one, theirs) for one in (near, far)
        )
        if near_scaling not in (None, scaling):
            raise InputError(
                f"rope_parameters.{_LOCAL} must be unscaled, or scaled as {_GLOBAL} is"
            )
        local: Table = {} if near_scaling == scaling else {"scale_rope": False}
        if near["rope_theta"] != far["rope_theta"]:
            local["rope_theta"] = near["rope_theta"]
        return {
            "rope_theta": far["rope_theta"],
            "rope_scaling": scaling,
            "sliding_window": theirs.get("sliding_window", 4096),
            "layers": [local if one else {"sliding_window": 0} for one in slides],
        }

    def write(ours: Table) -> Table:
        if ours["position"] != "rope":
            return {}
        by_kind = {bool(one["sliding_window"]): one for one in ours["layers"] if one["rope_theta"]}
        near, far = (by_kind.get(slides, ours) for slides in (True, False))
        return write_windows(ours) | {
            "sliding_window": ours["sliding_window"] or ours["max_positions"],  # it may not be null
            "rope_parameters": {_LOCAL: rope.parameters(near), _GLOBAL: rope.parameters(far)},
            local_key: near["rope_theta"],
            "rope_theta": far["rope_theta"],
            "rope_scaling": far["rope_scaling"],
        }

    return Rule(read, write)
