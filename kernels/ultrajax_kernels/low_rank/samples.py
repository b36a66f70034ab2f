"""The call on which the kernels are checked."""

from typing import Any

import jax.numpy as jnp

from ultrajax_kernels import low_rank
from ultrajax_kernels.sample import Draws, Sample


def product(x: Any, matrices: Any, factors: Any, backend: str) -> Any:
    adapter = low_rank.Factors(factors[0], factors[1], backend)
    if backend == "reference":
        return low_rank.reference_product(x, jnp.hstack(matrices), adapter)
    return low_rank.product(x, matrices, adapter)


def samples(dtype: Any) -> list[Sample]:
    draw, width, rank = Draws(dtype), 256, 16
    matrices = list(draw.narrow(2, width, width, scale=width**-0.5))
    factors = draw.wide(width, rank, scale=width**-0.5), draw.wide(rank, 2 * width, scale=0.1)

    return [Sample(product, (draw.narrow(512, width), matrices, factors))]
