"""One source, ready to be read: what is trained on, and what is held out."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ultrajax.data.cache import digest
from ultrajax.data.documents import Source
from ultrajax.data.encoding import Encoder
from ultrajax.data.holdout import Holdout, with_holdout
from ultrajax.data.prepare import prepare_files, report_skipped
from ultrajax.data.rows import Span
from ultrajax.data.sequence import TokenSequence
from ultrajax.data.store import TokenStore
from ultrajax.data.store_part import TokenCache
from ultrajax.errors import InputError


class TokenSpan(NamedTuple):
    """A span of tokens that can be read at any offset."""

    sequence: TokenSequence
    span: Span
    pass_stride: int = 0  # how far the span moves with each pass, if the tokens never repeat


class RecordPrompts(NamedTuple):
    """The prompt of each record of a corpus, as the bytes of its ids."""

    trained: Callable[[], Iterator[bytes]]
    held_out: Callable[[], Iterator[bytes]]
    chosen: Callable[[Sequence[int]], tuple[TokenSpan, int]]
    """The held-out records of these numbers, and their count of tokens."""


@dataclasses.dataclass(frozen=True)
class Corpus:
    train: TokenSpan | Encoder
    """A stream is the training files of an encoder's source."""
    validation: TokenSpan | None
    """None if nothing is held out."""
    fingerprint: str
    """Names the training tokens."""
    summary: dict[str, int | None]
    epoch_tokens: int | None
    """None for a stream."""
    former_fingerprint: Callable[[], str] | None = None
    """What a run of format 1 stored, if that is not `fingerprint`."""
    prompts: RecordPrompts | None = None
    """Set for preference pairs, and for prompts to complete."""


def summarize(
    documents: int | None, train: int | None, validation: int, bad_records: int = 0
) -> dict[str, int | None]:
    sizes = {"documents": documents, "train_tokens": train, "validation_tokens": validation}
    return sizes | ({"bad_records": bad_records} if bad_records else {})


def prepare_splits(
    encoder: Encoder, holdout: Holdout, cache: TokenCache, suffices: Callable[[TokenStore], bool]
) -> tuple[TokenStore, TokenStore, int]:
    """The training tokens, the held-out ones, and the number of bad records.

    Unless each side of a split `suffices`, nothing is held out, so that no document is lost.
    A split that other sources share stays as it is.
    """
    source = with_holdout(encoder.source, holdout, cache)
    stores = [prepare_files(encoder, files, cache) for files in (source.train, source.validation)]
    train, held_out = stores[0], stores[0].held_out() if source.marks_held_out else stores[1]
    if holdout.shared and len(held_out) and not len(train):
        raise InputError(
            f"dataset.mix holds out all of {source.name}, which shares documents with another"
            " source. Choose another dataset.split_seed."
        )
    may_undo = source is not encoder.source and not holdout.shared
    if may_undo and not (suffices(train) and suffices(held_out)):
        return prepare_splits(encoder, holdout._replace(ratio=1), cache, suffices)
    return train, held_out, report_skipped(encoder, stores)


def prepared_corpus(
    encoder: Encoder, holdout: Holdout, block_size: int, cache: TokenCache
) -> Corpus:
    source, row = encoder.source, block_size + 1
    store, apart, bad = prepare_splits(encoder, holdout, cache, lambda side: len(side) > row)
    documents = store.documents + apart.documents
    if source.train:
        check_length(len(store), source, block_size)
    else:  # validation files alone
        store = apart
        check_length(len(store), source, 0)
    length = store.common_document_length() if source.split_by_documents else None
    train, rest = _span(store, length, row), TokenSpan(apart, _span(apart, None, row))
    is_divided = len(apart) or source.validation or holdout.shared
    if len(apart) and length and length == apart.common_document_length():
        rest = TokenSpan(apart, _span(apart, length, row))
    elif not is_divided and (holdout.by == "tail" or documents == 1):
        by_documents = source.split_by_documents and holdout.by == "tail"
        head, tail = _cut(store, by_documents, length, holdout.ratio, row)
        if holdout.by == "tail" or tail.tokens > row:
            train, rest = head, TokenSpan(store, tail)
    return Corpus(
        TokenSpan(store, train),
        rest if rest.span.tokens > 1 else None,
        digest(store.fingerprint, train.tokens),
        summarize(documents, train.tokens, rest.span.tokens, bad),
        train.tokens,
    )


def with_row_length(corpus: Corpus, source: Source, block_size: int) -> Corpus:
    """The same training tokens, for rows of another length."""
    train = corpus.train
    if not (isinstance(train, TokenSpan) and source.train):
        return corpus
    check_length(train.span.tokens, source, block_size)
    if train.span.length > block_size:
        return corpus
    whole = Span(train.span.offset, 1, train.span.tokens)
    return dataclasses.replace(corpus, train=train._replace(span=whole))


def check_length(tokens: int, source: Source, block_size: int) -> None:
    if tokens == 0:
        raise InputError(f"dataset: {source.name} holds no text.")
    if tokens <= block_size + 1:
        raise InputError(
            f"training.block_size = {block_size} needs more than {block_size + 1} tokens, but"
            f" {source.name} has {tokens}. Lower it, or use more text."
        )


def _span(store: TokenStore, document_length: int | None, row: int) -> Span:
    """All of a store. No row crosses documents that have one length and each fill a row."""
    if document_length is not None and document_length >= row:
        return Span(0, store.documents, document_length)
    return Span(0, 1, len(store))


def _cut(
    store: TokenStore, by_documents: bool, length: int | None, ratio: float, row: int
) -> tuple[Span, Span]:
    """The training span, which holds at least one row, and the tail."""
    total = len(store)
    if not by_documents:
        cut = min(max(math.floor(ratio * total), row), total - 1)
    else:
        documents = max(1, math.floor(ratio * store.documents))
        while (cut := store.document_start(documents)) < row:
            documents += 1
        if length is not None and length >= row:
            return Span(0, documents, length), Span(cut, store.documents - documents, length)
    return Span(0, 1, cut), Span(cut, 1, total - cut)
