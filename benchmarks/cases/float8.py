"""Whole training steps in float8."""

from benchmarks.case import Peer, step_case
from benchmarks.cases.memory import QWEN7B_TOKENS, filling_the_card
from benchmarks.cases.transformer import CHECKED_LAYERS, WIDE, against_torch

CASES = [
    against_torch("llama1b_float8", "llama1b", batch=(4, 4096), float8=True),
    against_torch("wide_float8", float8=True, torchao=True, **WIDE),
    filling_the_card(
        step_case(
            "qwen7b_float8",
            Peer("llmq in float8, as published", recorded_ms=QWEN7B_TOKENS / 19_000 * 1e3),
            preset="qwen7b",
            overrides={"training.precision": "float8"},
            checked_with={"model.n_layer": CHECKED_LAYERS},
        )
    ),
]
