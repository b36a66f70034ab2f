"""The files that travel with the weights: tokenizer, chat template, stop ids and sampling."""

import json
import logging
from pathlib import Path

from ultrajax.config.generation import GenerationConfig
from ultrajax.config.huggingface.family import Table
from ultrajax.config.huggingface.reading import Description, tokenizer_table
from ultrajax.data.tokenizers import Tokenizer
from ultrajax.data.tokenizers.base import ROLES
from ultrajax.data.tokenizers.export import as_hugging_face
from ultrajax.data.tokenizers.extras import Extras
from ultrajax.data.tokenizers.hugging_face import HuggingFaceTokenizer
from ultrajax.data.tokenizers.simple import Pretokenized
from ultrajax.errors import InputError
from ultrajax.model_files import CONFIG, DEFINITION, GENERATION, SETTINGS, TEMPLATE, ModelFiles

logger = logging.getLogger(__name__)

# Where a file says nothing.
_THEIR_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": None}


def import_tokenizer(source: ModelFiles, model: Description) -> Tokenizer:
    table = tokenizer_table(source, model)
    vocab_size = table["vocab_size"]
    tokenizer: Tokenizer
    if table["type"] == "pretokenized":
        logger.warning("%s has no %s: the run reads and writes token ids.", source.name, DEFINITION)
        tokenizer = Pretokenized(vocab_size, *(table[f"{role}_id"] for role in ROLES))
    else:
        tokenizer = HuggingFaceTokenizer.named(source.name, vocab_size)
    if tokenizer.vocab_size > vocab_size:
        raise InputError(
            f"{source.name}: {DEFINITION} has {tokenizer.vocab_size} ids, but vocab_size in"
            f" {CONFIG} is {vocab_size}. The tokenizer does not belong to these weights."
        )
    adds_bos = isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.adds_bos
    tokenizer.extras = Extras.read(source, tokenizer.vocab_size, adds_bos)
    return tokenizer


def sampling_keys(generation: Table) -> Table:
    """The keys of our `generation` table that a generation_config.json asks for."""
    usual = _THEIR_SAMPLING if generation.get("do_sample") else {}
    keys = {key: generation.get(key, value) or None for key, value in usual.items()}
    penalty = generation.get("repetition_penalty")  # which holds for greedy decoding too
    return keys | ({"repetition_penalty": penalty} if penalty else {})


def export_tokenizer(
    tokenizer: Tokenizer, sampling: GenerationConfig, context: int | None, folder: Path
) -> Table:
    """Writes the files into `folder`, and returns the special ids for the model's config.

    `context` is the most tokens that the model reads.
    """
    extras = tokenizer.extras
    ids: Table = {f"{role}_token_id": getattr(tokenizer, f"{role}_id") for role in ROLES}
    unknown = {"unk_token_id": ids.pop("unk_token_id")}
    stops = {"eos_token_id": tokenizer.stop_ids or None}
    generation = extras.generation | _sampling(sampling) | stops
    generation.pop("_from_model_config", None)  # or transformers may rebuild it from the config
    write_table(folder / GENERATION, ids | generation)

    exported = as_hugging_face(tokenizer)
    if exported is None:
        return ids | unknown
    settings = extras.settings | {
        # Other classes rebuild parts of the tokenizer by their own rules, or run remote code.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "add_bos_token": bool(tokenizer.prefix_ids),
        **{f"{role}_token": text for role, text in exported.special_tokens.items()},
        **({"model_max_length": context} if context else {}),
    }
    settings.pop("auto_map", None)
    if isinstance(settings.get("extra_special_tokens"), list):  # transformers 4 fails on 5's list
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if extras.chat_template:  # servers look in one place or the other
        settings["chat_template"] = extras.chat_template
        (folder / TEMPLATE).write_text(extras.chat_template, encoding="utf-8")
    write_table(folder / SETTINGS, settings)
    (folder / DEFINITION).write_text(json.dumps(exported.definition))
    return ids


def write_table(path: Path, table: Table) -> None:
    path.write_text(json.dumps(table, indent=2) + "\n")


def unfit_model_types(tokenizer: Tokenizer) -> list[str]:
    """Beside a Qwen2 model, AutoTokenizer splits text as Qwen does, whatever the files say."""
    from_qwen = str(tokenizer.extras.model_type).startswith("qwen")
    return ["qwen2"] if tokenizer.is_textual and not from_qwen else []


def _sampling(options: GenerationConfig) -> Table:
    """The run's way of sampling, if it chose one. transformers cuts at 50 unless told not to."""
    chosen = options.model_dump(include={"min_p", "repetition_penalty"}, exclude_defaults=True)
    if (options.temperature, options.top_k, options.top_p, options.min_p) == (1, None, None, None):
        return chosen
    cuts = {"top_k": options.top_k or 0, "top_p": options.top_p or 1.0}
    return {"do_sample": True, "temperature": options.temperature, **cuts, **chosen}
