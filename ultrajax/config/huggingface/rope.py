"""Their rotary parameters.

transformers 4 has `rope_theta` and `rope_scaling`, and 5 joins them in `rope_parameters`.
Both spellings are read, and both are written.
"""

import math

from ultrajax.config.huggingface.family import Rule, Table, unsupported
from ultrajax.config.rope import SCALING_KEYS
from ultrajax.errors import InputError

_ORIGINAL = "original_max_position_embeddings"
_KINDS = ("default", *SCALING_KEYS)


def rope(theta: float = 10_000.0, fraction: float | None = None) -> Rule:
    """One table for all layers, and the class's defaults. Without `fraction`, whole heads turn."""

    def read(theirs: Table) -> Table:
        name = "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"
        given = theirs.get(name) or {}
        if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
            raise InputError(f"{name} must be one table for all layers")
        share = (theirs | given).get("partial_rotary_factor") or fraction or 1.0
        if fraction is None and share != 1:
            raise InputError(unsupported("partial_rotary_factor", share, 1))
        outer = {_ORIGINAL: theirs[_ORIGINAL]} if _ORIGINAL in theirs else {}
        return {
            "rope_theta": (theirs | given).get("rope_theta") or theta,
            "rope_scaling": read_scaling(name, given | outer, theirs),
            "rope_fraction": share,
        }

    def write(ours: Table) -> Table:
        if ours["position"] != "rope":
            return {}
        outer = {"rope_theta": ours["rope_theta"]}
        if fraction is not None:
            outer["partial_rotary_factor"] = ours["rope_fraction"]
        older = {"rope_scaling": ours["rope_scaling"]} if ours["rope_scaling"] else {}
        return outer | older | {"rope_parameters": outer | parameters(ours)}

    return Rule(read, write)


def parameters(layer: Table) -> Table:
    """The `rope_parameters` of a layer, or of a model, whose keys are spelled out."""
    return {"rope_type": "default", "rope_theta": layer["rope_theta"]} | (
        layer["rope_scaling"] or {}
    )


def read_scaling(name: str, given: Table, theirs: Table) -> Table | None:
    """Our `rope_scaling` for `given`, their table of that name."""
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in _KINDS:
        raise InputError(unsupported(f"{name}.rope_type", kind, *_KINDS))
    if kind == "default":
        return None
    longest = theirs["max_position_embeddings"]
    keys = {_ORIGINAL: longest} | {key: value for key, value in given.items() if value is not None}
    if kind in ("yarn", "longrope") and keys[_ORIGINAL]:
        keys.setdefault("factor", max(longest / keys[_ORIGINAL], 1))
    if kind == "yarn" and keys.get("mscale") and keys.get("mscale_all_dim"):
        above, below = (
            yarn_gain(keys["factor"], keys[key]) for key in ("mscale", "mscale_all_dim")
        )
        keys.setdefault("attention_factor", above / below)
    return {key: keys.get(key) for key in ("factor", *SCALING_KEYS[kind])} | {"rope_type": kind}


def yarn_gain(factor: float, mscale: float) -> float:
    return 1 + mscale * math.log(max(factor, 1)) / 10
