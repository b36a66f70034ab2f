"""Uneven loads, an expert that gets no token, and choices that add nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.checks import Check, accuracy_check
from ultrajax_kernels import experts
from ultrajax_kernels.mlp import ACTIVATIONS


def check(
    tokens: int,
    width: int,
    hidden: int,
    count: int,
    dtype: Any,
    *,
    activation: str = "silu",
    gated: bool = True,
    visits_per_pass: int | None = None,
) -> Check:
    odds = np.array([4, 0] + [1] * (count - 1))
    choices = np.random.default_rng(0).choice(count + 1, (tokens, 2), p=odds / odds.sum())

    def inputs() -> list[np.ndarray]:
        normal = np.random.default_rng(1).standard_normal
        shapes = [(count, width, hidden)] * (1 + gated) + [(count, hidden, width)]
        matrices = [normal(shape) / shape[1] ** 0.5 for shape in shapes]
        return [a.astype(dtype) for a in (normal((tokens, width)), normal((tokens, 2)), *matrices)]

    def op(x: Any, weights: Any, *matrices: Any, backend: str) -> Any:
        gate, up, down = matrices[0] if gated else None, *matrices[-2:]
        return experts(
            x,
            jnp.asarray(choices),
            weights,
            gate,
            up,
            down,
            activation=ACTIVATIONS.get(activation, jax.nn.silu),
            visits_per_pass=None if backend == "reference" else visits_per_pass,
            backend=backend,
        )

    name = f"{tokens} x {width} x {hidden}, {count} experts, {np.dtype(dtype)}, {activation}"
    return accuracy_check(
        name + ", no gate" * (not gated) + ", passes" * bool(visits_per_pass), op, inputs
    )


CHECKS = [
    check(2048, 1024, 1024, 4, jnp.bfloat16),
    check(1001, 200, 72, 5, jnp.bfloat16),
    check(300, 384, 128, 20, jnp.float16),
    check(8192, 512, 768, 8, jnp.bfloat16),
    check(2048, 1920, 1100, 8, jnp.bfloat16, activation="relu2", gated=False),
    check(2048, 1024, 256, 64, jnp.bfloat16, activation="gelu_tanh", visits_per_pass=1500),
]
