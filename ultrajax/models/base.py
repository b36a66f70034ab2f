"""The contract between a model and everything that trains, scores or samples it.

Shapes: B rows, T tokens, D model width, V vocabulary, Vp padded vocabulary.
"""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from ultrajax.models import linear
from ultrajax.models.context import Aux, Carry, Context, Mode
from ultrajax_kernels.cross_entropy.call import soft_cap

Activations = Any
"""The pytree that passes from layer to layer. Each model defines its own."""


class Layer(nnx.Module):
    """Maps activations and its own state to new ones."""

    @abc.abstractmethod
    def __call__(self, x: Activations, state: Any, ctx: Context) -> tuple[Activations, Any, Aux]:
        """A state of None means an empty one, and None is then returned."""

    @abc.abstractmethod
    def init_state(self, rows: int, capacity: int, dtype: jnp.dtype) -> Any:
        """Zeros. A state that grows with the text makes room for `capacity` tokens."""

    @abc.abstractmethod
    def state_axes(self) -> Any:
        """The state, with a tuple of logical axes in the place of each leaf; "rows" comes first."""

    @abc.abstractmethod
    def flops_per_token(self, block_size: int) -> float:
        """Of the forward pass. A multiply-add counts 2, and causal products count half."""


class Output(NamedTuple):
    features: jax.Array  # [B, T, D], ready for the head
    carry: Carry | None
    aux: Aux


class LanguageModel(nnx.Module):
    """`embed`, `layers` and `features` are separate so that pipeline stages can each run a part."""

    vocab_size: int
    width: int
    n_layer: int
    loss_backend: str
    max_positions: int | None = None  # set if positions come from a table
    logit_cap: float | None = None

    @abc.abstractmethod
    def embed(self, ctx: Context) -> Activations: ...

    @abc.abstractmethod
    def layers(
        self, x: Activations, states: Sequence[Any], ctx: Context, which: range
    ) -> tuple[Activations, list[Any], Aux]:
        """Runs the consecutive layers `which`; `states` holds one entry for each of them."""

    @abc.abstractmethod
    def features(self, x: Activations) -> jax.Array:
        """[B, T, D]."""

    @abc.abstractmethod
    def head(self) -> nnx.Param:
        """[Vp, D]. Callers use `logits`, `loss` or `token_losses`."""

    @abc.abstractmethod
    def layer(self, index: int) -> Layer:
        """The module that describes layer `index`: its state and its cost."""

    def condensed(self, x: Activations, dtype: jnp.dtype) -> Activations:
        """Shrinks the activations for the next pipeline stage, with any summaries in `dtype`."""
        return x

    def __call__(self, ctx: Context, carry: Carry | None = None) -> Output:
        """The one forward pass. `ctx` must have been made with the same `carry`."""
        states = [None] * self.n_layer if carry is None else carry.layers
        x, states, aux = self.layers(self.embed(ctx), states, ctx, range(self.n_layer))
        after = None if carry is None else ctx.carry_after(tuple(states))
        return Output(self.features(x), after, aux)

    def logits(self, features: jax.Array, mode: Mode) -> jax.Array:
        """[..., D] -> float32[..., V]."""
        products = linear.logits(features, self.head(), mode)[..., : self.vocab_size]
        return soft_cap(products, self.logit_cap)

    def loss(
        self,
        features: jax.Array,
        targets: jax.Array,
        weights: jax.Array,
        mode: Mode,
        temperature: float = 1,
    ) -> jax.Array:
        """The weighted sum of the cross-entropies of features[..., D], a float32 scalar."""
        features, options = self._at_temperature(features, temperature)
        options["backend"] = self.loss_backend
        return linear.cross_entropy(features, self.head(), mode, targets, weights, **options)

    def token_losses(
        self, features: jax.Array, targets: jax.Array, mode: Mode, temperature: float = 1
    ) -> jax.Array:
        """Each target's cross-entropy, float32[...]. `loss` is faster to differentiate."""
        features, options = self._at_temperature(features, temperature)
        return linear.token_losses(features, self.head(), mode, targets, **options)

    def _at_temperature(
        self, features: jax.Array, temperature: float
    ) -> tuple[jax.Array, dict[str, Any]]:
        """The features and the loss's options that give the logits over `temperature`."""
        cap = self.logit_cap and self.logit_cap / temperature
        if temperature != 1:
            features = (features.astype(jnp.float32) / temperature).astype(features.dtype)
        return features, {"vocab_size": self.vocab_size, "cap": cap}

    def init_carry(self, rows: int, capacity: int, dtype: jnp.dtype) -> Carry:
        states = tuple(self.layer(i).init_state(rows, capacity, dtype) for i in range(self.n_layer))
        return Carry(jnp.zeros(rows, jnp.int32), jnp.zeros(rows, jnp.int32), states)

    def flops_per_token(self, block_size: int) -> float:
        """Of a training step: three forward passes, whatever is recomputed."""
        layers = sum(self.layer(i).flops_per_token(block_size) for i in range(self.n_layer))
        return 3 * (layers + 2 * self.vocab_size * self.width)
