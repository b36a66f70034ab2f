"""Phi-3, Phi-3.5 and Phi-4."""

from ultrajax.config.huggingface import llama
from ultrajax.config.huggingface.family import Family, Key, Rule, Table, unsupported
from ultrajax.config.huggingface.rope import rope
from ultrajax.config.huggingface.rows import decoder, linear
from ultrajax.errors import InputError

_ORIGINAL = "original_max_position_embeddings"
_ROPE = rope(fraction=1.0)


def _read_rope(theirs: Table) -> Table:
    name = "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"
    given = {} | (theirs.get(name) or {})
    kind = given.get("rope_type", given.get("type", "default"))
    if kind in ("su", "yarn"):  # earlier names
        given["rope_type"] = "longrope"
    elif kind not in ("default", "longrope"):
        raise InputError(unsupported(f"{name}.rope_type", kind, "default", "longrope"))
    return _ROPE.read(theirs | {name: given})


def _write_rope(ours: Table) -> Table:
    theirs, scaling = _ROPE.write(ours), ours["rope_scaling"] or {}
    theirs[_ORIGINAL] = scaling.get(_ORIGINAL, ours["max_positions"])
    is_usual = scaling.get("factor") == ours["max_positions"] / theirs[_ORIGINAL]
    if is_usual and "long_factor" in scaling and "attention_factor" not in scaling:
        # transformers 4 takes these three keys and no others.
        lists = {key: scaling[key] for key in ("short_factor", "long_factor")}
        theirs["rope_scaling"] = {"type": "longrope"} | lists
    return theirs


PHI3 = Family(
    "phi3",
    "Phi3ForCausalLM",
    keys=(
        *llama.sizes(vocab=32064, width=3072, hidden=8192, context=4096, eps=1e-5),
        llama.SWIGLU,
        Key("sliding_window", "sliding_window", None),
        Key("resid_pdrop", "dropout", 0.0),
    ),
    defaults={_ORIGINAL: 4096},
    implied={"architecture": "transformer"},
    required={},
    rules=(Rule(_read_rope, _write_rope),),
    tensors=decoder(
        *llama.pre_norms(),
        *linear("self_attn.qkv_proj", "attention.query", "attention.key", "attention.value"),
        *linear("self_attn.o_proj", "attention.output"),
        *linear("mlp.gate_up_proj", "feed_forward.gate", "feed_forward.up"),
        *linear("mlp.down_proj", "feed_forward.down"),
    ),
)
