"""Routed blocks and a few experts beside `llama124m`'s dense step, and 64 experts beside PyTorch's.

Rounding sends a few tokens another way than in the float32 reference, so the gradients are
checked with every token sent everywhere.
"""

from benchmarks.case import Case, Peer, step_case
from benchmarks.cases.transformer import sized

_DENSE = Peer("our dense step", case="llama124m")


def against_grouped_products(
    name: str, rows: int, length: int, *, experts: int, top_k: int, **sizes: int
) -> Case:
    """`sizes` are the arguments of `sized`, and `hidden` is an expert's."""
    overrides = {f"model.{key}": value for key, value in sized(**sizes).items()}
    overrides |= {"training.batch_size": rows, "training.block_size": length}
    overrides |= {"model.moe": {"enabled": True, "num_experts": experts, "top_k": top_k}}
    theirs = {"vocab_size": sizes.pop("vocab"), "head_size": sizes["width"] // sizes["heads"]}
    theirs |= sizes | {"rows": rows, "length": length, "experts": experts, "top_k": top_k}
    return step_case(
        name,
        Peer(
            "torch.compile, grouped_mm",
            function="benchmarks.peers.experts:measure",
            arguments=theirs,
        ),
        preset="llama124m",
        overrides=overrides,
        checked_with={"model.n_layer": 1, "model.moe.num_experts": top_k},
    )


CASES = [
    against_grouped_products(
        "moe64",
        *(4, 4096),
        experts=64,
        top_k=8,
        layers=4,
        width=2048,
        heads=16,
        kv_heads=16,
        hidden=1024,
        vocab=50_304,
    ),
    step_case(
        "llama124m_dre",
        _DENSE,
        preset="llama124m",
        overrides={"model.dre.enabled": True},
        checked_with={"model.dre.force": "all"},
    ),
    step_case(
        "llama124m_moe",
        _DENSE,
        preset="llama124m",
        overrides={"model.moe.enabled": True, "model.moe.intermediate_size": 1024},
        checked_with={"model.moe.top_k": 8},
    ),
]
