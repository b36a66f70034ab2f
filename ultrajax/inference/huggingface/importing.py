"""A Hugging Face model as a run directory at step 0."""

import hashlib
import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from ultrajax.config.huggingface.reading import names_model, settings_of
from ultrajax.config.loading import revised
from ultrajax.data.tokenizers import Tokenizer
from ultrajax.errors import InputError, UltrajaxError, failure
from ultrajax.files import locked, new_folder
from ultrajax.inference.huggingface.adapter_import import Adapter
from ultrajax.inference.huggingface.layouts import Imported, layout_for_import
from ultrajax.inference.huggingface.packing import Arrays, Packing
from ultrajax.inference.huggingface.tokenizer_files import import_tokenizer, sampling_keys
from ultrajax.inference.huggingface.weight_files import WeightFiles
from ultrajax.model_files import CONFIG, ModelFiles
from ultrajax.runs import layout
from ultrajax.runs.files import absolute, write_json
from ultrajax.runs.slices import new_checkpoint
from ultrajax.user_cache import user_cache

logger = logging.getLogger(__name__)


def import_model(
    source: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    base: str | os.PathLike[str] | None = None,
) -> None:
    """Makes a run in a new or empty folder from a Hub model's id or a folder of its files.

    The config and the tokenizer are checked before any weight is fetched. `source` may be an
    adapter in PEFT's layout, and `base` then replaces the model that it names.
    """
    given = ModelFiles(source)
    is_adapter = base or given.has_adapter()
    adapter = Adapter(given, os.fspath(base) if base else None) if is_adapter else None
    files = adapter.base if adapter else given
    with new_folder(output_dir, "output_dir") as folder:
        settings = adapter.base_settings() if adapter else settings_of(files)
        model = layout_for_import(settings, f"{CONFIG} of {files.name}")
        blueprint, run = model.blueprint, epath.Path(folder)
        tokenizer = import_tokenizer(files, model.description)
        tokenizer = adapter.tokenizer(tokenizer, model) if adapter else tokenizer
        tokenizer.save(run / layout.TOKENIZER)
        lora, factors = adapter.read(model) if adapter else (None, {})
        section = {
            "model": {"lora": lora},
            "dataset": {"tokenizer": _section(tokenizer, output_dir)},
            "generation": sampling_keys(tokenizer.extras.generation),
        }
        write_json(run / layout.CONFIG, revised(model.description.config, section).to_dict())

        logger.info("Reading %s parameters from %s.", f"{blueprint.parameter_count:,}", files.name)
        _copy_weights(files, model, factors, run / layout.CHECKPOINTS / "0")
        info = {
            "format_version": layout.FORMAT_VERSION,
            "imported_from": _origin(given),
            # No dataset has this fingerprint, so no trainer can take the run for one to resume.
            "identity": {
                "tokenizer": tokenizer.fingerprint,
                "data": "imported",
                "rows_per_step": 1,
            },
            "parameters": blueprint.parameter_count,
            "vocab_size": blueprint.vocab_size,
        } | ({"base_model": _origin(files)} if adapter else {})
        write_json(run / layout.INFO, info)
    logger.info("Imported into %s.", output_dir)


def as_run(source: str) -> str:
    """A run's path as it is. A Hub id or a model's folder is imported, once, into the cache."""
    if not names_model(source):
        return source
    files = ModelFiles(source)
    settings_of(files)
    if files.folder:
        entries = sorted(path for path in files.folder.iterdir() if path.is_file())
        stats = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in entries]
        version: Any = [str(files.folder.resolve()), stats]
    else:  # The Hub's cache has a folder for each revision.
        version = [source, Path(str(files.file(CONFIG))).parent.name]
    key = hashlib.sha256(json.dumps([layout.FORMAT_VERSION, version]).encode()).hexdigest()
    run = user_cache() / "models" / f"{Path(os.path.abspath(source)).name[:50]}-{key[:16]}"
    try:
        run.parent.mkdir(parents=True, exist_ok=True)
        with locked(f"{run}.lock", wait=True):
            if not run.exists():
                (_import_apart if jax.distributed.is_initialized() else import_model)(source, run)
    except OSError as error:
        raise failure(f"Cannot write {run}: {error}. XDG_CACHE_HOME moves it.", error) from error
    return str(run)


def _import_apart(source: str, run: Path) -> None:
    """In a child: among a run's processes, Orbax saves only when all do, and into one folder."""
    arguments = ["-m", "ultrajax.main", "import", f"--source={source}", f"--output_dir={run}"]
    on_the_host = os.environ | {"JAX_PLATFORMS": "cpu"}
    if status := subprocess.call([sys.executable, *arguments], env=on_the_host):
        kind = InputError if status == InputError.exit_status else UltrajaxError
        raise kind(f"The import of {source} ended with status {status}; its messages are above.")


def _origin(files: ModelFiles) -> str:
    return str(files.folder.resolve()) if files.folder else files.name


def _copy_weights(
    files: ModelFiles, model: Imported, factors: Arrays, checkpoint: epath.Path
) -> None:
    """One tensor at a time. Matrices that come in bfloat16 stay so, which halves the checkpoint."""
    source, packing = WeightFiles(files, model.tensors, model.left_out), Packing(model.blueprint)
    weights, narrow = model.blueprint.weights, source.in_bfloat16()
    like = {
        f"params/{name}": one.update(dtype=jnp.bfloat16)
        if name in narrow and weights[name].is_castable
        else one
        for name, one in model.blueprint.shapes().items()
    } | {f"params/{name}": values for name, values in factors.items()}
    with new_checkpoint(checkpoint, like) as arrays:
        packed = {}

        def copy(name: str) -> None:  # A function, so that a tensor is freed before the next.
            for part, values in source.read(name).items():
                if packing.holds(part):
                    packed[part] = values
                else:
                    arrays.write(f"params/{part}", source.tensors[name].index, values)

        for name in source.tensors:
            copy(name)
        for name, values in (packing.unpacked(packed) | factors).items():
            arrays.write(f"params/{name}", (), values)


def _section(tokenizer: Tokenizer, run: str | os.PathLike[str]) -> dict[str, Any]:
    """The `dataset.tokenizer` table that gives this tokenizer again."""
    if tokenizer.is_textual:
        return {"type": "run", "path": str(absolute(run))}
    keys = ("vocab_size", "bos_id", "eos_id", "pad_id", "unk_id")
    return {"type": "pretokenized"} | {key: getattr(tokenizer, key) for key in keys}
