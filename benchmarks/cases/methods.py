"""What a training method adds to the step."""

from benchmarks.case import Peer, step_case

CASES = [
    step_case(
        "llama124m_muon",
        Peer("our AdamW step", case="llama124m"),
        preset="llama124m",
        overrides={"optimizer.name": "muon_hybrid_exp", "optimizer.muon.enabled": True},
    ),
    step_case(
        "recipe124m_step",
        Peer("our llama124m step", case="llama124m"),
        preset="recipe124m",
        checked_with={"model.n_layer": 2},
    ),
]
