"""The one block of transformers, Mamba and hybrids: a mixer, then a feed-forward layer."""

import inspect
import json
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax import registry
from ultrajax.errors import InputError
from ultrajax.models.base import Layer
from ultrajax.models.context import Aux, Context
from ultrajax.models.gated_delta import GatedDelta
from ultrajax.models.mamba.build import build_mamba
from ultrajax.models.mixer import Mixer
from ultrajax.models.norm import Norm, add_residual, scaled
from ultrajax.models.spec import (
    AttentionSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LayerSpec,
    MambaSpec,
    MixerSpec,
    PluginSpec,
)
from ultrajax.models.transformer.experts import Experts
from ultrajax.models.transformer.feed_forward import FeedForward
from ultrajax.models.transformer.latent_attention import build_attention
from ultrajax.models.transformer.routed import RoutedBlock

registry.register("mixer", AttentionSpec.name)(build_attention)
registry.register("mixer", MambaSpec.name)(build_mamba)
registry.register("mixer", GatedDeltaSpec.name)(GatedDelta)


def build_layer(width: int, spec: LayerSpec) -> Layer:
    block = Block(width, spec)
    return RoutedBlock(width, spec.skip, spec.norm.eps, block) if spec.skip else block


class Block(Layer):
    """Either branch may be absent. Its state is the mixer's."""

    def __init__(self, width: int, spec: LayerSpec) -> None:
        self.dropout, self.residual_scale = spec.dropout, spec.residual_scale

        def norms(branch: object) -> list[Norm | None]:
            wanted = spec.pre_norm, spec.post_norm
            return [Norm(width, spec.norm) if branch and one else None for one in wanted]

        self.mixer_names: tuple[str, ...] = ()
        mixer_norm, self.mixer_post_norm = norms(spec.mixer)
        if spec.mixer:
            mixer = _build_mixer(width, spec.mixer)
            self.mixer_names = mixer.stored_names
            for name, module in zip(self.mixer_names, (mixer_norm, mixer), strict=True):
                setattr(self, name, module)
        dense_or_experts: Any = (
            Experts if isinstance(spec.feed_forward, ExpertsSpec) else FeedForward
        )
        self.feed_forward_norm, self.feed_forward_post_norm = norms(spec.feed_forward)
        self.feed_forward = spec.feed_forward and dense_or_experts(width, spec.feed_forward)

    def __call__(self, x: jax.Array, state: Any, ctx: Context) -> tuple[jax.Array, Any, Aux]:
        aux: Aux = {}
        if mixer := self._mixer():
            normed, x = _branch_input(x, getattr(self, self.mixer_names[0]))
            mixed, state = mixer.mixed(normed, state, ctx)
            x = self._add(x, mixed, self.mixer_post_norm, ctx, site=1)
        if self.feed_forward:
            normed, x = _branch_input(x, self.feed_forward_norm)
            fed, aux = self.feed_forward(normed, ctx)
            x = self._add(x, fed, self.feed_forward_post_norm, ctx, site=2)
        return x, state, aux

    def _add(
        self, x: jax.Array, branch: jax.Array, norm: Norm | None, ctx: Context, site: int
    ) -> jax.Array:
        branch = scaled(norm(branch) if norm else branch, self.residual_scale)
        return add_residual(x, ctx.dropout(branch, self.dropout, site))

    def _mixer(self) -> Mixer | None:
        return getattr(self, self.mixer_names[1]) if self.mixer_names else None

    def init_state(self, rows: int, capacity: int, dtype: jnp.dtype) -> Any:
        return mixer.init_state(rows, capacity, dtype) if (mixer := self._mixer()) else ()

    def state_axes(self) -> Any:
        return mixer.state_axes() if (mixer := self._mixer()) else ()

    def flops_per_token(self, block_size: int) -> float:
        mixing = mixer.flops_per_token(block_size) if (mixer := self._mixer()) else 0
        return mixing + (self.feed_forward.flops_per_token() if self.feed_forward else 0)


def _branch_input(x: jax.Array, norm: Norm | None) -> tuple[jax.Array, jax.Array]:
    """And the residual stream to go on with."""
    return norm.with_residual(x) if norm else (x, x)


def _build_mixer(width: int, spec: MixerSpec) -> Mixer:
    build = registry.lookup("mixer", spec.name)
    if not isinstance(spec, PluginSpec):
        return build(width, spec)
    options = json.loads(spec.options)
    try:
        # A module's metaclass hides its constructor's signature.
        inspect.signature(build.__init__).bind(None, width, **options)
    except TypeError as error:
        raise InputError(
            f"model.layers: the options of the mixer {spec.name!r}: {error}."
        ) from None
    return build(width, **options)
