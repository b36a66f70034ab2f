"""A run's checkpoint as a folder that is ready to serve."""

import functools
import logging
import os
from pathlib import Path
from typing import Literal

from ultrajax.data.tokenizers import load_tokenizer
from ultrajax.errors import InputError
from ultrajax.files import new_folder
from ultrajax.inference.huggingface.layouts import layout_for_export
from ultrajax.inference.huggingface.tokenizer_files import (
    export_tokenizer,
    unfit_model_types,
    write_table,
)
from ultrajax.inference.huggingface.weight_files import write_weights
from ultrajax.inference.loading import stored_names
from ultrajax.model_files import CONFIG
from ultrajax.models.blueprint import Blueprint
from ultrajax.runs.checkpoints import require_shapes
from ultrajax.runs.directory import tokenizer_dir
from ultrajax.runs.layout import read_config, read_info
from ultrajax.runs.lookup import CheckpointRef, read_checkpoint
from ultrajax.runs.slices import stored_arrays

logger = logging.getLogger(__name__)


def export_model(
    run: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    step: int | Literal["best"] | None = None,
    dtype: Literal["float32", "bfloat16"] = "float32",
    ema: bool = False,
) -> None:
    """Writes safetensors, config and tokenizer into a new or empty folder, whole or not at all."""
    if dtype not in ("float32", "bfloat16"):
        raise InputError(f'dtype = {dtype!r}: expected "float32" or "bfloat16".')
    with new_folder(output_dir, "output_dir") as folder:
        step, kind = read_checkpoint(functools.partial(_export, folder, dtype, ema), run, step)
    logger.info('Step %d is exported to %s, as model_type "%s".', step, output_dir, kind)


def _export(folder: Path, dtype: str, ema: bool, checkpoint: CheckpointRef) -> tuple[int, str]:
    """Returns the step and the `model_type`."""
    config, tokenizer = read_config(checkpoint.run), load_tokenizer(tokenizer_dir(checkpoint.run))
    blueprint = Blueprint(config.model, read_info(checkpoint.run)["vocab_size"]).for_inference()
    longest = config.training.longest_row(checkpoint.step)
    origin = tokenizer.extras.model_type
    layout = layout_for_export(blueprint, longest, unfit_model_types(tokenizer), prefer=origin)
    context = blueprint.max_positions or layout.settings.get("max_position_embeddings")
    ids = export_tokenizer(tokenizer, config.generation, context, folder)
    dtypes = {"dtype": dtype, "torch_dtype": dtype}  # as transformers 5 and 4 spell it
    write_table(folder / CONFIG, layout.settings | ids | dtypes)
    names = stored_names(checkpoint, blueprint.weights, ema)
    require_shapes(checkpoint, {names[name]: one for name, one in blueprint.shapes().items()})
    with stored_arrays(checkpoint, names) as params:
        write_weights(
            folder, layout.tensors, lambda name: layout.converted(params, name, dtype), dtype
        )
    return checkpoint.step, layout.settings["model_type"]
