"""A decoder as plain data: one spec for each layer.

`from_config.py` writes these, and `decoder.py` builds a model from them. So a family of models
is a choice of specs, and the modules know no family. A `backend` is one of the kernels' names.
"""

from dataclasses import dataclass
from typing import ClassVar

from ultrajax.config.gated_delta import GatedDeltaConfig
from ultrajax.config.mamba_mixer import MemorySystem, MixerConfig
from ultrajax.config.mla import MlaConfig
from ultrajax.config.rope import RopeScalingConfig
from ultrajax.config.routing import DreConfig, MoeConfig


@dataclass(frozen=True)
class NormSpec:
    eps: float
    center: bool = False  # a layer norm, rather than an RMS norm
    bias: bool = False
    backend: str = "auto"


@dataclass(frozen=True)
class RotarySpec:
    theta: float
    width: int  # how many of a head's first elements are rotated
    scaling: RopeScalingConfig | None = None


@dataclass(frozen=True)
class AttentionSpec:
    name: ClassVar[str] = "attention"

    heads: int
    kv_heads: int
    head_dim: int
    rotary: RotarySpec | None = None
    window: int | None = None
    qk_norm: NormSpec | None = None
    norms_all_heads: bool = False  # `qk_norm` spans a whole projection, rather than each head
    scale: float | None = None
    gated: bool = False
    value_rows: int = 0  # of a value embedding: the vocabulary's size, or 0 for none
    latent: MlaConfig | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    dropout: float = 0.0
    backend: str = "auto"


@dataclass(frozen=True)
class MambaSpec:
    name: ClassVar[str] = "mamba"

    version: MemorySystem
    config: MixerConfig
    axis: str | None = "inner"  # the logical axis of the inner channels and the heads
    backend: str = "auto"
    conv_backend: str = "auto"


@dataclass(frozen=True)
class GatedDeltaSpec:
    name: ClassVar[str] = "gated_delta"

    config: GatedDeltaConfig
    norm_eps: float
    backend: str = "auto"
    conv_backend: str = "auto"


@dataclass(frozen=True)
class PluginSpec:
    """A mixer from the registry."""

    name: str
    options: str  # its constructor's keyword arguments as JSON, since a spec must be hashable


MixerSpec = AttentionSpec | MambaSpec | GatedDeltaSpec | PluginSpec


@dataclass(frozen=True)
class FeedForwardSpec:
    hidden: int
    activation: str
    output_std: float  # of the down projection's initial values
    bias: bool = False
    backend: str = "auto"


@dataclass(frozen=True)
class ExpertsSpec:
    routing: MoeConfig
    expert: FeedForwardSpec
    shared: FeedForwardSpec | None
    expert_layers: int  # in the whole model; the auxiliary losses are means over them
    n_layer: int  # of the whole model, which the experts' loads are indexed by


@dataclass(frozen=True)
class SkipSpec:
    """A router that lets tokens skip the layer."""

    routing: DreConfig
    n_layer: int  # of the whole model, which its statistics are indexed by


@dataclass(frozen=True)
class LayerSpec:
    """A residual branch for the mixer, then one for the feed-forward layer."""

    stack: str
    """Layers of one name are stored together, as `blocks.<stack>.*`, so their weights must have
    the same shapes. They may differ in all else, such as the window."""
    mixer: MixerSpec | None
    feed_forward: FeedForwardSpec | ExpertsSpec | None
    norm: NormSpec
    dropout: float = 0.0
    skip: SkipSpec | None = None
    pre_norm: bool = True  # of each branch's input
    post_norm: bool = False  # of its output
    residual_scale: float = 1.0


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    width: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tied: bool = False  # the head is the embedding
    max_positions: int | None = None  # rows of a learned position table
    dropout: float = 0.0  # of the embeddings
    loss_backend: str = "auto"
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float | None = None
