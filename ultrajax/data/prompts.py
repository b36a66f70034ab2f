"""Prompts for a model to complete. They stay in memory, since rewards need their whole records.

The rows of such a corpus hold only a prompt's number in one list, which all sources share. So
prompts are shuffled, mixed, validated and resumed as any rows are.
"""

import hashlib
import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from ultrajax.data.bad_records import check_bad_records, list_bad_records
from ultrajax.data.batch import Batch
from ultrajax.data.chat.task_records import encode_text
from ultrajax.data.corpus import Corpus, RecordPrompts, TokenSpan, summarize
from ultrajax.data.documents import Piece
from ultrajax.data.encoding import Encoder
from ultrajax.data.holdout import Holdout, with_holdout
from ultrajax.data.records.rendering import as_json
from ultrajax.data.rows import Span
from ultrajax.data.sequence import TokenSequence
from ultrajax.data.store_part import TokenCache
from ultrajax.errors import InputError

logger = logging.getLogger(__name__)

_OPENING = re.compile(r"<think>\s*(</think>\s*)?\Z")
_OPENING_TOKENS = 32  # enough if each is one character


class Prompt(NamedTuple):
    ids: np.ndarray  # int32[n], up to where the completion begins
    record: dict[str, Any]
    origin: str  # for messages, such as "a.jsonl, line 3"
    opening: str = ""  # the `<think>`, or the empty thought, with which it begins the reply


class PromptList:
    def __init__(self, block_size: int, completion_tokens: int, group_size: int) -> None:
        self._block_size, self._group_size = block_size, group_size
        self._longest = block_size - completion_tokens
        self._prompts: list[Prompt] = []

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self._prompts)

    def of(self, batch: Batch) -> list[Prompt]:
        """Those that a batch's rows name. Rows of padding name none."""
        return [self._prompts[n] for n in batch.inputs[batch.weights[:, 0] > 0, 0].tolist()]

    def corpus(self, encoder: Encoder, holdout: Holdout, cache: TokenCache) -> Corpus:
        """Adds a source's prompts. One that is too long is dropped, never cut."""
        source = encoder.source
        found, bad = _read(encoder, holdout, cache)
        train, held_out = ([p for p in side if 0 < len(p.ids) <= self._longest] for side in found)
        room = (
            f"{self._longest} tokens that training.block_size leaves beside "
            "training.task.max_completion_tokens"
        )
        if dropped := sum(map(len, found)) - len(train) - len(held_out):
            logger.warning("%d prompts of %s exceed the %s: dropped.", dropped, source.name, room)
        if not (train if source.train else held_out):
            within = f" within the {room}" if dropped else ""
            raise InputError(f"dataset: {source.name} holds no prompt{within}.")
        if holdout.by == "tail" and not source.validation:
            count = max(1, math.floor(holdout.ratio * len(train)))
            train, held_out = train[:count], train[count:]
        content, encode = hashlib.sha256(), json.JSONEncoder(default=as_json).encode
        for prompt in train:
            content.update(encode([prompt.ids.tolist(), prompt.record]).encode())
        tokens, held_out_tokens = (sum(len(p.ids) for p in side) for side in (train, held_out))

        def chosen(numbers: Sequence[int]) -> tuple[TokenSpan, int]:
            prompts = [held_out[number] for number in numbers]
            return self._added(prompts), sum(len(prompt.ids) for prompt in prompts)

        return Corpus(
            self._added(train),
            self._added(held_out) if held_out else None,
            content.hexdigest(),
            summarize(len(train) + len(held_out), tokens, held_out_tokens, bad)
            | {"dropped_prompts": dropped},
            len(train) * self._group_size * self._block_size,
            prompts=RecordPrompts(
                lambda: (prompt.ids.tobytes() for prompt in train),
                lambda: (prompt.ids.tobytes() for prompt in held_out),
                chosen,
            ),
        )

    def _added(self, prompts: list[Prompt]) -> TokenSpan:
        numbers = _Numbers(len(self._prompts), Span(0, len(prompts), self._block_size + 1))
        self._prompts += prompts
        return TokenSpan(numbers, numbers.span)


class _Numbers(TokenSequence):
    """Each segment of `span` repeats its own number, which counts from `first`."""

    def __init__(self, first: int, span: Span) -> None:
        self._first, self.span = first, span

    def __len__(self) -> int:
        return self.span.tokens

    def gather(self, offsets: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ids = (self._first + offsets[:, None] // self.span.length).astype(np.int32).repeat(width, 1)
        return ids, np.zeros(ids.shape, bool), np.ones(ids.shape, bool)


def _read(
    encoder: Encoder, holdout: Holdout, cache: TokenCache
) -> tuple[tuple[list[Prompt], list[Prompt]], int]:
    """The prompts to train on and the held-out ones, and the number of bad records."""
    source = with_holdout(encoder.source, holdout, cache)
    sides: tuple[list[Prompt], list[Prompt]] = [], []
    faults: list[str] = []
    for validates, files in enumerate((source.train, source.validation)):
        with closing(source.pieces(files)) as pieces:
            for piece in pieces:
                try:
                    if piece.fault:
                        raise InputError(piece.fault)
                    if piece.task_record:
                        sides[validates or piece.held_out].append(_prompt(piece, encoder))
                except InputError as error:
                    check_bad_records([str(error)], source.skip_bad_records, len(faults))
                    faults.append(str(error))
    list_bad_records(faults, source.skip_bad_records)
    return sides, len(faults)


def _prompt(piece: Piece, encoder: Encoder) -> Prompt:
    (text, record), origin = piece.task_record, f"{piece.origin} {piece.number}"
    try:
        if encoder.chat is None:
            ids = encode_text(text, encoder.tokenizer)
        else:
            ids = np.array(encoder.chat.prompt(text, piece.tools), np.int32)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error
    opening = _OPENING.search(encoder.tokenizer.spell(ids[-_OPENING_TOKENS:]))
    return Prompt(ids, record, origin, opening[0] if opening else "")
