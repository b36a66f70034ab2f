"""From its table to a tokenizer, fitting it if it needs that."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ultrajax.config.tokenizer import (
    CharTokenizerConfig,
    HuggingFaceTokenizerConfig,
    RustBpeConfig,
    TokenizerConfig,
)
from ultrajax.data.cache import digest, save
from ultrajax.data.documents import Source
from ultrajax.data.mirror import fetch_or_make
from ultrajax.data.text_files import read_text
from ultrajax.data.tokenizers import load_tokenizer
from ultrajax.data.tokenizers.base import ROLES, Tokenizer
from ultrajax.data.tokenizers.extras import Extras
from ultrajax.data.tokenizers.hugging_face import HuggingFaceTokenizer
from ultrajax.data.tokenizers.rust_bpe import RustBpeTokenizer, fit_merges
from ultrajax.data.tokenizers.simple import ByteTokenizer, CharTokenizer, Pretokenized
from ultrajax.data.tokenizers.tiktoken_bpe import TiktokenTokenizer
from ultrajax.errors import InputError, UltrajaxError
from ultrajax.model_files import ModelFiles

logger = logging.getLogger(__name__)

_DEFAULT_FILES = {"char": "vocab.json", "rust_bpe": "tokenizer.rustbpe.json"}
_FAULTS = {
    "char": "is not a character vocabulary, a JSON object with chars, bos, eos, pad and unk",
    "rust_bpe": "holds neither a pattern with merges nor a byte-level BPE tokenizer.json",
}


def build_tokenizer(
    config: TokenizerConfig,
    sources: Sequence[Source] | None,
    cache: Path,
    table: str = "dataset.tokenizer",
) -> Tokenizer:
    """Without `sources`, a vocabulary must be there already. `table` is for messages."""
    if config.type == "char" or config.type == "rust_bpe":
        path = _vocabulary_file(config, sources, cache, table)
        needs_eos = any(source.append_eos or source.is_chat for source in sources or ())
        return _load_vocabulary(config, path, table, needs_eos)
    if config.type == "byte":
        return ByteTokenizer(config.add_special_tokens)
    if config.type == "pretokenized":
        return Pretokenized(config.vocab_size, *(getattr(config, f"{role}_id") for role in ROLES))
    try:
        if config.type == "tiktoken":
            return TiktokenTokenizer.named(config.encoding)
        if config.type == "run":
            return load_tokenizer(f"{os.path.expanduser(config.path)}/tokenizer")
        return _hub_tokenizer(config, any(source.is_chat for source in sources or ()))
    except InputError as error:
        key = {"tiktoken": "encoding", "run": "path"}.get(config.type, "name")
        raise InputError(f"{table}.{key}: {error}") from error


def _hub_tokenizer(config: HuggingFaceTokenizerConfig, needs_template: bool) -> Tokenizer:
    name = config.name
    tokenizer = HuggingFaceTokenizer.named(name, config.vocab_size)
    try:
        tokenizer.extras = Extras.read(ModelFiles(name), tokenizer.vocab_size, tokenizer.adds_bos)
    except UltrajaxError as error:
        if needs_template:
            raise
        tokenizer.extras = Extras(expects_bos=tokenizer.adds_bos)
        logger.warning("Going on without any chat template or further stop ids: %s", error)
    return tokenizer


def _vocabulary_file(
    config: CharTokenizerConfig | RustBpeConfig,
    sources: Sequence[Source] | None,
    cache: Path,
    table: str,
) -> Path:
    """The user's file, or else one that is fitted on the sources' text."""
    path = cache / os.path.expanduser(config.vocab_path or _DEFAULT_FILES[config.type])
    if sources is None:
        if not path.exists():
            raise InputError(f"{table}.vocab_path: there is no {path}, and no text to fit it on.")
        return path
    settings: Sequence[object] = (
        [config.include_unknown]
        if config.type == "char"
        else [config.mergeable_vocab_size, config.pattern]
    )
    fitted = cache / "vocabularies" / f"{digest([each.key for each in sources], *settings)}.json"
    # Corpora share the cache, and one must not inherit the default file that another left there.
    if path.exists() and (config.vocab_path or not _has_copy(path, fitted.parent)):
        return path
    if stream := next((source for source in sources if source.streaming), None):
        raise InputError(
            f'dataset.tokenizer.type = "{config.type}" is fitted on the whole corpus, but'
            f' {stream.name} is streamed. Use a ready tokenizer such as "tiktoken" or "byte", give'
            " an existing dataset.tokenizer.vocab_path, or set dataset.streaming = false."
        )

    def fit_sources() -> bytes:
        logger.info("Fitting the %s tokenizer", config.type)
        texts = (text for source in sources for text in source.texts())
        return json.dumps(_fit(config, texts)).encode()

    fetch_or_make(fitted, fit_sources)
    if not path.exists():
        save(path, fitted.read_bytes())
    return fitted


def _fit(config: CharTokenizerConfig | RustBpeConfig, texts: Iterator[str]) -> object:
    if config.type == "char":
        return CharTokenizer.fit(texts, config.include_unknown).vocabulary()
    return fit_merges(texts, config.mergeable_vocab_size, config.pattern)


def _has_copy(path: Path, folder: Path) -> bool:
    content = path.read_bytes()
    return any(other.read_bytes() == content for other in folder.glob("*.json"))


def _load_vocabulary(
    config: CharTokenizerConfig | RustBpeConfig, path: Path, table: str, needs_eos: bool
) -> Tokenizer:
    text = read_text(path)
    try:
        saved = json.loads(text)
        if config.type == "rust_bpe":
            return RustBpeTokenizer.from_definition(saved, config, needs_eos and config.reserve_eos)
        specials = saved["bos"], saved["eos"], saved["pad"], saved.get("unk")
        return CharTokenizer(saved["chars"], *specials)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{table}.vocab_path: {path} {_FAULTS[config.type]} ({error}).") from error
