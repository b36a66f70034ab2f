"""A run's checkpoint as a folder that is ready to serve."""

import logging
import os
from typing import Literal

from ultrajax.errors import InputError
from ultrajax.files import new_folder
from ultrajax.inference.huggingface.layouts import layout_for_export
from ultrajax.inference.huggingface.tokenizer_files import (
    export_tokenizer,
    unfit_model_types,
    write_table,
)
from ultrajax.inference.huggingface.weight_files import write_weights
from ultrajax.inference.trained import load_run
from ultrajax.model_files import CONFIG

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
        model = load_run(run, step, precision="float32", ema=ema)
        config, tokenizer = model.config, model.tokenizer
        unfit = unfit_model_types(tokenizer)
        longest = config.training.longest_row(model.step)
        layout = layout_for_export(model.blueprint, longest, avoid=unfit)
        context = model.blueprint.max_positions or layout.settings.get("max_position_embeddings")
        ids = export_tokenizer(tokenizer, config.generation, context, folder)
        dtypes = {"dtype": dtype, "torch_dtype": dtype}  # as transformers 5 and 4 spell it
        write_table(folder / CONFIG, layout.settings | ids | dtypes)
        write_weights(folder, layout.tensors, layout.converted(model.params), dtype)
    kind = layout.settings["model_type"]
    logger.info('Step %d is exported to %s, as model_type "%s".', model.step, output_dir, kind)
