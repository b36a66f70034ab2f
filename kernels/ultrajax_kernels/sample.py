"""What an op's `samples` module is made of. Its `samples(dtype)` returns a few small calls.

Together they reach each of the op's GPU kernels. Each costs a user some seconds of compiling, once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Sample(NamedTuple):
    op: Callable[..., Any]  # takes the arguments and `backend=`; closes over all but float arrays
    arguments: tuple[Any, ...]  # trees of float arrays, which the reference gets in float32
    has_gradients: bool = True
    tolerance: float = 2e-2  # of any output or gradient, by norm; 16-bit operands give up to 1e-2


class Draws:
    """Random NumPy arrays, the same in every run."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self._generator = np.random.default_rng(0)

    def narrow(self, *shape: int, scale: float = 1) -> Any:
        """Normal values in the 16-bit type."""
        return self.wide(*shape, scale=scale).astype(self.dtype)

    def wide(self, *shape: int, scale: float = 1) -> Any:
        """Normal values in float32 that 16 bits hold, so that every back end gets the same."""
        values = scale * self._generator.standard_normal(shape, np.float32)
        return values.astype(jnp.bfloat16).astype(np.float32)

    def integers(self, limit: int, *shape: int) -> Any:
        return self._generator.integers(limit, size=shape, dtype=np.int32)

    def starts(self, rows: int, tokens: int) -> Any:
        """bool[rows, tokens], with documents of about 100 tokens."""
        return self.integers(100, rows, tokens) == 0
