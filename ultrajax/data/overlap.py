"""Documents that stand in two places, and would be both trained and validated on.

A source's leading documents tell whether it overlaps with another, so that a large corpus need not
be read for that, nor tokenized again when its neighbours change.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any

from ultrajax.data.cache import digest
from ultrajax.data.corpus import Corpus
from ultrajax.data.documents import Piece, Pieces, Source, SourceFile
from ultrajax.data.holdout import Holdout, content_bytes, is_few_texts
from ultrajax.data.mirror import fetch_or_make
from ultrajax.data.store_part import TokenCache
from ultrajax.errors import InputError

logger = logging.getLogger(__name__)

_COMPARED_CHARACTERS = 1 << 23


def without_copies(source: Source, validated: Sequence[Source], cache: TokenCache) -> Source:
    """`source`, skipping the training documents that the validation files of any of those hold."""
    if not (validated and source.train):
        return source
    keys = sorted(
        {(file.key, each.max_records or 0) for each in validated for file in each.validation}
    )

    def held_out(limit: float) -> set[str]:
        return {mark for each in validated for mark in _marks(each, each.validation, limit)}

    def compare() -> bool:
        leading = _marks(source, source.train, _COMPARED_CHARACTERS)
        return not leading.isdisjoint(held_out(_COMPARED_CHARACTERS))

    if not _remembered(cache, ["copies", source.key, keys], compare):
        return source
    logger.warning("%s has copies of validation documents, which are not trained on.", source.name)
    all_held_out = functools.cache(lambda: held_out(math.inf))

    def filtered(file: SourceFile) -> SourceFile:
        def pieces(skip: int) -> Pieces:
            marks = all_held_out()
            with closing(file.pieces(skip)) as own:
                for piece in own:
                    is_copy = len(piece.content) and _mark(piece) in marks
                    yield Piece("", piece.origin, piece.number) if is_copy else piece

        return file._replace(key=digest(file.key, keys), pieces=pieces)

    train = [
        file if file.is_continuous else filtered(file)
        for file in source.train
        if not (file.is_continuous and file.content_key in all_held_out())
    ]
    if not train:
        raise InputError(f"dataset: {source.name} has only copies of validation files.")
    return dataclasses.replace(source, train=train)


def agreed_holdouts(
    sources: Sequence[Source | None], holdouts: Sequence[Holdout], cache: TokenCache
) -> list[Holdout]:
    """`holdouts`, with one and the same for all the sources of a run that overlap."""
    texts = {index: each for index, each in enumerate(sources) if each and each.train}
    ratios = {i: 1.0 if each.validation else holdouts[i].ratio for i, each in texts.items()}
    if len(texts) < 2 or min(ratios.values()) == 1:
        return list(holdouts)

    def compare() -> list[int]:
        marks = {i: _marks(each, each.train, _COMPARED_CHARACTERS) for i, each in texts.items()}
        pairs = [
            (a, b)
            for a, b in itertools.combinations(texts, 2)
            if marks[a] & marks[b] and (texts[a].key, ratios[a]) != (texts[b].key, ratios[b])
        ]
        return sorted({*itertools.chain(*pairs)})

    group = _remembered(cache, [(i, each.key, ratios[i]) for i, each in texts.items()], compare)
    if not group:
        return list(holdouts)
    ratio = max(ratios[index] for index in group)
    shared = "texts" if all(is_few_texts(texts[index]) for index in group) else "documents"
    logger.log(
        logging.INFO if ratio == min(ratios[index] for index in group) else logging.WARNING,
        "%s share documents, so they hold out the same ones, with train_split_ratio = %g.",
        " and ".join(texts[index].name for index in group),
        ratio,
    )
    return [
        holdout._replace(ratio=ratio, shared=shared) if index in group else holdout
        for index, holdout in enumerate(holdouts)
    ]


class TrainedPrompts:
    """Those of a run's pairs or prompts. A record with one of them is no fair test of the model."""

    def __init__(self, corpora: Iterable[Corpus]) -> None:
        self._records = [corpus.prompts for corpus in corpora if corpus.prompts]

    @functools.cached_property
    def _marks(self) -> set[bytes]:
        return {hashlib.sha256(ids).digest() for each in self._records for ids in each.trained()}

    def left_out_of(self, corpus: Corpus, name: str) -> Corpus:
        """Of its validation. The training rows stay, since a resume needs the same ones."""
        if not (corpus.prompts and corpus.validation):
            return corpus
        seen = [hashlib.sha256(ids).digest() in self._marks for ids in corpus.prompts.held_out()]
        if not any(seen):
            return corpus
        message = "%d of the %d held-out records of %s are not scored: their prompt is trained on."
        logger.warning(message, sum(seen), len(seen), name)
        rest = [number for number, is_seen in enumerate(seen) if not is_seen]
        validation, tokens = corpus.prompts.chosen(rest) if rest else (None, 0)
        summary = corpus.summary | {"validation_tokens": tokens}
        return dataclasses.replace(corpus, validation=validation, summary=summary)


def _remembered(cache: TokenCache, key: object, compute: Callable[[], Any]) -> Any:
    """One process computes it for all, once."""
    note = cache.folder / "overlaps" / digest(key)
    fetch = functools.partial(fetch_or_make, note, lambda: json.dumps(compute()).encode())
    return cache.process_group.broadcast("overlap", lambda: json.loads(fetch()))


def _marks(source: Source, files: Sequence[SourceFile], limit: float) -> set[str]:
    """Names for the files, and for their documents up to `limit` characters."""
    marks, size = {file.content_key for file in files}, 0
    with closing(source.pieces([file for file in files if not file.is_continuous])) as pieces:
        for piece in pieces:
            if piece.completes_document:
                marks.add(_mark(piece))
            if (size := size + len(piece.content)) >= limit:
                break
    return marks


def _mark(piece: Piece) -> str:
    return hashlib.sha256(content_bytes(piece.content)).hexdigest()[:24]
