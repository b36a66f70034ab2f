"""The weights that a run starts from: a checkpoint's, mixed with a reference by `init_transfer`."""

import contextlib
import dataclasses
import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ultrajax.config import Config
from ultrajax.config.transfer import PREFIX, InitTransferConfig
from ultrajax.data.tokenizers import Tokenizer, load_tokenizer
from ultrajax.errors import InputError, UltrajaxError, failure
from ultrajax.inference.huggingface import as_run
from ultrajax.inference.merging import stored_lora
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.weights import Params, Weight
from ultrajax.runs.checkpoints import stored_shapes
from ultrajax.runs.launch import CheckpointRef, Launch, find_checkpoint
from ultrajax.runs.layout import tokenizer_dir
from ultrajax.training.initial_weights import read_weights
from ultrajax.training.program import Program

logger = logging.getLogger(__name__)

_DRAGON_CORE = ("shared_lowrank_encoder", "shared_lowrank_decoder", "normalization", "mamba")
_INTERFACE_KEYS = (
    "preserve_interface_input_embedding",
    "preserve_interface_output_head",
    "interface_output_head_blend_alpha",
)


def with_imported_weights(launch: Launch, config: Config) -> Launch:
    """Fills in `init` where `training.init_checkpoint_path` is a Hub id or a model's folder."""
    source, epoch = config.training.init_checkpoint_path, config.training.init_checkpoint_epoch
    if source is None or launch.init or launch.resume:
        return launch
    try:
        return dataclasses.replace(launch, init=find_checkpoint(as_run(source), epoch=epoch))
    except UltrajaxError as error:
        raise failure(f"training.init_checkpoint_path: {error}", error) from error


class Transfer:
    def __init__(
        self,
        program: Program,
        init: CheckpointRef,
        tokenizer: Tokenizer,
        locks: contextlib.ExitStack | None = None,
    ) -> None:
        """Reads no array yet. Raises InputError if a checkpoint's tokenizer does not suit."""
        self._program = program
        self._keys = keys = program.config.training.init_transfer
        self._init = init
        self._interface = _find_interface(keys, locks)
        self._loads_tables = not keys.new_vocabulary and _has_tokenizer(init, tokenizer)
        if not (self._loads_tables or keys.new_vocabulary or self._interface):
            raise InputError(
                f"training.init_checkpoint_path: {_other_tokenizer(init)} To keep the rest, and "
                f"begin with a new embedding and head, set {PREFIX}new_vocabulary = true."
            )
        self._interface_fits = bool(self._interface and _has_tokenizer(self._interface, tokenizer))
        needing = [PREFIX + key for key in keys.given() if key in _INTERFACE_KEYS]
        if self._interface and needing and not self._interface_fits:
            raise InputError(f"{' and '.join(needing)}: {_other_tokenizer(self._interface)}")

    def weights(self) -> Params:
        init, keys, blueprint = self._init, self._keys, self._program.blueprint
        logger.info("Starting from the weights of %s at step %d.", init.run, init.step)
        loaded = self._load(init, self._loads_tables)
        if unused := _unused_weights(init, blueprint):
            logger.warning("This model has no place for its %s.", ", ".join(unused))
        if not keys.given():
            return loaded
        if not self._loads_tables:
            logger.info("Its embedding and head are left out.")
        if keys.fresh_top_layers and blueprint.config.architecture == "dragon":
            logger.info(
                "A Dragon's layers share their weights, so %sfresh_top_layers renews the last %d "
                "heads of both encoders.",
                PREFIX,
                min(keys.fresh_top_layers, blueprint.config.n_head),
            )
        fresh = reference = self._program.init_state().params
        if self._interface:
            reference = fresh | self._load(self._interface, self._interface_fits)
        return jax.jit(functools.partial(transferred, keys, blueprint))(fresh | loaded, reference)

    def _load(self, checkpoint: CheckpointRef, with_tables: bool) -> Params:
        shapes: dict[str, Any] = self._program.state_shapes().params
        blueprint = self._program.blueprint
        weights = blueprint.declared
        names = [name for name in weights if with_tables or "vocab" not in weights[name].axes]
        return read_weights(checkpoint, blueprint, names, shapes)


def transferred(
    keys: InitTransferConfig, blueprint: Blueprint, loaded: Params, reference: Params
) -> Params:
    mixed = {}
    for name, weight in blueprint.weights.items():
        values = loaded[name]
        if (
            keys.match_fresh_rms
            and _is_core(blueprint, weight)
            and (weight.trained or weight.frozen)
        ):
            values = _with_rms_of(reference[name], values, per_layer=bool(weight.layers))
        # Every later step blends with the same reference, so their shares multiply.
        of_all = _table_share(keys, weight) * _backbone_share(keys, blueprint, name)
        share = np.asarray(of_all * _kept_layers(keys, blueprint, weight), np.float32)
        blend = share * values + (1 - share) * reference[name]
        mixed[name] = jnp.where(share == 0, reference[name], blend).astype(values.dtype)
    return mixed


def _is_core(blueprint: Blueprint, weight: Weight) -> bool:
    if blueprint.config.architecture == "dragon":
        return weight.group in _DRAGON_CORE
    return bool(weight.layers)


def _table_share(keys: InitTransferConfig, weight: Weight) -> float:
    """The checkpoint's share of an embedding or a head."""
    if weight.group == "embedding":
        return 1 - keys.preserve_interface_input_embedding
    if weight.group == "output_head":
        return 1 - (keys.interface_output_head_blend_alpha or keys.preserve_interface_output_head)
    return 1


def _backbone_share(keys: InitTransferConfig, blueprint: Blueprint, name: str) -> float:
    weight = blueprint.weights[name]
    shares = [keys.backbone_blend_alpha] if _is_core(blueprint, weight) else []
    if weight.writes_residual:
        shares.append(0 if keys.preserve_fresh_decoder else keys.decoder_blend_alpha)
    if weight.group == "normalization":
        shares.append(0 if keys.preserve_fresh_norm else keys.norm_blend_alpha)
    return float(np.prod([share for share in shares if share is not None]))


def _kept_layers(keys: InitTransferConfig, blueprint: Blueprint, weight: Weight) -> np.ndarray:
    """False along the weight's first axis where `fresh_top_layers` takes the reference."""
    renewed = keys.fresh_top_layers or 0
    kept = np.ones(1, bool)
    if weight.layers:
        kept = np.array(weight.layers) < blueprint.config.n_layer - renewed
    elif weight.group == "shared_lowrank_encoder":
        kept = np.arange(weight.shape[0]) < weight.shape[0] - renewed
    return kept.reshape(weight.shape and (-1, *[1] * (len(weight.shape) - 1)))


def _with_rms_of(reference: jax.Array, values: jax.Array, per_layer: bool) -> jax.Array:
    axes = tuple(range(per_layer, values.ndim))
    wanted, found = (jnp.sqrt(jnp.square(x).mean(axes, keepdims=True)) for x in (reference, values))
    usable = (found > 1e-8) & jnp.isfinite(found) & jnp.isfinite(wanted)
    return values * jnp.where(usable, wanted / found, 1)


def _unused_weights(checkpoint: CheckpointRef, blueprint: Blueprint) -> list[str]:
    stored = (name.partition("/") for name in stored_shapes(checkpoint))
    lora = stored_lora(checkpoint)
    names = lora.declared if lora else [name for kind, _, name in stored if kind == "params"]
    return [name for name in names if name not in blueprint.declared]


def _find_interface(
    keys: InitTransferConfig, locks: contextlib.ExitStack | None
) -> CheckpointRef | None:
    path, epoch = keys.interface_checkpoint_path, keys.interface_checkpoint_epoch
    try:
        return find_checkpoint(as_run(path), epoch=epoch, locks=locks) if path else None
    except (InputError, OSError) as error:
        raise failure(f"{PREFIX}interface_checkpoint_path: {error}", error) from error


def _has_tokenizer(checkpoint: CheckpointRef, tokenizer: Tokenizer) -> bool:
    return load_tokenizer(tokenizer_dir(checkpoint.run)).fingerprint == tokenizer.fingerprint


def _other_tokenizer(checkpoint: CheckpointRef) -> str:
    return (
        f"the weights in {checkpoint.run} were trained with another tokenizer than "
        "dataset.tokenizer gives, so their token ids mean other things."
    )
