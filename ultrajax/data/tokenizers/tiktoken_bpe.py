"""Byte-pair encodings, run by tiktoken."""

import base64
import json
from typing import Any, Self

import numpy as np
import tiktoken

from ultrajax.data.tokenizers.base import REPLACEMENT, SpecialToken, Tokenizer, UnencodableText
from ultrajax.errors import InputError, UltrajaxError
from ultrajax.model_files import hub_model_file

END_OF_TEXT = "<|endoftext|>"
_GPT2_REPOSITORY = "openai-community/gpt2"
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_HIDDEN = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
_TO_LATIN1 = dict(enumerate(_HIDDEN, start=0x100))


def spelled_bytes(token: str) -> bytes:
    """GPT-2's files spell a visible Latin-1 byte as itself, and the others as U+0100 onwards."""
    return token.translate(_TO_LATIN1).encode("latin-1")


class TiktokenTokenizer(Tokenizer):
    """`tokens` maps the base64 of each token's bytes to its id, which is also its merge rank."""

    kind = "tiktoken"

    def __init__(self, pattern: str, tokens: dict[str, int], specials: dict[str, int]) -> None:
        self._arguments = {"pattern": pattern, "tokens": tokens, "specials": specials}
        ranks = {base64.b64decode(token): rank for token, rank in tokens.items()}
        if any(bytes([byte]) not in ranks for byte in range(256)):  # tiktoken would panic
            raise ValueError("the vocabulary lacks some of the 256 bytes")
        self._encoding = tiktoken.Encoding(
            self.kind, pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials
        )
        self._specials = specials
        self._known = {*ranks.values(), *specials.values()}
        self.vocab_size = self._encoding.n_vocab
        self.eos_id = specials.get(END_OF_TEXT)

    @classmethod
    def named(cls, name: str) -> Self:
        """One of tiktoken's published encodings."""
        if name == "gpt2":
            pattern, (ranks, specials) = GPT2_PATTERN, _gpt2_vocabulary()
        else:
            pattern, ranks, specials = _published_vocabulary(name)
        tokens = {base64.b64encode(token).decode(): rank for token, rank in ranks.items()}
        return cls(pattern, tokens, specials)

    @property
    def special_tokens(self) -> list[SpecialToken]:
        return [SpecialToken(index, text) for text, index in self._specials.items()]

    def _state(self) -> dict[str, Any]:
        return self._arguments

    def _encode(self, text: str) -> np.ndarray:
        try:
            return self._encoding.encode_to_numpy(text, disallowed_special=())
        except ValueError as error:  # its regular expression gives up on some enormous runs
            raise UnencodableText(f"tiktoken cannot split the text ({error}).", text, 0) from error

    def _decode(self, ids: list[int]) -> str:
        token_bytes = self._encoding.decode_single_token_bytes
        pieces = (token_bytes(i) if i in self._known else REPLACEMENT.encode() for i in ids)
        return b"".join(pieces).decode(errors="replace")


def _gpt2_vocabulary() -> tuple[dict[bytes, int], dict[str, int]]:
    """From the Hub, which more networks reach, and mirror, than tiktoken's own host."""
    path = hub_model_file(_GPT2_REPOSITORY, "tokenizer.json")
    if path is None:
        raise InputError(f"the Hub has no tokenizer.json for {_GPT2_REPOSITORY}.")
    definition = json.loads(path.read_bytes())
    specials = {token["content"]: token["id"] for token in definition["added_tokens"]}
    ranks = {
        spelled_bytes(token): rank
        for token, rank in definition["model"]["vocab"].items()
        if token not in specials
    }
    return ranks, specials


def _published_vocabulary(name: str) -> tuple[str, dict[bytes, int], dict[str, int]]:
    from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS  # type: ignore[import-untyped]

    if name not in ENCODING_CONSTRUCTORS:
        raise InputError(f"unknown encoding {name!r}; choose {', '.join(ENCODING_CONSTRUCTORS)}.")
    try:
        parts = ENCODING_CONSTRUCTORS[name]()
    except (OSError, ValueError) as error:
        raise UltrajaxError(f"cannot download the encoding {name!r} ({error}).") from error
    return parts["pat_str"], parts["mergeable_ranks"], parts["special_tokens"]
