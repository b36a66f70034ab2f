"""Each activation, with a bias and without, at whole tiles and at sizes that need padding."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.checks import Check, accuracy_check, normal
from ultrajax_kernels import mlp


def check(activation: str, sizes: tuple[int, int, int], dtype: Any, bias: bool) -> Check:
    tokens, width, hidden = sizes

    def inputs() -> list[np.ndarray]:
        up, down = 2 * normal(1, width, hidden) / width**0.5, normal(2, hidden, width) / hidden**0.5
        arrays = [normal(0, tokens, width), up, down, *[normal(3, hidden)] * bias]
        return [array.astype(dtype) for array in arrays]

    return accuracy_check(
        f"{activation} {sizes} {np.dtype(dtype)}{' with a bias' * bias}",
        lambda *arrays, backend: mlp(*arrays, activation=activation, backend=backend),
        inputs,
    )


CHECKS = [
    check("gelu_tanh", (128 * 37, 384, 128 * 11), jnp.bfloat16, bias=True),
    check("gelu", (1001, 200, 808), jnp.float16, bias=True),
    check("gelu", (2560, 3072, 2048), jnp.bfloat16, bias=True),  # in Hopper's wide tiles
    check("relu", (4096, 64, 256), jnp.bfloat16, bias=False),
    check("relu2", (1024, 384, 1536), jnp.bfloat16, bias=False),
]
