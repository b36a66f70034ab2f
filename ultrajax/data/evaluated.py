"""The rows on which a trained model is evaluated."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ultrajax.data.batch import Batch
from ultrajax.data.corpus import Corpus, TokenSpan
from ultrajax.data.loader import cache_faults
from ultrajax.data.opening import open_corpora
from ultrajax.data.rows import scoring_batches
from ultrajax.data.tokenizers import Tokenizer
from ultrajax.errors import InputError

if TYPE_CHECKING:
    from ultrajax.config import Config


def evaluated_batches(
    config: Config, tokenizer: Tokenizer | None, whole: bool, rows: int
) -> tuple[Tokenizer, dict[str, Iterator[Batch]]]:
    """For each source its validation rows, or the `whole` of it, in batches of at most `rows`.

    Without a `tokenizer`, the config's is built.
    """
    with cache_faults(config):
        opened = open_corpora(config, tokenizer, whole)
    block_size = config.training.block_size
    limit = None if whole else config.dataset.val_samples

    def batches(parts: list[TokenSpan]) -> Iterator[Batch]:
        for sequence, span, _ in parts:
            available = span.segments * span.blocks_per_segment(block_size)
            count = min(rows, available, limit or rows)
            yield from scoring_batches(sequence, span, block_size, count, limit)

    if whole:
        parts = {name: _everything(corpus) for name, (_, corpus) in opened.trained.items()}
    else:
        parts = {name: [stored] for name, (_, stored) in opened.validated.items()}
    if not parts:
        raise InputError(
            "dataset: nothing of it is held out. Score all of it with --split all, or give"
            " another dataset or --text FILE."
        )
    return opened.tokenizer, {name: batches(own) for name, own in parts.items()}


def _everything(corpus: Corpus) -> list[TokenSpan]:
    if not isinstance(corpus.train, TokenSpan):
        raise InputError("A stream cannot be scored whole: set dataset.streaming = false.")
    return [corpus.train, *([corpus.validation] if corpus.validation else [])]
