"""Gated DeltaNet: its recurrence in bfloat16, and a step of a model shaped as Qwen3.5-0.8B."""

import jax
import jax.numpy as jnp

from benchmarks.case import Peer, op_case, step_case
from benchmarks.ops import random_arrays
from ultrajax_kernels import gated_delta

SIZES = {"rows": 8, "length": 4096, "heads": 16, "width": 128}
QWEN35 = {
    "model.n_layer": 24,
    "model.n_embd": 1024,
    "model.intermediate_size": 3584,
    "model.vocab_size": 248_320,
    "model.n_head": 8,
    "model.n_kv_head": 2,
    "model.head_dim": 256,
    "model.rope_fraction": 0.25,
    "model.qk_norm": True,
    "model.attention_gate": True,
    "model.gated_delta.key_heads": 16,
    "training.batch_size": 4,
    "training.block_size": 4096,
}
THEIR_QWEN35 = {
    "layers": 24,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "vocab_size": 248_320,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "rows": 4,
    "length": 4096,
}


def inputs() -> list[jax.Array]:
    """Queries and keys have unit length already, so neither side normalises them."""
    shape = tuple(SIZES.values())
    q, k, v = random_arrays(shape, shape, shape)
    q, k = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    step, beta = jax.random.uniform(jax.random.key(4), (2, *shape[:3]))
    return [q, k, v, -0.1 * step, beta]


def recurrence(*inputs: jax.Array, backend: str) -> jax.Array:
    return gated_delta(*inputs, backend=backend)[0]


TRITON = Peer("flash-linear-attention", 3.46, None, "benchmarks.peers.gated_delta:measure", SIZES)
TRANSFORMERS = Peer(
    "transformers with flash-linear-attention, compiled",
    function="benchmarks.peers.qwen35:measure",
    arguments=THEIR_QWEN35,
)

CASES = [
    op_case("gated_delta", TRITON, op=recurrence, inputs=inputs),
    step_case(
        "qwen35",
        TRANSFORMERS,
        preset="gated_delta",
        overrides=QWEN35,
        # One layer of each kind. These layers amplify rounding: with three of them, bfloat16 moves
        # a gradient by 5% whether or not the kernels run.
        checked_with={"model.n_layer": 2, "model.layers": [{"mixer": "gated_delta"}, {}]},
    ),
]
