"""In plain JAX there is nothing faster than the definition."""

from ultrajax_kernels.float8.reference import (
    activate,
    cast,
    differentiate,
    exponentiate,
    product,
    transposed,
    unsupported,
    weight_gradients,
)

__all__ = [
    "activate",
    "cast",
    "differentiate",
    "exponentiate",
    "product",
    "transposed",
    "unsupported",
    "weight_gradients",
]
