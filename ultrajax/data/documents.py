"""What every source of text comes down to: files of documents, not yet read."""

import dataclasses
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from ultrajax.data.bad_records import check_bad_records
from ultrajax.data.cache import digest
from ultrajax.data.first_format import Former

Message = dict[str, Any]
"""A turn of a conversation, with `role` and `content`."""
Tools = Sequence[dict[str, Any]] | None
"""The functions that the assistant may call, as JSON schemas."""


class Piece(NamedTuple):
    """A document, or a slice of a long one. One without content is skipped and counted."""

    content: str | np.ndarray  # text, or int[n] token ids
    origin: str  # for messages, such as "a.csv, line", which `number` follows
    number: int
    mask: np.ndarray | None = None  # bool[n], with ids: False where the id is no target
    begins: bool = True  # its document
    ends: bool = True
    verbatim: bool = False  # its line breaks are those of the file
    messages: Sequence[Message] | None = None  # to be encoded in place of the content
    tools: Tools = None  # with messages
    held_out: bool = False
    fault: str | None = None  # why a malformed record, which has no content, cannot be read
    task_record: Any = None  # a preference pair or a prompt, which stands in place of the content
    second_start: int | None = None  # with ids: where another document begins in them
    group: str | None = None  # pieces that have the same are held out together

    @property
    def hashed(self) -> str | np.ndarray:
        """What decides whether it is held out."""
        return self.group or self.content

    @property
    def completes_document(self) -> bool:
        return self.ends and len(self.content) > 0


Pieces = Generator[Piece, None, None]


class SourceFile(NamedTuple):
    """A file, as pieces."""

    name: str
    key: str  # changes whenever the pieces do, and not when the file moves
    size: int  # bytes
    pieces: Callable[[int], Pieces]  # all but so many leading ones
    content_key: str  # names the bytes, however they are read
    is_continuous: bool = False  # all of it is one text
    former: Former | None = None


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    """For messages."""
    train: Sequence[SourceFile]
    validation: Sequence[SourceFile] = ()
    test: Sequence[SourceFile] = ()
    """Neither trained nor validated on."""
    marks_held_out: bool = False
    """Whether some pieces of the training files are `held_out`."""
    append_eos: bool = False
    skip_bad_records: int = 0
    max_records: int | None = None
    min_tokens: int = 1
    """Shorter documents are skipped."""
    split_by_documents: bool = False
    """Whether the ratio is one of documents, rather than of tokens."""
    streaming: bool = False
    long_conversations: str | None = None
    """Set if the documents are conversations: `cut` or `drop` one too long for a row."""
    holds_pairs: bool = False
    """Whether each record is two documents: a chosen side and a rejected one."""
    correction: str | None = None
    """Set if format 1 read the same files otherwise."""

    @property
    def corrections(self) -> list[str]:
        reread = [file.name for file in self.train if file.former and file.former.is_reread]
        return [*filter(None, [self.correction]), *(f"{name} is read anew" for name in reread[:1])]

    @property
    def is_chat(self) -> bool:
        return self.long_conversations is not None

    @property
    def key(self) -> str:
        """Changes whenever the text does."""
        keys = [[file.key for file in files] for files in (self.train, self.validation)]
        return digest(keys, self.max_records)

    def pieces(self, files: Sequence[SourceFile]) -> Pieces:
        """The pieces of those files, up to `max_records`. Files beyond that are not opened."""
        documents = faults = 0
        for file in files:
            with closing(file.pieces(0)) as pieces:
                for piece in pieces:
                    if piece.fault:
                        check_bad_records([piece.fault], self.skip_bad_records, faults)
                        faults += 1
                    yield piece
                    documents += piece.completes_document
                    if documents == self.max_records:
                        return

    def texts(self) -> Iterator[str]:
        """All that a tokenizer is fitted on."""
        for files in (self.train, self.validation):
            yield from (p.content for p in self.pieces(files) if isinstance(p.content, str))
