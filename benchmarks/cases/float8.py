"""Whole training steps in float8."""

import dataclasses

from benchmarks.case import Peer, step_case
from benchmarks.cases.mamba import ROWS
from benchmarks.cases.memory import QWEN7B_CHECK, QWEN7B_TOKENS, filling_the_card
from benchmarks.cases.transformer import CHECKED_LAYERS, QWEN06, WIDE, against_torch

CASES = [
    against_torch("llama1b_float8", "llama1b", batch=(4, 4096), float8=True),
    against_torch("wide_float8", float8=True, torchao=True, **WIDE),
    # The narrowest models that take float8.
    dataclasses.replace(
        against_torch("qwen06_float8", float8=True, **QWEN06),
        peer=Peer("our bfloat16 step", case="qwen06"),
    ),
    step_case(
        "mamba2_370m_float8",
        Peer("our bfloat16 step", case="mamba2_370m"),
        preset="mamba2_370m",
        overrides=ROWS | {"training.precision": "float8"},
        checked_with={"model.n_layer": CHECKED_LAYERS},
    ),
    filling_the_card(
        step_case(
            "qwen7b_float8",
            Peer("llmq in float8, as published", recorded_ms=QWEN7B_TOKENS / 19_000 * 1e3),
            preset="qwen7b",
            overrides={"training.precision": "float8"},
            checked_with=QWEN7B_CHECK,
        )
    ),
]
