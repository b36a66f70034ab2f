"""Uneven loads, an expert that gets no token, and choices that add nothing."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.checks import Check, accuracy_check
from ultrajax_kernels import experts


def check(tokens: int, width: int, hidden: int, count: int, dtype: Any) -> Check:
    odds = np.array([4, 0] + [1] * (count - 1))
    choices = np.random.default_rng(0).choice(count + 1, (tokens, 2), p=odds / odds.sum())

    def inputs() -> list[np.ndarray]:
        normal = np.random.default_rng(1).standard_normal
        shapes = [(count, width, hidden), (count, width, hidden), (count, hidden, width)]
        matrices = [normal(shape) / shape[1] ** 0.5 for shape in shapes]
        return [a.astype(dtype) for a in (normal((tokens, width)), normal((tokens, 2)), *matrices)]

    return accuracy_check(
        f"{tokens} x {width} x {hidden}, {count} experts, {np.dtype(dtype)}",
        lambda x, *rest, backend: experts(x, jnp.asarray(choices), *rest, backend=backend),
        inputs,
    )


CHECKS = [
    check(2048, 1024, 1024, 4, jnp.bfloat16),
    check(1001, 200, 72, 5, jnp.bfloat16),
    check(300, 384, 128, 20, jnp.float16),
    check(8192, 512, 768, 8, jnp.bfloat16),
]
