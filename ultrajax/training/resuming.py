"""Takes a run up from its checkpoint: its rows per step, its tokenizer and its state."""

import logging
import os

import jax.numpy as jnp
from etils import epath

from ultrajax.config import Config
from ultrajax.config.inherited import run_around
from ultrajax.config.tokenizer import TokenizerConfig
from ultrajax.data.tokenizers import Tokenizer, load_tokenizer
from ultrajax.runs.checkpoints import restore
from ultrajax.runs.launch import CheckpointRef
from ultrajax.runs.layout import AVERAGE, read_config, read_info, tokenizer_dir
from ultrajax.runs.migrations import first_format
from ultrajax.training.batch_split import with_training
from ultrajax.training.state import TrainState, from_arrays, to_arrays

logger = logging.getLogger(__name__)


def with_rows_of_run(config: Config, checkpoint: CheckpointRef) -> Config:
    """A run that began before presets had `rows_per_step` continues under its own command."""
    ours, stored = config.training, read_config(checkpoint.run).training
    sizes = [(one.batch_size, one.gradient_accumulation_steps) for one in (ours, stored)]
    info = read_info(checkpoint.run)
    if first_format(info) > 1 or stored.rows_per_step or sizes[0] != sizes[1]:
        return config
    rows = info.get("identity", {}).get("rows_per_step")
    if ours.rows_per_step in (None, rows):
        return config
    message = "The run keeps its %s rows per step, in place of training.rows_per_step = %d."
    logger.warning(message, rows, ours.rows_per_step)
    return with_training(config, rows_per_step=None)


def fitted_tokenizer(config: Config, run: epath.Path | None) -> Tokenizer | None:
    """The run's own, where the config could not give it again.

    Its base may be gone. The files of a format-1 run may now be read otherwise, and fit another.
    """
    keys = config.dataset.tokenizer
    if run is not None and _is_from_lost_folder(keys):
        return load_tokenizer(tokenizer_dir(run))
    is_fitted = keys.type in ("char", "rust_bpe") and config.dataset.type != "dummy"
    if run is None or not is_fitted or keys.vocab_path:
        return None
    return load_tokenizer(tokenizer_dir(run)) if first_format(read_info(run)) == 1 else None


def _is_from_lost_folder(keys: TokenizerConfig) -> bool:
    if keys.type == "run":
        return run_around(keys.path) is None
    return keys.type == "hugging_face" and os.path.isabs(keys.name) and not os.path.isdir(keys.name)


def restored(checkpoint: CheckpointRef, like: TrainState) -> TrainState:
    """A resume may change the optimiser, moving weights between AdamW and Muon, or add an EMA."""
    wanted = to_arrays(like)
    moments = [name for name in wanted if name.startswith(("optimizer/adam/", "optimizer/muon"))]
    average = [name for name in wanted if name.startswith(AVERAGE)]
    arrays = restore(checkpoint, wanted, optional=moments + average)
    new = [name for name in moments if name not in arrays]
    if any(name.startswith("optimizer/adam/") for name in new):
        # One count corrects the bias of all Adam's moments, so all begin again with it.
        logger.info("Some weights have moved to AdamW, whose moments and count start at zero.")
        new += [name for name in moments if name.startswith("optimizer/adam/")]
    elif new:
        logger.info("Some weights have moved to Muon; their momentum starts at zero.")
    for name in (name for name in average if name not in arrays):  # It begins at this step.
        weight = name.removeprefix(AVERAGE)
        if weight in arrays:
            arrays[name] = jnp.array(arrays[weight], wanted[name].dtype)
        else:
            new.append(name)
    for name in new:
        shape = wanted[name]
        arrays[name] = jnp.zeros(shape.shape, shape.dtype, device=shape.sharding)
    return from_arrays(arrays, like)
