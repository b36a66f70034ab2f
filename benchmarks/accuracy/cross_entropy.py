"""A padded vocabulary and masked targets, with ordinary logits and with those that need a redo."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.checks import Check, accuracy_check, normal
from ultrajax_kernels import cross_entropy


def check(
    tokens: int, width: int, rows: int, vocab_size: int, spread: float, cap: float | None = None
) -> Check:
    """`spread` is the standard deviation of the logits."""
    generator = np.random.default_rng(0)
    targets = generator.integers(vocab_size, size=tokens, dtype=np.int32)
    weights = (generator.random(tokens) < 0.8).astype(np.float32)

    def op(x: jax.Array, head: jax.Array, backend: str) -> jax.Array:
        labels = jnp.asarray(targets), jnp.asarray(weights)
        return cross_entropy(x, head, *labels, vocab_size=vocab_size, cap=cap, backend=backend)

    def inputs() -> list[np.ndarray]:
        head = normal(1, rows, width) * spread / width**0.5
        return [array.astype(jnp.bfloat16) for array in (normal(0, tokens, width), head)]

    name = f"{tokens} x {width} x {rows}, logits of spread {spread}"
    return accuracy_check(f"{name}, capped at {cap}" if cap else name, op, inputs)


CHECKS = [
    check(128 * 9, 384, 128 * 31, 128 * 31 - 47, spread=2),
    check(128 * 9, 384, 128 * 31, 128 * 31 - 47, spread=16),
    check(2304, 1024, 128 * 31, 128 * 31, spread=2),  # in Hopper's wide tiles, as is the next
    check(1152, 1024, 4096, 4001, spread=16),
    check(1001, 200, 50_257, 50_257, spread=2),
    check(128 * 9, 384, 128 * 31, 128 * 31 - 47, spread=8, cap=15.0),
]
