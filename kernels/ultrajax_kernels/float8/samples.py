"""The calls on which the kernels are checked.

The back ends round to 16 bits at different places. That moves a few values to the next float8, a
step of 6 to 25%, so the tolerance is wider than other ops'.
"""

from typing import Any

import jax.numpy as jnp

from ultrajax_kernels import float8
from ultrajax_kernels.running_sum_sample import running_sum_samples
from ultrajax_kernels.sample import Draws, Sample

TOLERANCE = 6e-2


def samples(dtype: Any) -> list[Sample]:
    """In bfloat16 on any device, since float16 cannot hold the scales."""
    draw, (tokens, width, hidden) = Draws(jnp.bfloat16), (512, 256, 384)
    x, labels = draw.narrow(tokens, width), (draw.integers(300, tokens), abs(draw.wide(tokens)))
    gate, up, head = draw.wide(3, width, hidden, scale=width**-0.5)

    def loss(x: Any, head: Any, backend: str) -> Any:
        targets, weights = map(jnp.asarray, labels)
        return float8.cross_entropy(x, head, targets, weights, vocab_size=300, backend=backend)

    down = draw.narrow(hidden, width)  # bfloat16 weights have a cast kernel of their own
    return [
        Sample(float8.swiglu, (x, gate, up, down), tolerance=TOLERANCE),
        Sample(loss, (x, head.T), tolerance=TOLERANCE),
        *running_sum_samples(in_float8=True),
    ]
