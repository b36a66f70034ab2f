"""Cases that a CPU runs in seconds, two of which must fail."""

from benchmarks.case import Peer, op_case, step_case
from benchmarks.cases.tasks import grpo_case
from benchmarks.ops import random_arrays
from ultrajax_kernels import attention

TINY_LLAMA = {
    "model.n_layer": 2,
    "model.n_embd": 32,
    "model.n_head": 2,
    "model.n_kv_head": 1,
    "model.intermediate_size": 64,
    "model.vocab_size": 256,
    "training.batch_size": 2,
    "training.block_size": 16,
    "training.precision": "bfloat16",
}
TINY_MODEL = {key[6:]: size for key, size in TINY_LLAMA.items() if key.startswith("model.")}
ROLLOUTS = {"prompts": 2, "group_size": 2, "prompt_tokens": 4, "completion_tokens": 4}
ABSENT = Peer("absent", 5.0, 1.5, function="no_such_module:measure")


def wrong_op(x, backend):
    return x * (1.0 if backend == "reference" else 1.1)


def qkv():
    return random_arrays(*[(1, 16, 2, 8)] * 3)


CASES = [
    op_case("crashes", ABSENT, op=wrong_op, inputs=lambda: 1 / 0),
    op_case("wrong", ABSENT, op=wrong_op, inputs=lambda: random_arrays((8,))),
    step_case(
        "step", ABSENT, preset="llama124m", overrides=TINY_LLAMA, checked_with={"model.n_layer": 1}
    ),
    op_case("attention", Peer("recorded", 2.0), op=attention, inputs=qkv),
    op_case("again", Peer("ourselves", case="attention"), op=attention, inputs=qkv),
    grpo_case("grpo", ROLLOUTS, **TINY_MODEL),
]
