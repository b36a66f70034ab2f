"""From the `dataset` table to its tokenizer and corpora."""

from __future__ import annotations

import collections
import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ultrajax.config.dataset import Part
from ultrajax.config.dataset_sources import (
    DummyConfig,
    SourceConfig,
)
from ultrajax.config.tasks import GrpoConfig
from ultrajax.config.universality import UniversalityManifestConfig, UniversalityNcaConfig
from ultrajax.data.cache import cache_folder, digest
from ultrajax.data.chat.format import ChatFormat
from ultrajax.data.chat.packing import chat_corpus
from ultrajax.data.corpus import Corpus, TokenSpan, prepared_corpus, summarize, with_row_length
from ultrajax.data.dummy import DEFAULT_VOCAB_SIZE, prepare_dummy
from ultrajax.data.encoding import Encoder
from ultrajax.data.entries import (
    Entry,
    of_other_stages,
    open_entry,
    separated,
    undivided,
    without_leaks,
)
from ultrajax.data.overlap import TrainedPrompts
from ultrajax.data.pairs import pair_corpus
from ultrajax.data.prompts import PromptList
from ultrajax.data.rows import Span
from ultrajax.data.store_part import TokenCache
from ultrajax.data.streamed_corpus import streamed_corpus
from ultrajax.data.text_files import read_text
from ultrajax.data.tokenizers import Tokenizer
from ultrajax.data.tokenizers.build import build_tokenizer
from ultrajax.data.tokenizers.simple import Pretokenized
from ultrajax.errors import InputError
from ultrajax.parallel.process_group import SINGLE_PROCESS, ProcessGroup

if TYPE_CHECKING:
    from ultrajax.config import Config

logger = logging.getLogger(__name__)


class Corpora(NamedTuple):
    tokenizer: Tokenizer
    trained: dict[str, tuple[float, Corpus]]  # by name, with weights; "" unless it is a mix
    validated: dict[str, tuple[float, TokenSpan]]  # those with something held out
    validation_tokens: int
    corrections: list[str]  # how format 1 may have read them otherwise
    validation_sets: dict[str, TokenSpan]  # scored beside those
    hub_commits: dict[str, str]  # as in TokenCache
    prompts: PromptList | None = None  # which the rows name, if the task completes prompts


def open_corpora(
    config: Config,
    tokenizer: Tokenizer | None = None,
    whole: bool = False,
    process_group: ProcessGroup = SINGLE_PROCESS,
    records: Any = None,
    run: Config | None = None,
    hub_commits: Mapping[str, str] | None = None,
) -> Corpora:
    """A given `tokenizer` replaces the config's. With `whole`, nothing needs to be held out.

    A later stage gives the config of its whole `run`, so that the same text stays held out.
    A Hub dataset that is in `hub_commits` is read at that commit.
    """
    dataset, first_block_size = config.dataset, run.training.block_size if run else None
    folder, commits = cache_folder(dataset.cache_dir), dict(hub_commits or {})
    cache = TokenCache(folder, process_group, dataset.max_cache_gb * 1e9, commits)
    entries = [
        open_entry(config, f"dataset.{prefix}".rstrip("."), keys, cache, records)
        for prefix, keys in dataset.sources().items()
    ]
    mends_leaks = dataset.split_by == "hash" and not whole
    elsewhere = of_other_stages(run or config, entries, cache, records) if mends_leaks else []
    if tokenizer is None:
        tokenizer = _tokenizer(config, entries, cache)
    _choose_bos(config, tokenizer)
    _choose_template(config, tokenizer)
    own_cache = dataclasses.replace(cache, folder=cache.folder / "validation")
    apart, named = None, {}
    if whole:
        entries = [undivided(entry) for entry in entries]
    elif dataset.validation is not None:
        apart = open_entry(config, "dataset.validation", dataset.validation, own_cache)
        entries, apart = separated(entries, apart)
    for index, each in enumerate(() if whole else dataset.validation_sets):
        own = open_entry(config, f"dataset.validation_sets[{index}].source", each.source, own_cache)
        entries, named[each.name] = separated(entries, own)
    if mends_leaks:
        entries, (apart, *others) = without_leaks(
            entries, [apart, *named.values()], elsewhere, cache
        )
        named = {name: each for name, each in zip(named, others, strict=True) if each}
    prompts, task, block_size = None, config.training.task, config.training.block_size
    if isinstance(task, GrpoConfig):
        prompts = PromptList(block_size, task.completion_tokens(block_size), task.group_size)

    def corpus_of(entry: Entry) -> Corpus:
        return _corpus(config, entry, tokenizer, first_block_size, prompts)

    weights = [entry.keys.weight if isinstance(entry.keys, Part) else 1.0 for entry in entries]
    names = _names(entries) if dataset.type == "mix" else [""]
    corpora = [*map(corpus_of, entries)]
    unseen = TrainedPrompts(corpora).left_out_of
    trained = {
        name: (weight / sum(weights), corpus if apart else unseen(corpus, entry.name))
        for name, weight, entry, corpus in zip(names, weights, entries, corpora, strict=True)
    }
    scored = trained
    if apart is not None:
        scored = {"": (1.0, unseen(corpus_of(apart), apart.name))}
    sets = {}
    for name, entry in named.items():
        if name in scored:
            raise InputError(f'dataset.validation_sets: "{name}" names a source of dataset.mix.')
        if (corpus := corpus_of(entry)).validation is None:
            raise InputError(f"{entry.table} has too little text to hold any out.")
        if (span := unseen(corpus, entry.name).validation) is not None:
            sets[name] = span
    for entry, (_, corpus) in zip([apart] if apart else entries, scored.values(), strict=True):
        if corpus.validation is None and (apart or entry.holdout.ratio < 1):
            message = "%s has too little text to hold any out: it gets no val_loss."
            logger.warning(message, entry.name)
    total = sum(weight for weight, corpus in scored.values() if corpus.validation)
    validated = {
        name: (w / total, each.validation) for name, (w, each) in scored.items() if each.validation
    }
    if not validated:  # `val_loss` is then the mean of the sets
        validated, sets = {name: (1 / len(sets), span) for name, span in sets.items()}, {}
    sources = [entry.source for entry in entries if entry.source]
    corrections = [text for source in sources for text in source.corrections]
    has_long_text = any(file.is_continuous for source in sources for file in source.train)
    if has_long_text and tokenizer.adds_prefix_space:
        corrections.append("a long text gets a leading space only once")
    return Corpora(
        tokenizer,
        trained,
        validated,
        sum(corpus.summary["validation_tokens"] or 0 for _, corpus in scored.values()),
        corrections,
        sets,
        commits,
        prompts,
    )


def _names(entries: list[Entry]) -> list[str]:
    """Each source's type, with its index in the mix if another has the same."""
    counts = collections.Counter(entry.keys.type for entry in entries)
    return [
        entry.keys.type + (f"_{index}" if counts[entry.keys.type] > 1 else "")
        for index, entry in enumerate(entries)
    ]


def _tokenizer(config: Config, entries: list[Entry], cache: TokenCache) -> Tokenizer:
    size = config.model.vocab_size
    if config.dataset.type == "dummy":
        return Pretokenized(size or DEFAULT_VOCAB_SIZE)
    sources = [entry.source for entry in entries if entry.source]
    tokenizer = build_tokenizer(config.dataset.tokenizer, sources, cache.folder)
    if size is not None and size < tokenizer.vocab_size:
        raise InputError(
            f"model.vocab_size = {size}: the tokenizer has {tokenizer.vocab_size} ids. Raise it,"
            " or leave it unset."
        )
    return tokenizer


def _choose_bos(config: Config, tokenizer: Tokenizer) -> None:
    """The run saves the choice with its tokenizer, so that inference follows it."""
    wanted = config.dataset.add_bos
    if wanted and tokenizer.bos_id is None:
        raise InputError("dataset.add_bos = true, but dataset.tokenizer has no BOS.")
    if wanted is not None:
        tokenizer.extras = dataclasses.replace(tokenizer.extras, expects_bos=wanted)


def _choose_template(config: Config, tokenizer: Tokenizer) -> None:
    """Leaves the tokenizer with the chat template in force, if the dataset has a use for one."""
    path = config.dataset.chat_template
    if path is None and not config.dataset.has_conversations():
        return
    try:
        if path is not None:
            template = read_text(os.path.expanduser(path))
            if not template.strip():
                raise InputError("the file is empty.")
            tokenizer.extras = dataclasses.replace(tokenizer.extras, chat_template=template)
        ChatFormat(tokenizer).adopt()
    except InputError as error:
        key = "dataset.tokenizer" if path is None else f"dataset.chat_template = {path!r}"
        raise InputError(f"{key}: {error}") from error


def _corpus(
    config: Config,
    entry: Entry,
    tokenizer: Tokenizer,
    first_block_size: int | None,
    prompts: PromptList | None,
) -> Corpus:
    dataset = config.dataset
    block_size, rows = config.training.block_size, dataset.val_samples
    if entry.source is not None:
        chat = ChatFormat(tokenizer, dataset.allow_dropped_parts) if entry.source.is_chat else None
        encoder = Encoder(entry.source, tokenizer, dataset.num_workers, chat)
        holdout, first = entry.holdout, first_block_size or block_size
        if prompts:
            return prompts.corpus(encoder, holdout, entry.cache)
        if entry.source.holds_pairs:
            return pair_corpus(encoder, holdout, block_size, entry.cache)
        if chat:
            packed = config.training.isolate_documents
            return chat_corpus(encoder, holdout, block_size, packed, entry.cache, first)
        if entry.source.streaming:
            logger.info("Streaming %s", entry.source.name)
            return streamed_corpus(encoder, holdout, first, rows, entry.cache)
        corpus = prepared_corpus(encoder, holdout, first, entry.cache)
        return corpus if first == block_size else with_row_length(corpus, entry.source, block_size)
    if isinstance(entry.keys, DummyConfig):
        samples = entry.keys.train_samples
        store = prepare_dummy(samples, rows, tokenizer.vocab_size, block_size + 1, entry.cache)
        train = Span(0, samples, block_size + 1)
        rest = Span(train.tokens, rows, block_size + 1)
        fingerprint = digest(store.fingerprint, train.tokens)
        summary = summarize(store.documents, train.tokens, rest.tokens)
        return Corpus(
            TokenSpan(store, train),
            TokenSpan(store, rest),
            fingerprint,
            summary,
            samples * block_size,
        )
    return _automata(config, entry.keys, tokenizer)


def _automata(config: Config, keys: SourceConfig, tokenizer: Tokenizer) -> Corpus:
    from ultrajax.data.universality import open_generated, open_manifest

    block_size, followed = config.training.block_size, config.training.min_logical_block_size
    if isinstance(keys, UniversalityManifestConfig):
        opened = open_manifest(keys.manifest, tokenizer, block_size)
    else:
        assert isinstance(keys, UniversalityNcaConfig)
        opened = open_generated(keys.config, tokenizer, block_size, followed)
    train = TokenSpan(opened.sequence, opened.train, opened.pass_stride)
    held_out = opened.validation.blocks_per_segment(block_size) * opened.validation.segments > 0
    validation = TokenSpan(opened.sequence, opened.validation) if held_out else None
    summary = summarize(opened.documents, opened.train.tokens, opened.validation.tokens)
    return Corpus(train, validation, opened.fingerprint, summary, opened.train.tokens)
