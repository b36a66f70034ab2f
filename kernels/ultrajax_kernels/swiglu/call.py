"""The arguments of one `swiglu` call."""

from typing import NamedTuple

import jax

from ultrajax_kernels.low_rank import LayerFactors


class Call(NamedTuple):
    """The matrices have x's dtype, and the tokens lie along one axis."""

    x: jax.Array  # [N, D]
    gate: jax.Array  # [D, F]
    up: jax.Array  # [D, F]
    down: jax.Array  # [F, E]
    factors: LayerFactors = (None, None)
