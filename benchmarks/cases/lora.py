"""A step of adapters on every projection of a frozen bfloat16 model."""

from typing import Any

import ultrajax
from benchmarks.case import Peer, step_case
from benchmarks.cases.transformer import CHECKED_LAYERS

RANK, ROWS = 16, 4
OVERRIDES = {"model.lora.rank": RANK, "training.batch_size": ROWS}

_CONFIG = ultrajax.load_config("llama1b", overrides=OVERRIDES)
_MODEL: Any = _CONFIG.model
_SIZES = {
    "rows": ROWS,
    "length": _CONFIG.training.block_size,
    "rank": RANK,
    "layers": _MODEL.n_layer,
    "hidden_size": _MODEL.n_embd,
    "num_attention_heads": _MODEL.n_head,
    "num_key_value_heads": _MODEL.n_kv_head,
    "intermediate_size": _MODEL.intermediate_size,
    "vocab_size": _MODEL.vocab_size,
}

CASES = [
    step_case(
        "llama1b_lora",
        Peer("PEFT, torch.compile", 234.9, 26.1, "benchmarks.peers.lora:measure", _SIZES),
        preset="llama1b",
        overrides=OVERRIDES,
        checked_with={"model.n_layer": CHECKED_LAYERS},
    )
]
