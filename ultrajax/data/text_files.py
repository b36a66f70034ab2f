"""The one reader of users' text, in any encoding, with any line ending read as LF."""

import codecs
import io
import json
import logging
import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import charset_normalizer

from ultrajax.errors import InputError, failure

logger = logging.getLogger(__name__)

# Stored tokens and the positions of streams rely on where a continuous text is cut.
HEAD_BYTES, CHUNK_BYTES = 4096, 1 << 20
RECORD_LIMIT = 1 << 26
_CONTROL_BYTES = bytes([*range(9), *range(14, 27)])
_MARK = "ultrajax.mark"


def _mark(error: UnicodeError) -> tuple[str, int]:
    """As "surrogateescape", but for any byte of any encoding."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error(_MARK, _mark)


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    """The whole text of a file."""
    return "".join(read_chunks(path, encoding))


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """The lines of a file, without their endings."""
    return split_lines(read_chunks(path), os.fspath(path))


def split_lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    """The lines of the text of the file `name`, without their endings."""
    unfinished: list[str] = []
    number = 1
    for chunk in chunks:
        *lines, tail = chunk.split("\n")
        check_size(sum(map(len, unfinished)) + len(lines[0] if lines else tail), name, number)
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished.clear()
            number += len(lines)
            yield from lines
        unfinished.append(tail)
    if last := "".join(unfinished):
        yield last


def check_size(size: int, name: str, number: int, unit: str = "line") -> None:
    """Refuses a record that has outgrown the limit, before it exhausts the memory."""
    if size > RECORD_LIMIT:
        raise InputError(
            f"{name}, {unit} {number}: a record is over the limit of {RECORD_LIMIT:,} characters."
            " Check the file's format, or split the record."
        )


def read_chunks(path: str | os.PathLike[str], encoding: str | None = None) -> Iterator[str]:
    """The text of a file, in chunks of bounded size."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            yield from decode(file, os.fspath(path), encoding)
    except OSError as error:
        raise failure(f"Cannot read {path}: {error.strerror or error}.", error) from error


def decode(file: BinaryIO, name: str, encoding: str | None = None) -> Iterator[str]:
    """The text of an open file, in chunks of bounded size."""
    return checked(decode_leniently(file, name, encoding), name)


def decode_leniently(file: BinaryIO, name: str, encoding: str | None) -> Iterator[str]:
    """`decode`, but bytes that are not text are left as marks, for `undecodable` to find."""
    data, following = file.read(HEAD_BYTES), file.read(CHUNK_BYTES)
    encoding = _marked_encoding(data) or encoding or guess_encoding(data + following, name)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(_MARK), True)
    try:
        yield decoder.decode(data, final=not following).removeprefix("\ufeff")
        while following:
            data, following = following, file.read(CHUNK_BYTES)
            yield decoder.decode(data, final=not following)
    except UnicodeError as error:  # as "utf-16" gives for a file without a byte-order mark
        raise InputError(f"{name} is not in dataset.encoding = {encoding!r}: {error}.") from error


def checked(chunks: Iterable[str], name: str) -> Iterator[str]:
    """Refuses the first mark that `decode_leniently` left."""
    line = 1
    for chunk in chunks:
        if fault := undecodable(chunk, f"{name}, line", line):
            raise fault
        yield chunk
        line += chunk.count("\n")


def undecodable(text: str, origin: str, number: int) -> InputError | None:
    """The fault of a text that holds a mark. It begins on line `number`."""
    try:
        _ = text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        number += text.count("\n", 0, error.start)
        return not_text(ord(text[error.start]) & 0xFF, f"{origin} {number}")
    return None


def not_text(byte: int, place: str) -> InputError:
    return InputError(
        f"{place}: byte 0x{byte:02x} is not text in the file's encoding. Save the file as UTF-8,"
        " or name its encoding in dataset.encoding."
    )


def guess_encoding(sample: bytes, name: str) -> str:
    """Of a file without a byte-order mark that begins with `sample`."""
    if is_utf8(sample):  # charset-normalizer takes some valid UTF-8 for a code page
        return "utf-8"
    if len(sample) >= HEAD_BYTES + CHUNK_BYTES and b"\0" not in sample:
        sample = sample.rpartition(b"\n")[0] or sample  # it may end within a character
    matches = charset_normalizer.from_bytes(sample, preemptive_behaviour=False)
    if (best := matches.best()) is None or best.encoding in ("ascii", "utf_8"):
        return json.detect_encoding(sample)
    # Latin code pages read almost alike, and Western Windows wrote most such files.
    western = [each for each in matches if "cp1252" in each.could_be_from_charset]
    is_western = any(m.chaos < 0.1 and m.coherence > best.coherence - 0.1 for m in western)
    encoding = "cp1252" if is_western and not best.multi_byte_usage else best.encoding
    logger.info("Reading %s as %s. If that is wrong, set dataset.encoding.", name, encoding)
    return encoding


def is_utf8(sample: bytes) -> bool:
    """Also with a few damaged bytes, for which a guess would garble every other accent."""
    if 20 * (len(sample) - len(sample.translate(None, _CONTROL_BYTES))) > len(sample):
        return False  # UTF-16 of many scripts is valid UTF-8, full of control characters
    text, _ = codecs.utf_8_decode(sample, "replace", len(sample) < HEAD_BYTES)
    damaged = text.count("\ufffd") - sample.count("\ufffd".encode())
    return 2 * damaged <= len(text) - len(text.encode("ascii", "ignore"))


def _marked_encoding(head: bytes) -> str | None:
    encoding = json.detect_encoding(head)
    return encoding if encoding in ("utf-8-sig", "utf-16", "utf-32") else None
