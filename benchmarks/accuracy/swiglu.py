"""Sizes of one tile, of an odd number of tiles, and that need padding, in both 16-bit types."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.checks import Check, accuracy_check, normal
from ultrajax_kernels import swiglu
from ultrajax_kernels.low_rank import Factors


def layer(tokens: int, width: int, hidden: int, dtype: Any, scale: float = 1) -> list[np.ndarray]:
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    weights = [normal(seed, *shape) / shape[0] ** 0.5 for seed, shape in enumerate(shapes, 1)]
    weights[0][:, ::7] = 0  # the kernel divides by the gate
    return [array.astype(dtype) for array in (scale * normal(0, tokens, width), *weights)]


def check(tokens: int, width: int, hidden: int, dtype: Any, scale: float = 1) -> Check:
    name = f"{tokens} x {width} x {hidden} {np.dtype(dtype)} at scale {scale}"
    return accuracy_check(name, swiglu, lambda: layer(tokens, width, hidden, dtype, scale))


def adapted_check(tokens: int, width: int, hidden: int, rank: int, dtype: Any) -> Check:
    def factors(inputs: int, outputs: int) -> Factors:
        return Factors(normal(4, inputs, rank) / inputs**0.5, normal(5, rank, outputs) / rank)

    def inputs() -> list[Any]:
        pairs = factors(width, 2 * hidden), factors(hidden, width)
        return [pairs, *layer(tokens, width, hidden, dtype)]

    def op(pairs: Any, *arrays: Any, backend: str) -> Any:
        return swiglu(*arrays, factors=pairs, backend=backend)

    name = f"{tokens} x {width} x {hidden} {np.dtype(dtype)} with adapters of rank {rank}"
    return accuracy_check(name, op, inputs)


CHECKS = [
    check(128, 128, 128, jnp.float16),
    check(128, 128, 128, jnp.float16, scale=0.1),
    check(128 * 37, 384, 128 * 11, jnp.bfloat16),
    check(1001, 200, 808, jnp.bfloat16),
    check(128 * 19, 3072, 1280, jnp.bfloat16),  # in Hopper's wide tiles, as are the next two
    check(128 * 19, 1024, 1280, jnp.bfloat16),  # too narrow for the projections to stay apart
    check(2048, 3072, 512, jnp.float16),
    check(128 * 64, 128, 256, jnp.bfloat16, scale=1e-3),
    adapted_check(128 * 19, 384, 512 * 9, 5, jnp.bfloat16),
    adapted_check(128, 256, 4096, 32, jnp.float16),
]
