"""Steps that trade arithmetic or precision for memory, and scanned layers."""

import dataclasses
import os
from typing import Any

from benchmarks.case import Case, Measure, Peer, step_case
from benchmarks.cases.transformer import CHECKED_LAYERS

QWEN7B_TOKENS = 32 * 1024  # in a step of the preset
# Two micro-batches, so that their sum is checked too.
QWEN7B_CHECK = {"model.n_layer": CHECKED_LAYERS, "training.gradient_accumulation_steps": 2}


def variant(preset: str, suffix: str, overrides: dict[str, Any]) -> Case:
    """Against the case that is named as `preset`."""
    return step_case(
        f"{preset}_{suffix}",
        Peer("our usual step", case=preset),
        preset=preset,
        overrides=overrides,
        checked_with={"model.n_layer": CHECKED_LAYERS},
    )


def filling_the_card(case: Case) -> Case:
    """A worker takes memory as it needs it, and XLA's own allocator cannot join those pieces."""

    def prepare() -> Measure:
        os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")
        return case.prepare()

    return dataclasses.replace(case, prepare=prepare)


ONE_MICRO_BATCH = {"training.batch_size": 4}  # as in the case `llama1b`
CASES = [
    filling_the_card(
        step_case(
            "qwen7b",
            Peer("llmq, as published", recorded_ms=QWEN7B_TOKENS / 14_000 * 1e3),
            checked_with=QWEN7B_CHECK,
        )
    ),
    variant("llama124m", "scanned", {"model.scan_layers": True}),
    variant("llama1b", "scanned", ONE_MICRO_BATCH | {"model.scan_layers": True}),
]
