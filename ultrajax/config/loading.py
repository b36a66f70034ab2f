"""From layers and overrides to a validated `Config`."""

import os
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from ultrajax import registry
from ultrajax.config.faults import validate
from ultrajax.config.files import ConfigFile, locate, parse_json, read_text
from ultrajax.config.huggingface.reading import names_model
from ultrajax.config.idle import unused_keys
from ultrajax.config.inherited import fill, run_around, with_inherited
from ultrajax.config.layers import Table, as_table, drop_unset, merge, read_layer
from ultrajax.config.optimizer import GIVEN, BuiltInOptimizer, OptimizerConfig
from ultrajax.config.overrides import override_layers
from ultrajax.config.root import Config
from ultrajax.config.run_layout import mirrored_category
from ultrajax.config.staging import stage_configs
from ultrajax.config.switches import switches_without_effect
from ultrajax.errors import InputError

if TYPE_CHECKING:
    from ml_collections import ConfigDict


def load_config(
    *layers: "str | Path | Mapping[str, Any] | ConfigDict",
    overrides: Sequence[str] | Mapping[str, Any] = (),
    defaults: Mapping[str, Any] | None = None,
) -> Config:
    """Fold the layers left to right, then the overrides, and validate the result.

    A layer is a `.py` (also `file.py:variant`), `.toml`, `.yaml` or `.json` file, a preset's name,
    or a mapping. Overrides are strings such as `"training.seed=1"`, or a mapping from dotted keys
    to values. `defaults` fills the keys that are still unsaid after that, and after the run named
    by `training.init_checkpoint_path` has given its model and tokenizer. Without `defaults`, only
    an imported run gives them. Raises `InputError`, which lists every faulty key.
    """
    located = [_located(layer) for layer in layers]
    merged = reduce(merge, override_layers(overrides, [Config]), folded(located))
    merged = fill(with_inherited(merged, always=defaults is not None), dict(defaults or {}))
    config = _validated(merged, "The config")
    if (faults := list(switches_without_effect(config))) and not _names_stored_run(config):
        raise InputError("\n  ".join(["The config is not valid:", *faults]))
    stage_configs(config)
    _require_optimizer(config.optimizer)
    return _mirror_path(config, [layer.path for layer in located if isinstance(layer, ConfigFile)])


def folded(layers: Sequence[Any]) -> Table:
    """The layers of `load_config` as one table, with no default or rule applied."""
    return reduce(merge, (read_layer(_located(layer), [Config]) for layer in layers), {})


def revised(config: Config, layer: Mapping[str, Any]) -> Config:
    """`config` under one more layer. Unlike `load_config`, it consults no other run."""
    table = as_table(layer, [Config], "A config layer")
    return _validated(merge(as_table(config, [Config], "The config"), table), "The config")


def load_stored_config(path: str | os.PathLike[str]) -> Config:
    """Read a run's `config.json` as data alone: it runs no code and opens no other file."""
    name = str(path)
    if "://" in name:
        from etils import epath  # slow to import, and needed for buckets alone

        text = read_text(epath.Path(name))
    else:
        text = read_text(Path(path))
    return from_table(parse_json(text, name), name)


def from_table(table: Any, origin: str) -> Config:
    """Validates one table that holds a whole config. `origin` names it in errors."""
    return _validated(as_table(table, [Config], origin), origin)


def missing_base(config: Config, always: bool = False) -> str | None:
    """Says so, if the model and the tokenizer were to come from a run that is not there.

    `always` is that of `with_inherited`. `train` needs no such check, as it looks for the weights.
    """
    source = config.training.init_checkpoint_path
    if source is None or not (always or "n_layer" not in config.model.model_fields_set):
        return None
    if names_model(source) or run_around(source) or _names_stored_run(config):
        return None
    return (
        f"training.init_checkpoint_path: there is no run in {source} to give the model and the "
        "tokenizer. Correct the path, or make one with `ultrajax import`."
    )


def _require_optimizer(keys: OptimizerConfig) -> None:
    """Not a rule of the schema, since a stored run opens without the plug-in that trained it."""
    if keys.is_custom and keys.name != GIVEN:
        try:
            registry.lookup("optimizer", keys.name)
        except InputError as error:
            built_in = ", ".join(get_args(BuiltInOptimizer))
            raise InputError(f"optimizer.name is none of {built_in}. {error}") from None


def _located(layer: Any) -> Any:
    return locate(os.fspath(layer), Path()) if isinstance(layer, str | os.PathLike) else layer


def _names_stored_run(config: Config) -> bool:
    training = config.training
    folders = training.resume_run_dir or config.logging.output_dir, training.branch_from
    return any(folder and run_around(folder) is not None for folder in folders)


def _validated(table: Table, origin: str) -> Config:
    # With an empty table in the place of a missing one, the error names the keys that it needs.
    required: Table = {key: {} for key, field in Config.model_fields.items() if field.is_required()}
    return validate(Config, required | drop_unset(table, [Config]), origin)


def _mirror_path(config: Config, files: list[Path]) -> Config:
    layout = config.run_layout
    categories = [category for file in files if (category := mirrored_category(file))]
    wanted = layout.mirror_config_path and not layout.category_folders()
    if not (categories and wanted) or "run_layout" in unused_keys(config):
        return config
    layout = layout.model_copy(update={"category": categories[-1]})
    return config.model_copy(update={"run_layout": layout})
