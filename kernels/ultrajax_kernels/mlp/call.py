"""The arguments of one `mlp` call."""

import dataclasses
import functools
from collections.abc import Callable

import jax

from ultrajax_kernels.low_rank import LayerFactors

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """The matrices have x's dtype, and the tokens lie along one axis."""

    x: jax.Array  # [N, D]
    up: jax.Array  # [D, F]
    down: jax.Array  # [F, E]
    bias: jax.Array | None  # [F]
    activation: str = dataclasses.field(metadata={"static": True})
    factors: LayerFactors = (None, None)
