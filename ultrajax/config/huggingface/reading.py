"""From a model's `config.json` to our tables. What we do not compute is refused by name."""

import os
import re
from typing import NamedTuple

from ultrajax.config.faults import validate
from ultrajax.config.huggingface.families import FAMILIES, WRAPPED
from ultrajax.config.huggingface.family import Family, Table, unsupported
from ultrajax.config.layers import as_table, drop_unset
from ultrajax.config.root import Config
from ultrajax.config.run_layout import RunLayoutConfig
from ultrajax.errors import InputError
from ultrajax.model_files import ADAPTER_CONFIG, CONFIG, DEFINITION, ModelFiles, valid_ids

OWN_TYPE, OWN_VERSION = "ultrajax", 1

_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)
_IMPORTED_BLOCK_SIZE = 1024


class Description(NamedTuple):
    config: Config  # a whole one, around the `model` table. Nothing is trained with it
    family: Family | None  # None for our own layout
    settings: Table  # their config of the text model
    is_wrapped: bool  # in a model that also sees images


def names_model(source: str) -> bool:
    """Whether this is a folder of a model's files or a Hub id, rather than the path of a run."""
    path = os.path.expanduser(source)
    if os.path.exists(path):
        is_run = os.path.exists(os.path.join(path, "run.json"))
        configs = (os.path.join(path, name) for name in (CONFIG, ADAPTER_CONFIG))
        return any(map(os.path.isfile, configs)) and not is_run
    match = _HUB_ID.fullmatch(source)
    return bool(match and match[1] != RunLayoutConfig().base_dir and not os.path.exists(match[1]))


def settings_of(files: ModelFiles) -> Table:
    if files.folder and files.file("run.json") and "model_type" not in files.table(CONFIG):
        raise InputError(f"{files.name} is a run already, not a model in Hugging Face's layout.")
    if files.has_adapter():
        raise InputError(f"{files.name} is an adapter: make a run of it with `ultrajax import`.")
    if settings := files.table(CONFIG):
        return settings
    raise InputError(f"{files.name} has no {CONFIG}, or there is no such folder or Hub model.")


def describe(settings: Table, origin: str) -> Description:
    """`origin` names the file in errors."""
    try:
        kind = settings.get("model_type")
        if kind not in (*FAMILIES, *WRAPPED, OWN_TYPE):
            raise InputError(unsupported("model_type", kind, *FAMILIES, *WRAPPED, OWN_TYPE))
        text = _text_config(settings) if kind in WRAPPED else settings
        family = FAMILIES.get(text["model_type"])
        model = _nested(family.read(text)) if family else _own_model(settings)
        config = _config_around(model, None if family else settings.get("block_size"))
        if config.model.vocab_size is None:
            raise InputError("vocab_size is missing")
    except InputError as error:
        raise InputError(f"{origin} cannot be imported:\n  {error}") from error
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{origin} holds a value of the wrong type or size: {error}") from error
    return Description(config, family, text, kind in WRAPPED)


def tokenizer_table(files: ModelFiles, model: Description) -> Table:
    """The `dataset.tokenizer` table of a model's own tokenizer."""
    size = model.config.model.vocab_size
    if files.file(DEFINITION) is not None:
        name = os.path.abspath(files.folder) if files.folder else files.name
        return {"type": "hugging_face", "name": name, "vocab_size": size}
    table: Table = {"type": "pretokenized", "vocab_size": size}
    for role in ("bos", "eos", "pad", "unk"):
        ids = valid_ids(model.settings.get(f"{role}_token_id"), size or 0)
        table[f"{role}_id"] = ids[0] if ids else None
    return table


def _text_config(settings: Table) -> Table:
    text = settings.get("text_config")
    if not isinstance(text, dict):
        raise InputError("text_config must be a table")
    kind = text.get("model_type") or WRAPPED[settings["model_type"]].model_type
    if kind not in FAMILIES:
        raise InputError(unsupported("text_config.model_type", kind, *FAMILIES))
    for name in settings.get("architectures") or ():
        if not name.endswith("ForConditionalGeneration"):
            raise InputError(f"architectures names {name}, which does not generate text")
    outer = re.compile(r"tie_word_embeddings|quantization_config|\w+_token_id")
    stated = {key: one for key, one in settings.items() if outer.fullmatch(key) and one is not None}
    stated["final_logit_softcapping"] = None  # transformers applies it only without a tower
    return text | stated | {"model_type": kind, "architectures": None}


def _own_model(settings: Table) -> Table:
    if (version := settings.get("format_version")) != OWN_VERSION:
        raise InputError(f"{unsupported('format_version', version, OWN_VERSION)}: upgrade ultrajax")
    model = settings.get("model")
    if not isinstance(model, dict):
        raise InputError("model must be a table")
    memory = model.get("summary_memory") or {}
    has_trigger = memory.get("enabled") and memory.get("write_trigger_text")
    if has_trigger and not memory.get("write_trigger_token_ids"):
        raise InputError("model.summary_memory.write_trigger_token_ids is missing")
    return model


def _config_around(model: Table, block_size: int | None) -> Config:
    longest = model.get("max_positions") or _IMPORTED_BLOCK_SIZE
    block_size = block_size or min(longest, _IMPORTED_BLOCK_SIZE)
    table = {
        "model": model,
        "dataset": {"type": "dummy"},
        "training": {"block_size": block_size, "batch_size": 1, "max_iters": 1},
        "optimizer": {"learning_rate": 1e-4},
        "generation": {"max_tokens": 256},  # a base model may never end its text
    }
    return validate(Config, drop_unset(as_table(table, [Config], CONFIG), [Config]), "The config")


def _nested(dotted: Table) -> Table:
    table: Table = {}
    for key, value in dotted.items():
        *parents, last = key.split(".")
        place = table
        for parent in parents:
            place = place.setdefault(parent, {})
        place[last] = value
    return table
