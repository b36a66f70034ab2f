"""The call on which `running_sum` is checked, by each op whose gradients are `summable`.

If it fails, that op takes another back end, whose gradients never reach the kernel.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ultrajax_kernels import backends, cards
from ultrajax_kernels.float8.formats import E4M3, E5M2
from ultrajax_kernels.float8.reference import halves
from ultrajax_kernels.sample import Draws, Sample

_SCALE = 0.5  # of each float8 operand


def running_sum_samples(in_float8: bool) -> list[Sample]:
    """One matrix from bfloat16 operands or a pair from float8 ones, where the kernel runs."""
    is_hopper = backends.current_target().compute_capability == cards.HOPPER
    if not is_hopper or jax.__version_info__ < backends.OLDEST_JAX_FOR_PALLAS:
        return []
    draw, count, size = Draws(jnp.bfloat16), 1 + in_float8, 256

    def added(totals: Any, x: Any, dy: Any, backend: str) -> Any:
        if in_float8:
            x, dy = x.astype(E4M3), dy.astype(E5M2)
        if backend != "pallas":
            product = x.T.astype(jnp.float32) @ dy.astype(jnp.float32)
            terms = halves(product * _SCALE**2) if in_float8 else [product]
            pairs = zip(totals, terms, strict=True)
            return [total.astype(jnp.float32).at[1].add(term) for total, term in pairs]
        from ultrajax_kernels import running_sum  # not for an older JAX

        operands = [x.T, jnp.float32(_SCALE), dy.T, jnp.float32(_SCALE)] if in_float8 else [x, dy]
        keys = list(jnp.arange(count, dtype=jnp.uint32))
        return running_sum.add(totals, jnp.int32(1), keys, operands)

    totals = list(draw.narrow(count, 2, size, size, scale=4))
    operands = draw.narrow(size, size), draw.narrow(size, count * size)
    return [Sample(added, (totals, *operands), has_gradients=False)]
