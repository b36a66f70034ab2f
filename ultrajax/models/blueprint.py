"""A model without its arrays. Parameters travel apart from it, as a flat dict of dotted names."""

import collections
import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ultrajax.config.dragon import DragonConfig
from ultrajax.config.dragon_low_bit import RhoConfig
from ultrajax.config.model import ModelConfig, width_ratio
from ultrajax.errors import InputError
from ultrajax.models.base import LanguageModel
from ultrajax.models.context import Carry
from ultrajax.models.decoder import Decoder
from ultrajax.models.dragon.model import Dragon
from ultrajax.models.from_config import model_spec
from ultrajax.models.frozen import freeze, matching
from ultrajax.models.lora import Lora, factor_names
from ultrajax.models.mixer import Mixer
from ultrajax.models.mup import with_scaled_init
from ultrajax.models.weights import Params, Weight
from ultrajax_kernels.dropout import fold

# Unrolled layers are faster on a GPU, but their compile time grows with depth.
_MOST_LAYERS_UNROLLED = 48


class Blueprint:
    """`declared` are the weights that the layers see, and `weights` the arrays that hold them.

    Their names differ only under `model.lora`.
    """

    def __init__(
        self,
        config: ModelConfig,
        vocab_size: int,
        frozen: Sequence[str] = (),
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        """`frozen` are the patterns of `training.frozen`. Frozen matrices are held in `dtype`."""
        self.config = config
        self.vocab_size = vocab_size
        model = (
            Dragon(config, vocab_size)
            if config.architecture == "dragon"
            else Decoder(model_spec(config, vocab_size))
        )
        if config.mup_base_width:
            model = with_scaled_init(model, width_ratio(config))
        self.max_positions = model.max_positions
        self._structure: Any
        leaves, self._structure = jax.tree.flatten_with_path(model)
        # The last key of a path is that of nnx.Param's own value.
        self.declared: dict[str, Weight] = {
            jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf
            for path, leaf in leaves
        }
        backend = "auto" if config.fused_kernels else "xla"
        lora = config.lora
        self.lora = Lora(lora, self.declared, jnp.dtype(dtype), backend) if lora else None
        self.weights = dict(self.lora.weights if self.lora else self.declared)
        for name in matching(frozen, self.weights, "training.frozen"):
            self.weights[name] = freeze(self.weights[name], jnp.dtype(dtype))
        if not self.parameter_count:
            raise InputError("training.frozen leaves no weight to train.")

    @property
    def parameter_count(self) -> int:
        return sum(weight.size for weight in self.weights.values() if weight.trained)

    @property
    def layer_size(self) -> int:
        """The weights in one layer of each stack."""
        return sum(one.size // len(one.layers) for one in self.weights.values() if one.layers)

    @property
    def frozen_bytes(self) -> int:
        return sum(one.size * one.dtype.itemsize for one in self.weights.values() if one.frozen)

    def unfrozen(self, by_name: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of the weights that get a gradient."""
        return {name: value for name, value in by_name.items() if not self.weights[name].frozen}

    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: weight.stored_like for name, weight in self.weights.items()}

    def init(self, seed: jax.Array) -> Params:
        """seed: uint32[2]. A weight draws from it and its own name, so options disturb no other."""

        def draw(name: str, weight: Weight) -> jax.Array:
            return weight.init(fold(zlib.crc32(name.encode()), seed[0], seed[1]), weight.shape)

        coded: Params = {}
        if self.lora:
            for name in self.lora.block_axes:
                coded |= self.lora.quantised(name, draw(name, self.declared[name]))
        return {
            name: weight.pad(coded[name] if name in coded else draw(name, weight)).astype(
                weight.dtype
            )
            for name, weight in self.weights.items()
        }

    def bind(self, params: Mapping[str, jax.Array]) -> LanguageModel:
        lora = self.lora
        leaves = (lora.matrix(name, params) if lora else params[name] for name in self.declared)
        return self._structure.unflatten(leaves)

    def without_adapters(self, params: Params) -> Params:
        """The base model under `model.lora`, with the same names and the same frozen arrays."""
        return self.lora.switched_off(params) if self.lora else params

    def folded(self, params: Params) -> Params:
        """For many passes with the same weights: the adapters are added in once, into a copy."""
        params = dict(params)
        if self.lora:
            self.lora.fold(params)
        return params

    def init_carry(self, rows: int, capacity: int, dtype: jnp.dtype) -> Carry:
        return self._structure.unflatten(self.declared.values()).init_carry(rows, capacity, dtype)

    def flops_per_token(self, block_size: int) -> float:
        """Of a training step. A frozen matrix lacks one of its three products."""
        model = self._structure.unflatten(self.declared.values())
        flops = model.flops_per_token(block_size)
        head = "output" if "output" in self.declared else "embedding"
        for name, weight in self.declared.items():
            is_frozen = self.lora or self.weights[name].frozen
            is_dense = weight.role == "projection" and len(weight.shape) - bool(weight.layers) == 2
            if is_frozen and (is_dense or name == head):
                flops -= 2 * weight.size
            if is_dense and self.lora and name in self.lora.targets:
                flops += 6 * sum(self.weights[part].size for part in factor_names(name))
        return flops

    @functools.cached_property
    def mixers(self) -> list[Mixer]:
        """Those of all layers, without arrays."""
        model = self._structure.unflatten(self.declared.values())
        layers = [model.layer(index) for index in range(model.n_layer)]
        parts = jax.tree.leaves(layers, is_leaf=lambda node: isinstance(node, Mixer))
        return [part for part in parts if isinstance(part, Mixer)]

    def scan_flops_per_token(self) -> dict[str, float]:
        """Of the layers' recurrences in the forward pass, by op."""
        total: dict[str, float] = collections.defaultdict(float)
        for mixer in self.mixers:
            for op, flops in mixer.scan_flops_per_token().items():
                total[op] += flops
        return total

    def layer_flops_per_token(self, block_size: int) -> float:
        """Of the layers' forward pass, which full recomputation runs again."""
        model = self._structure.unflatten(self.declared.values())
        return model.flops_per_token(block_size) / 3 - 2 * model.vocab_size * model.width

    def for_inference(self) -> "Blueprint":
        """Without the choices that hold for training alone.

        A kernel named for it may not fit this device or text. And a state that is rounded between
        calls would make a text depend on how its prompt was cut into chunks.
        """
        kernels = self.config.kernels
        freed = {op: "auto" for op, backend in kernels if backend in ("pallas", "cudnn")}
        changes: dict[str, Any] = {"kernels": kernels.model_copy(update=freed)}
        if isinstance(self.config, DragonConfig):
            changes["rho"] = RhoConfig()
        config = self.config.model_copy(update=changes)
        return self if config == self.config else Blueprint(config, self.vocab_size)

    def scans_layers(self, platform: str) -> bool:
        if self.config.scan_layers != "auto":
            return bool(self.config.scan_layers)
        # Only a loop keeps XLA from decoding many layers ahead, or from copying their codes.
        return platform == "tpu" or self.config.n_layer > _MOST_LAYERS_UNROLLED or self.is_quantised

    @property
    def is_quantised(self) -> bool:
        return bool(self.lora and self.lora.block_axes)
