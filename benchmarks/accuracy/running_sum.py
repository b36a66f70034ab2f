"""One matrix from bfloat16 operands, and an interleaved pair from float8 ones."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.checks import Check, accuracy_check, normal
from ultrajax.models.rounding import stochastic_add
from ultrajax_kernels import running_sum
from ultrajax_kernels.float8.formats import E4M3, E5M2
from ultrajax_kernels.float8.reference import halves

NEEDS_HOPPER = True
LAYERS, LAYER = 3, 1
SCALES = np.array([2.0**-2, 2.0**-3], np.float32)


def check(tokens: int, inputs: int, outputs: int, in_float8: bool) -> Check:
    count = 1 + in_float8

    def arrays() -> list[Any]:
        totals = normal(0, count, LAYERS, inputs, outputs).astype(jnp.bfloat16)
        x, dy = normal(1, tokens, inputs), normal(2, tokens, count * outputs)
        types = (E4M3, E5M2) if in_float8 else (jnp.bfloat16,) * 2
        return [list(totals), x.astype(types[0]), dy.astype(types[1])]

    def op(totals: Any, x: Any, dy: Any, backend: str) -> Any:
        keys = list(jnp.arange(count, dtype=jnp.uint32))
        if backend == "pallas":
            operands = [x.T, SCALES[0], dy.T, SCALES[1]] if in_float8 else [x, dy]
            return running_sum.add(totals, jnp.int32(LAYER), keys, operands)
        product = jnp.matmul(x.T.astype(totals[0].dtype), dy.astype(totals[0].dtype))
        terms = halves(product * SCALES.prod()) if in_float8 else [product]
        return [
            total.at[LAYER].set(stochastic_add(total[LAYER], term, key))
            for total, term, key in zip(totals, terms, keys, strict=True)
        ]

    name = f"{tokens} x {inputs} x {outputs} in {'float8' if in_float8 else 'bfloat16'}"
    return accuracy_check(name, op, arrays, gradients=False)


CHECKS = [
    check(128, 384, 128, in_float8=False),
    check(4096, 2048, 2304, in_float8=False),
    check(128, 384, 128, in_float8=True),
    check(4096, 2048, 2304, in_float8=True),
]
