"""In plain JAX there is nothing faster than the definition."""

from ultrajax_kernels.float8.reference import (
    activate,
    cast,
    differentiate,
    exponentiate,
    product,
    unsupported,
)

__all__ = ["activate", "cast", "differentiate", "exponentiate", "product", "unsupported"]
