"""The arguments of one `swiglu` call."""

import dataclasses

import jax

from ultrajax_kernels.low_rank import LayerFactors


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """The matrices have x's dtype, and the tokens lie along one axis."""

    x: jax.Array  # [N, D]
    gate: jax.Array  # [D, F]
    up: jax.Array  # [D, F]
    down: jax.Array  # [F, E]
    factors: LayerFactors = (None, None)
    were_cast: bool = dataclasses.field(default=True, metadata={"static": True})
    """Whether they came in another type, so that a copy in another order costs nothing."""
