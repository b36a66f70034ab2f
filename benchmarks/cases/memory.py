"""Steps that trade arithmetic or precision for memory, and scanned layers."""

from typing import Any

from benchmarks.case import Case, Peer, step_case
from benchmarks.cases.transformer import CHECKED_LAYERS

QWEN7B_TOKENS = 32 * 1024  # in a step of the preset


def variant(preset: str, suffix: str, overrides: dict[str, Any]) -> Case:
    """Against the case that is named as `preset`."""
    return step_case(
        f"{preset}_{suffix}",
        Peer("our usual step", case=preset),
        preset=preset,
        overrides=overrides,
        checked_with={"model.n_layer": CHECKED_LAYERS},
    )


ONE_MICRO_BATCH = {"training.batch_size": 4}  # as in the case `llama1b`
CASES = [
    step_case(
        "qwen7b",
        Peer("llmq, as published", recorded_ms=QWEN7B_TOKENS / 14_000 * 1e3),
        checked_with={"model.n_layer": CHECKED_LAYERS},
    ),
    variant("llama124m", "scanned", {"model.scan_layers": True}),
    variant("llama1b", "scanned", ONE_MICRO_BATCH | {"model.scan_layers": True}),
]
