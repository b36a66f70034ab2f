"""A run's checkpoint as a folder that is ready to serve."""

import functools
import logging
import os
from pathlib import Path
from typing import Literal

from ultrajax.data.tokenizers import load_tokenizer
from ultrajax.errors import InputError
from ultrajax.files import new_folder
from ultrajax.inference.huggingface.adapter_export import write_adapter
from ultrajax.inference.huggingface.layouts import layout_for_export
from ultrajax.inference.huggingface.tokenizer_files import (
    export_tokenizer,
    unfit_model_types,
    write_table,
)
from ultrajax.inference.huggingface.weight_files import write_weights
from ultrajax.inference.loading import stored_names
from ultrajax.inference.merging import Merged
from ultrajax.model_files import ADAPTER_CONFIG, CONFIG
from ultrajax.models.blueprint import Blueprint
from ultrajax.runs.checkpoints import require_shapes
from ultrajax.runs.layout import read_config, read_info, tokenizer_dir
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
    adapter: bool = False,
) -> None:
    """Writes safetensors, config and tokenizer into a new or empty folder, whole or not at all.

    The adapters of `model.lora` are added into the weights. `adapter` writes them alone, for PEFT.
    """
    if dtype not in ("float32", "bfloat16"):
        raise InputError(f'dtype = {dtype!r}: expected "float32" or "bfloat16".')
    with new_folder(output_dir, "output_dir") as folder:
        export = functools.partial(_export, folder, dtype, ema, adapter)
        step, kind = read_checkpoint(export, run, step)
    form = "an adapter for model_type" if adapter else "model_type"
    logger.info('Step %d is exported to %s, as %s "%s".', step, output_dir, form, kind)


def _export(
    folder: Path, dtype: str, ema: bool, adapter: bool, checkpoint: CheckpointRef
) -> tuple[int, str]:
    """Returns the step and the `model_type`."""
    config, tokenizer = read_config(checkpoint.run), load_tokenizer(tokenizer_dir(checkpoint.run))
    info = read_info(checkpoint.run)
    stored = Blueprint(config.model, info["vocab_size"])
    lora, plain = stored.lora, config.model.model_copy(update={"lora": None})
    if adapter and lora is None:
        raise InputError(f"{checkpoint.run} has no adapter: it was trained without model.lora.")
    blueprint = Blueprint(plain, info["vocab_size"]).for_inference()
    longest = config.training.longest_row(checkpoint.step)
    origin = tokenizer.extras.model_type
    layout = layout_for_export(blueprint, longest, unfit_model_types(tokenizer), prefer=origin)
    context = blueprint.max_positions or layout.settings.get("max_position_embeddings")
    ids = export_tokenizer(tokenizer, config.generation, context, folder)
    names = stored_names(checkpoint, stored.weights, ema)
    require_shapes(checkpoint, {names[name]: one for name, one in stored.shapes().items()})
    with stored_arrays(checkpoint, names) as arrays:
        if adapter and lora:
            base = info.get("base_model")
            settings = write_adapter(folder, lora, layout, arrays, dtype, origin if base else None)
            write_table(folder / ADAPTER_CONFIG, settings | {"base_model_name_or_path": base})
            if base is None:
                logger.info("The adapter names no base: export the run that gave its base weights.")
        else:
            params = Merged(lora, arrays, dtype) if lora else arrays
            converted = functools.partial(layout.converted, params, dtype=dtype)
            write_weights(folder, layout.tensors, converted, dtype)
            dtypes = {"dtype": dtype, "torch_dtype": dtype}  # as transformers 5 and 4 spell it
            write_table(folder / CONFIG, layout.settings | ids | dtypes)
    return checkpoint.step, layout.settings["model_type"]
