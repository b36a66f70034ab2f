"""Mamba and Mamba-2."""

import math

from ultrajax.config.huggingface.family import Family, Key, Rule, Table, unsupported
from ultrajax.config.huggingface.rows import ANY_STACK, CONVOLUTION, HEAD, Row, linear, norm, under
from ultrajax.config.mamba_mixer import MAMBA1, MAMBA2
from ultrajax.errors import InputError

_NO_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])  # as transformers 4 and 5 write it


def _read_rank(theirs: Table) -> Table:
    rank = theirs.get("time_step_rank", "auto")
    return {"mamba.dt_rank": None if rank == "auto" else rank}


def _write_rank(ours: Table) -> Table:
    return {
        "time_step_rank": ours["mamba.dt_rank"],
        "intermediate_size": ours["mamba.expand"] * ours["n_embd"],
    }


def _require_no_step_limit(theirs: Table) -> Table:
    if theirs.get("time_step_limit") not in (None, *_NO_LIMIT):
        raise InputError(unsupported("time_step_limit", theirs["time_step_limit"], _NO_LIMIT[0]))
    return {}


def _write_heads(ours: Table) -> Table:
    return {
        "num_heads": ours["mamba.expand"] * ours["n_embd"] // ours["mamba.headdim"],
        "chunk_size": ours["mamba.chunk_size"],
    }


def backbone(*layer: Row) -> list[Row]:
    """A whole model under Mamba's names, around the rows of a layer."""
    return [
        Row("backbone.embeddings.weight", ("embedding",)),
        *under("backbone.layers.{}.", ANY_STACK, *norm("norm", "norm"), *layer),
        *norm("backbone.norm_f", "final_norm"),
        Row(HEAD, ("output",)),
    ]


def _tensors(*mixer: Row) -> list[Row]:
    return backbone(*under("mixer.", "mixer.", *mixer))


# Of a hybrid's layers, under the names of transformers 4 and 5.
MIXERS = dict.fromkeys(("mamba", "linear_attention"), "mamba")
MIXERS |= dict.fromkeys(("attention", "full_attention"), "attention")
NO_STEP_LIMIT = Rule(_require_no_step_limit)
_SHARED_ROWS = (
    Row("A_log", ("log_decay_rate",)),
    Row("D", ("skip",)),
    *linear("out_proj", "output"),
)
MAMBA2_ROWS = (
    *linear("in_proj", "gate", "value", "write", "read", "step"),
    *linear("conv1d", "value_conv", "write_conv", "read_conv", form=CONVOLUTION),
    Row("dt_bias", ("step_bias",)),
    Row("norm.weight", ("norm_gain",)),
    *_SHARED_ROWS,
)
_KEYS = (
    Key("layer_norm_epsilon", "norm_eps", 1e-5),
    Key("expand", "mamba.expand", 2),
    Key("conv_kernel", "mamba.d_conv", 4),
    Key("use_conv_bias", "mamba.conv_bias", True),
)
_REQUIRED = {"use_bias": False, "hidden_act": "silu"}

MAMBA = Family(
    "mamba",
    "MambaForCausalLM",
    keys=(
        Key("vocab_size", "vocab_size", 50280),
        Key("hidden_size", "n_embd", 768),
        Key("num_hidden_layers", "n_layer", 32),
        Key("state_size", "mamba.d_state", 16),
        Key("tie_word_embeddings", "tie_word_embeddings", True),
        *_KEYS,
    ),
    implied={"architecture": "mamba", "sequence_kernel": MAMBA1},
    required=_REQUIRED,
    rules=(Rule(_read_rank, _write_rank),),
    tensors=_tensors(
        *linear("in_proj", "value", "gate"),
        *linear("conv1d", "value_conv", form=CONVOLUTION),
        *linear("x_proj", "step_down", "write", "read"),
        *linear("dt_proj", "step"),
        Row("dt_proj.bias", ("step_bias",)),
        *_SHARED_ROWS,
    ),
)

MAMBA_2 = Family(
    "mamba2",
    "Mamba2ForCausalLM",
    keys=(
        Key("vocab_size", "vocab_size", 32768),
        Key("hidden_size", "n_embd", 4096),
        Key("num_hidden_layers", "n_layer", 64),
        Key("state_size", "mamba.d_state", 128),
        Key("head_dim", "mamba.headdim", 64),
        Key("n_groups", "mamba.ngroups", 8),
        Key("layer_norm_epsilon", "mamba.norm_eps", 1e-5),
        Key("tie_word_embeddings", "tie_word_embeddings", False),
        *_KEYS,
    ),
    implied={"architecture": "mamba", "sequence_kernel": MAMBA2},
    required=_REQUIRED,
    rules=(Rule(_require_no_step_limit, _write_heads),),
    tensors=_tensors(*MAMBA2_ROWS),
)
