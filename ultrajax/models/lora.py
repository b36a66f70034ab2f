"""Low-rank adapters on frozen projections (Hu et al., 2021; arXiv:2106.09685).

A layer multiplies by the sum W + A B, which it forms anew each time. So every fused kernel runs as
it does without adapters, and training, decoding and a merged export use the same matrix. The
gradients of A and B do not come through that sum: see `ultrajax_kernels.low_rank`.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax.config.lora import LoraConfig
from ultrajax.models import quantised
from ultrajax.models.frozen import freeze, matching
from ultrajax.models.initializers import constant, uniform
from ultrajax.models.quantised import Quantised
from ultrajax.models.stored import EncodedMatrix
from ultrajax.models.weights import Params, Weight
from ultrajax_kernels.low_rank import Factors
from ultrajax_kernels.low_rank.xla import added

_PEFT_TARGETS = {
    "all-linear": "*",
    "q_proj": "attention.query",
    "k_proj": "attention.key",
    "v_proj": "attention.value",
    "o_proj": "attention.output",
    "gate_proj": "feed_forward.gate",
    "up_proj": "feed_forward.up",
    "down_proj": "feed_forward.down",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted(EncodedMatrix):
    base: jax.Array | Quantised  # [..., inputs, outputs]
    a: jax.Array  # [..., inputs, rank]
    b: jax.Array  # [..., rank, outputs]
    scale: float = dataclasses.field(metadata={"static": True})
    backend: str = dataclasses.field(default="auto", metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def factors(self) -> Factors:
        return Factors(self.a, self.scale * self.b.astype(jnp.float32), self.backend)

    def without_adapter(self) -> jax.Array:
        return self.base.decoded() if isinstance(self.base, Quantised) else self.base

    def decoded(self) -> jax.Array:
        factors = self.factors()
        return added(self.without_adapter(), factors.a, factors.b)


def factor_names(name: str) -> tuple[str, str]:
    """Of the adapter on this projection: `query.lora_a` and `query.lora_b` for `query.kernel`."""
    module = name.removesuffix(".kernel")
    return f"{module}.lora_a", f"{module}.lora_b"


def code_names(name: str) -> tuple[str, str]:
    """Of the arrays that stand in a quantised projection's place."""
    module = name.removesuffix(".kernel")
    return f"{module}.codes", f"{module}.scales"


class Lora:
    """How the arrays of a run under `model.lora` make up the weights that its layers declare."""

    def __init__(
        self, config: LoraConfig, declared: Mapping[str, Weight], dtype: jnp.dtype, backend: str
    ):
        """Frozen matrices are held in `dtype`. The `backend` is that of the op `low_rank`."""
        self.config, self.declared, self._backend = config, declared, backend
        projections = [name for name, weight in declared.items() if weight.role == "projection"]
        patterns = (_PEFT_TARGETS.get(pattern, pattern) for pattern in config.targets)
        targets = matching(patterns, projections, "model.lora.targets")
        self.targets = [name for name in projections if name in targets]
        self.block_axes: dict[str, int] = {}  # of the projections that are quantised
        self.weights: dict[str, Weight] = {}
        for name, weight in declared.items():
            base = freeze(weight, dtype)
            if config.base_bits < 16 and (axis := quantised.block_axis(weight)) is not None:
                self.block_axes[name] = axis
                parts = quantised.declare(base, axis, config.base_bits)
                self.weights.update(zip(code_names(name), parts, strict=True))
            else:
                self.weights[name] = base
            if name in targets:
                parts = _declare_factors(weight, config.rank)
                self.weights.update(zip(factor_names(name), parts, strict=True))

    def base_parts(self, name: str) -> list[str]:
        """The names of the arrays that hold a declared weight, without its adapter."""
        return [*code_names(name)] if name in self.block_axes else [name]

    def parts(self, name: str) -> list[str]:
        return [*self.base_parts(name), *(factor_names(name) if name in self.targets else ())]

    def matrix(self, name: str, params: Mapping[str, Any]) -> Any:
        """What a layer is given as the declared weight of this name."""
        base = self.base(name, params)
        if name not in self.targets:
            return base
        a, b = (params[part] for part in factor_names(name))
        is_folded = not jax.tree.leaves(a)[0].shape[-1]
        return base if is_folded else Adapted(base, a, b, self.config.scale, self._backend)

    def base(self, name: str, params: Mapping[str, Any]) -> Any:
        if name not in self.block_axes:
            return params[name]
        codes, scales = (params[part] for part in code_names(name))
        return Quantised(codes, scales, self.block_axes[name])

    def quantised(self, name: str, values: jax.Array) -> Params:
        """The codes and scales for these values of a projection, or of some of its layers."""
        matrix = _quantised(values, self.block_axes[name], self.config.base_bits)
        return dict(zip(code_names(name), (matrix.codes, matrix.scales), strict=True))

    def switched_off(self, params: Params) -> Params:
        seconds = (factor_names(name)[1] for name in self.targets)
        return params | {name: jnp.zeros_like(params[name]) for name in seconds}

    def fold(self, params: Params) -> None:
        """Adds each adapter to its projection, and leaves factors of rank 0 in its place.

        It replaces one entry at a time, so that the old array can be freed. A quantised projection
        keeps its adapter, since their sum would take 16 bits.
        """
        for name in self.targets:
            matrix = self.matrix(name, params)
            if isinstance(matrix, Adapted) and name not in self.block_axes:
                a, b = factor_names(name)
                params[name] = _decoded(matrix)
                params[a], params[b] = matrix.a[..., :0], matrix.b[..., :0, :]


_decoded = jax.jit(Adapted.decoded)
_quantised = jax.jit(Quantised.of, static_argnums=(1, 2))


def _declare_factors(weight: Weight, rank: int) -> tuple[Weight, Weight]:
    """They start as PEFT's do: A as PyTorch's `Linear`, and B at zero."""
    (*leading, inputs, outputs), axes = weight.shape, weight.axes
    bound = 1 / math.sqrt(inputs)
    a = dataclasses.replace(
        weight,
        shape=(*leading, inputs, rank),
        axes=(*axes[:-1], None),
        init=uniform(-bound, bound),
        mup="input" if weight.mup_kind == "input" else "readout",
    )
    b = dataclasses.replace(
        weight,
        shape=(*leading, rank, outputs),
        axes=(*axes[:-2], None, axes[-1]),
        init=constant(0),
        fan_in=rank,
        mup="input",
    )
    return a, b
