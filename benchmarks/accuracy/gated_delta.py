"""The gated delta rule, with shared keys, and at lengths and widths that nothing divides."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.accuracy.ssd import document_starts
from benchmarks.checks import Check, accuracy_check
from ultrajax_kernels import gated_delta


def random_inputs(
    sizes: tuple[int, ...], dtype: Any, options: bool = True, likeness: float = 0.5
) -> dict[str, Any]:
    """`sizes` are B, T, J, V, G and K. `options`: a state. Keys share `likeness` times a vector."""
    rows, tokens, heads, width, groups, size = sizes
    generator = np.random.default_rng(1)

    def normal(*shape: int) -> Any:
        return generator.standard_normal(shape, np.float32)

    q, k = (normal(2, rows, tokens, groups, size) + likeness * normal(groups, size)) / np.float32(
        np.sqrt(size * (1 + likeness**2))
    )
    steps = generator.random((rows, tokens, heads), np.float32)
    inputs = {
        "q": q.astype(dtype),
        "k": k.astype(dtype),
        "v": normal(rows, tokens, heads, width).astype(dtype),
        "log_decay": -steps * np.geomspace(0.01, 1, heads, dtype=np.float32),
        "beta": 1 / (1 + np.exp(3 * normal(rows, tokens, heads))),
    }
    return inputs | ({"state": normal(rows, heads, size, width)} if options else {})


def delta_check(*sizes: int, options: bool = True, likeness: float = 0.5) -> Check:
    starts = document_starts(*sizes[:2]) if options else None
    return accuracy_check(
        f"gated delta {sizes}{'' if options else ' bare'}, keys alike by {likeness}",
        lambda x, backend: gated_delta(**x, normalize=options, starts=starts, backend=backend),
        lambda: [random_inputs(sizes, jnp.bfloat16, options, likeness)],
    )


CHECKS: list[Check] = []
