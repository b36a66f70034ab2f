"""The gated delta rule, with shared keys, and at lengths and widths that nothing divides."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.accuracy.ssd import document_starts
from benchmarks.checks import Check, accuracy_check, refusal_check
from ultrajax_kernels import gated_delta


def random_inputs(
    sizes: tuple[int, ...], dtype: Any, options: bool = True, likeness: float = 0.5, rate: float = 1
) -> dict[str, Any]:
    """`sizes` are B, T, J, V, G and K. `options`: a state. Keys share `likeness` times a vector.

    The heads' decay rates go from a hundredth of `rate` to all of it.
    """
    rows, tokens, heads, width, groups, size = sizes
    generator = np.random.default_rng(1)

    def normal(*shape: int) -> Any:
        return generator.standard_normal(shape, np.float32)

    length = math.sqrt(size * (1 + likeness**2))
    q, k = (normal(2, rows, tokens, groups, size) + likeness * normal(groups, size)) / length
    steps = generator.random((rows, tokens, heads), np.float32)
    inputs = {
        "q": q.astype(dtype),
        "k": k.astype(dtype),
        "v": normal(rows, tokens, heads, width).astype(dtype),
        "log_decay": -steps * np.geomspace(rate / 100, rate, heads, dtype=np.float32),
        "beta": 1 / (1 + np.exp(3 * normal(rows, tokens, heads))),
    }
    return inputs | ({"state": normal(rows, heads, size, width)} if options else {})


def delta_check(*sizes: int, options: bool = True, likeness: float = 0.5, rate: float = 1) -> Check:
    starts: Any = document_starts(*sizes[:2]) if options else None
    return accuracy_check(
        f"gated delta {sizes}{'' if options else ' bare'}, likeness {likeness}, rate {rate}",
        lambda x, backend: gated_delta(**x, normalize=options, starts=starts, backend=backend),
        lambda: [random_inputs(sizes, jnp.bfloat16, options, likeness, rate)],
    )


_VECTORS = jax.ShapeDtypeStruct((128, 4096, 16, 128), jnp.bfloat16)
_GATES = jax.ShapeDtypeStruct(_VECTORS.shape[:3], jnp.float32)

CHECKS = [
    delta_check(3, 517, 24, 128, 12, 128),
    delta_check(2, 333, 4, 128, 4, 128, likeness=3),
    delta_check(2, 333, 4, 128, 4, 128, rate=100),
    delta_check(2, 1001, 5, 200, 5, 96, options=False),
    delta_check(2, 333, 6, 40, 2, 50),
    refusal_check("over 2^31 elements", gated_delta, [*[_VECTORS] * 3, _GATES, _GATES]),
]
