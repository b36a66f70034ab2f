"""A Hugging Face model as a run directory at step 0."""

import contextlib
import logging
import os
from typing import Any

import numpy as np
from etils import epath

from ultrajax.config.loading import revised
from ultrajax.data.tokenizers import Tokenizer
from ultrajax.errors import InputError
from ultrajax.files import new_folder
from ultrajax.inference.huggingface.layouts import layout_for_import
from ultrajax.inference.huggingface.packing import Packing
from ultrajax.inference.huggingface.tokenizer_files import import_tokenizer, sampling_keys
from ultrajax.inference.huggingface.weight_files import read_weights
from ultrajax.model_files import CONFIG, ModelFiles
from ultrajax.runs import layout
from ultrajax.runs.checkpoints import Checkpoints
from ultrajax.runs.files import absolute, write_json

logger = logging.getLogger(__name__)


def import_model(source: str | os.PathLike[str], output_dir: str | os.PathLike[str]) -> None:
    """Makes a run in a new or empty folder from a Hub model's id or a folder of its files.

    The config and the tokenizer are checked before any weight is fetched.
    """
    files = ModelFiles(source)
    with new_folder(output_dir, "output_dir") as folder:
        settings = files.table(CONFIG)
        if not settings:
            raise InputError(f"{files.name} has no {CONFIG}, or there is no such model.")
        model = layout_for_import(settings, f"{CONFIG} of {files.name}")
        blueprint, run = model.blueprint, epath.Path(folder)
        tokenizer = import_tokenizer(files, blueprint.vocab_size)
        tokenizer.save(run / layout.TOKENIZER)
        section = {
            "dataset": {"tokenizer": _section(tokenizer, output_dir)},
            "generation": sampling_keys(tokenizer.extras.generation),
        }
        write_json(run / layout.CONFIG, revised(model.config, section).to_dict())

        logger.info("Reading %s parameters from %s.", f"{blueprint.parameter_count:,}", files.name)
        packing = Packing(blueprint)
        params = packing.unpacked(read_weights(files, model.tensors, packing.weights()))
        if spoiled := [name for name, values in params.items() if not np.isfinite(values).all()]:
            raise InputError(f"{files.name} has weights that are not finite: {', '.join(spoiled)}.")
        arrays: dict[str, Any] = {f"params/{name}": values for name, values in params.items()}
        with contextlib.closing(Checkpoints(run / layout.CHECKPOINTS, keep=1)) as checkpoints:
            checkpoints.save(0, arrays, meta={})
        info = {
            "format_version": layout.FORMAT_VERSION,
            "imported_from": str(files.folder.resolve()) if files.folder else files.name,
            # No dataset has this fingerprint, so no trainer can take the run for one to resume.
            "identity": {
                "tokenizer": tokenizer.fingerprint,
                "data": "imported",
                "rows_per_step": 1,
            },
            "parameters": blueprint.parameter_count,
            "vocab_size": blueprint.vocab_size,
        }
        write_json(run / layout.INFO, info)
    logger.info(
        "Imported into %s. To train on, set training.init_checkpoint_path to it.", output_dir
    )


def _section(tokenizer: Tokenizer, run: str | os.PathLike[str]) -> dict[str, Any]:
    """The `dataset.tokenizer` table that gives this tokenizer again."""
    if tokenizer.is_textual:
        return {"type": "run", "path": str(absolute(run))}
    keys = ("vocab_size", "bos_id", "eos_id", "pad_id", "unk_id")
    return {"type": "pretokenized"} | {key: getattr(tokenizer, key) for key in keys}
