"""One matrix and several, either side the wider, and ranks that need padding."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.checks import Check, accuracy_check, normal
from ultrajax_kernels.low_rank.samples import product

NEEDS_HOPPER = True


def check(tokens: int, inputs: int, widths: tuple[int, ...], rank: int, dtype: Any) -> Check:
    def arrays() -> list[Any]:
        matrices = [normal(1 + n, inputs, width) / inputs**0.5 for n, width in enumerate(widths)]
        factors = normal(4, inputs, rank) / inputs**0.5, normal(5, rank, sum(widths)) / rank
        x = normal(0, tokens, inputs).astype(dtype)
        return [x, [matrix.astype(dtype) for matrix in matrices], factors]

    name = f"{tokens} x {inputs} x {widths} {np.dtype(dtype)} at rank {rank}"
    return accuracy_check(name, product, arrays)


CHECKS = [
    check(64, 128, (128,), 1, jnp.bfloat16),
    check(64 * 75, 384, (512, 192, 192), 24, jnp.bfloat16),
    check(64 * 37, 512 * 9, (640,), 32, jnp.float16),
    check(64 * 129, 1024, (2048, 2048), 16, jnp.bfloat16),
]
