"""Other models that compute the same function, for classes that cannot hold a model as it is.

A weight that only the other model has is zero.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ultrajax.config.mamba import MambaConfig
from ultrajax.config.mamba_mixer import MAMBA2
from ultrajax.config.transformer import TransformerConfig
from ultrajax.models.weights import Weight

Factor = Callable[[str, Weight], float]


class Equivalent(NamedTuple):
    model: TransformerConfig
    factors: tuple[Factor, ...] = ()

    def factor(self, name: str, weight: Weight) -> float:
        """What multiplies the original's weight of this name."""
        return math.prod(factor(name, weight) for factor in self.factors)


def equivalents(model: TransformerConfig) -> list[Equivalent]:
    """The model itself comes first."""
    found = [Equivalent(model)]
    for change in (_with_biases, _with_one_epsilon, _with_shared_expert, _gated, _with_choice_bias):
        for before in list(found):
            if after := change(before.model):
                found.append(Equivalent(after.model, before.factors + after.factors))
    return found


def _with_biases(model: TransformerConfig) -> Equivalent | None:
    if model.bias or model.moe.enabled or model.architecture != "transformer":
        return None
    return Equivalent(model.model_copy(update={"bias": True}))


def _with_one_epsilon(model: TransformerConfig) -> Equivalent | None:
    """transformers gives Mamba-2's gated norm the epsilon of the others.

    An RMS norm is unchanged if its input grows by c and its epsilon by c², so scaling the residual
    stream moves the outer epsilon to the inner one.
    """
    if not isinstance(model, MambaConfig) or model.memory_system != MAMBA2:
        return None
    growth = math.sqrt(model.mamba.norm_eps / model.norm_eps)
    if growth == 1 or model.qk_norm or model.norm_placement != "pre":
        return None

    def factor(name: str, weight: Weight) -> float:
        if name == "final_norm.gain" and model.tie_word_embeddings:
            return 1 / growth
        return growth if weight.writes_residual or weight.role == "embedding" else 1

    return Equivalent(model.model_copy(update={"norm_eps": model.mamba.norm_eps}), (factor,))


def _with_shared_expert(model: TransformerConfig) -> Equivalent | None:
    if not model.moe.enabled or model.moe.shared_intermediate_size:
        return None
    return Equivalent(_moe(model, shared_intermediate_size=model.expert_size, gate_shared=False))


def _gated(model: TransformerConfig) -> Equivalent | None:
    """A gate of zeros halves the shared expert's output."""
    moe = model.moe
    if not (moe.enabled and moe.shared_intermediate_size) or moe.gate_shared:
        return None

    def factor(name: str, _: Weight) -> float:
        return 2 if name.endswith(".shared.down.kernel") else 1

    return Equivalent(_moe(model, gate_shared=True), (factor,))


def _with_choice_bias(model: TransformerConfig) -> Equivalent | None:
    needs_one = model.moe.enabled and model.moe.scoring == "sigmoid" and not model.moe.choice_bias
    return Equivalent(_moe(model, choice_bias=True)) if needs_one else None


def _moe(model: TransformerConfig, **keys: Any) -> TransformerConfig:
    return model.model_copy(update={"moe": model.moe.model_copy(update=keys)})
