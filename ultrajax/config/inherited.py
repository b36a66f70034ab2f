"""The keys that a run takes from the run or the model whose weights it starts from."""

import os
from typing import Any

from ultrajax import buckets
from ultrajax.config.files import parse_json, read_text
from ultrajax.config.huggingface.reading import describe, names_model, settings_of, tokenizer_table
from ultrajax.config.layers import Table, as_table, merge
from ultrajax.errors import InputError
from ultrajax.model_files import CONFIG, ModelFiles

RUN_FILES = ("run.json", "config.json")
# Their vocabularies depend on a corpus or on files, which the new run may not have.
_TAKEN_AS_SAVED = ("char", "rust_bpe", "hugging_face", "run")


def with_inherited(table: Table, *, always: bool = False) -> Table:
    """Lays the model and the tokenizer of the run that gives the weights beneath `table`.

    That happens if the run is an imported one, if `table` describes no model, or with `always`.
    A Hub id or a Hugging Face folder gives them as its import would.
    """
    match table:
        case {"training": {"init_checkpoint_path": str(source)}} if source:
            run = run_around(source)
        case _:
            return table
    if names_model(source):
        return _over_model(table, source)
    if run is None:
        return _over_own_run(table, source) or table
    info, config = (_read(run, name) for name in RUN_FILES)
    if not isinstance(info, dict) or not (
        always or "imported_from" in info or not _describes_model(table)
    ):
        return table
    match as_table(config, [], str(run)):
        case {"model": dict(model), "dataset": {"tokenizer": dict(tokenizer)}}:
            if tokenizer.get("type") in _TAKEN_AS_SAVED and not _names_tokenizer(table):
                tokenizer = {"type": "run", "path": str(run)}
            return _over(table, model, tokenizer)
    return table


def _over_own_run(table: Table, source: str) -> Table | None:
    """A run that has begun knows its model, also after `source` has been moved or deleted."""
    match table:
        case {"training": {"resume_run_dir": str(own)}} | {"logging": {"output_dir": str(own)}}:
            if run := run_around(own):
                match as_table(_read(run, "config.json"), [], str(run)):
                    case {
                        "training": {"init_checkpoint_path": start},
                        "model": dict(model),
                        "dataset": {"tokenizer": dict(tokenizer)},
                    } if start == source:
                        return _over(table, model, tokenizer)
    return None


def _read(run: Any, name: str) -> Any:
    return parse_json(read_text(run / name), str(run / name))


def _over_model(table: Table, source: str) -> Table:
    settings = None
    try:
        files = ModelFiles(source)
        settings = settings_of(files)
        described = describe(settings, f"{CONFIG} of {source}")
        model = described.config.model.model_dump(mode="json")
        return _over(table, model, tokenizer_table(files, described))
    except InputError as error:
        # It may be a run that is not there yet, or no longer. Only a first launch needs it.
        if settings is None and (begun := _over_own_run(table, source)):
            return begun
        if settings is None and isinstance(own := table.get("model"), dict) and "n_layer" in own:
            return table
        raise InputError(f"training.init_checkpoint_path: {error}") from error


def _over(table: Table, model: Table, tokenizer: Table) -> Table:
    dataset = fill(table.get("dataset", {}), {"tokenizer": tokenizer})
    return merge({"model": model}, table) | {"dataset": dataset}


def run_around(folder: str) -> Any:
    """The run directory that `folder` is or lies in, or None."""
    from etils import epath  # slow to import, and most configs name no other run

    is_url = buckets.is_url(folder)
    path = epath.Path(
        buckets.checked_url(folder) if is_url else os.path.abspath(os.path.expanduser(folder))
    )
    nearest = (path, path.parent, path.parent.parent)  # the run, checkpoint/, or checkpoint/7
    return next((run for run in nearest if all((run / name).exists() for name in RUN_FILES)), None)


def _describes_model(table: Table) -> bool:
    """A table of adapters alone does not."""
    model = table.get("model")
    return "model" in table and not (isinstance(model, dict) and model.keys() == {"lora"})


def _names_tokenizer(table: Table) -> bool:
    dataset = table.get("dataset")
    return isinstance(dataset, dict) and "tokenizer" in dataset


def fill(table: Any, defaults: Any) -> Any:
    """Adds the defaults that `table` leaves unsaid, except those meant for another `type`."""
    if not (isinstance(table, dict) and isinstance(defaults, dict)):
        return table
    if "type" in table and defaults.get("type", table["type"]) != table["type"]:
        return table
    return defaults | {key: fill(value, defaults.get(key)) for key, value in table.items()}
