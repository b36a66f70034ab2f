"""A `tokenizer.json`, run by the tokenizers library."""

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, Self, cast

import numpy as np
import tokenizers
from numpy.typing import ArrayLike

from ultrajax.data.tokenizers.base import REPLACEMENT, SpecialToken, Tokenizer
from ultrajax.errors import InputError
from ultrajax.model_files import CONFIG, DEFINITION, SETTINGS, ModelFiles


class HuggingFaceTokenizer(Tokenizer):
    """`definition` is the content of a `tokenizer.json`."""

    kind = "hugging_face"

    def __init__(
        self,
        definition: dict[str, Any],
        bos_id: int | None = None,
        eos_id: int | None = None,
        pad_id: int | None = None,
    ) -> None:
        self._definition = definition
        unlimited = json.dumps(definition | {"padding": None, "truncation": None})
        self._options = {"add_special_tokens": False}
        try:
            self._backend = cast(Any, tokenizers.Tokenizer.from_str(unlimited))
            if hasattr(self._backend, "compile"):  # tokenizers 1.0 and later
                self._backend = self._backend.compile()
                self._options["encode_special_tokens"] = True
            else:
                self._backend.encode_special_tokens = True
            self.vocab_size = max(self._backend.get_vocab().values()) + 1
        except Exception as error:  # the library raises plain Exceptions
            raise InputError(f"tokenizer.json does not define a tokenizer: {error}") from error
        self.bos_id, self.eos_id, self.pad_id = bos_id, eos_id, pad_id

    @classmethod
    def named(cls, name: str, vocab_size: int | None = None) -> Self:
        """The tokenizer in a folder or, if there is no such folder, of a Hub model.

        Added tokens from id `vocab_size` on are left out: Gemma 3's small models have no row for
        the token of an image.
        """
        files = ModelFiles(name)
        definition = files.table(DEFINITION)
        if not definition:
            raise InputError(f"{name!r} has no {DEFINITION}, or there is no such model.")
        tokenizer = cls(definition)
        if vocab_size and tokenizer.vocab_size > vocab_size:
            kept = [
                token for token in definition.get("added_tokens", []) if token["id"] < vocab_size
            ]
            tokenizer = cls(definition | {"added_tokens": kept})
        settings = files.table(SETTINGS)
        # Older models, GPT-2 among them, state their special ids only in the model's config.
        model = {} if settings.get("eos_token") else files.table(CONFIG)
        tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id = (
            tokenizer._special_id(settings.get(f"{role}_token") or model.get(f"{role}_token_id"))
            for role in ("bos", "eos", "pad")
        )
        return tokenizer

    @property
    def special_tokens(self) -> list[SpecialToken]:
        roles = set(self.special_ids.values())
        added = [
            SpecialToken(token["id"], token["content"], token["lstrip"], token["rstrip"])
            for token in self._definition.get("added_tokens", [])
            if token["special"] or token["id"] in roles
        ]
        plain = roles - {token.id for token in added}
        return added + [SpecialToken(index, self._backend.id_to_token(index)) for index in plain]

    @property
    def adds_bos(self) -> bool:
        """Whether the definition's post-processor begins each text with BOS."""
        return list(self._backend.encode("", add_special_tokens=True).ids[:1]) == [self.bos_id]

    @property
    def without_prefix_space(self) -> Tokenizer:
        return self._unprefixed or self

    @functools.cached_property
    def _unprefixed(self) -> Tokenizer | None:
        steps = {key: self._definition.get(key) for key in ("normalizer", "pre_tokenizer")}
        changed = {key: _without_prefix(step) for key, step in steps.items()}
        return None if changed == steps else HuggingFaceTokenizer(self._definition | changed)

    def spell(self, ids: ArrayLike) -> str:
        return self._decode_any(np.asarray(ids, np.int64).tolist())

    def encode_segment(self, text: str, first: bool) -> np.ndarray:
        return (self if first else self._for_later_text).encode(text)

    @functools.cached_property
    def _for_later_text(self) -> Tokenizer:
        """SentencePiece's heirs put a space before a text, but not after a special token."""
        steps = json.dumps(self._definition.get("pre_tokenizer"))
        later = steps.replace('"prepend_scheme": "first"', '"prepend_scheme": "never"')
        if later == steps:
            return self
        return HuggingFaceTokenizer(self._definition | {"pre_tokenizer": json.loads(later)})

    def _special_id(self, token: object) -> int | None:
        """The id of a special token, which the files give as text, as a table or as an id."""
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str):
            token = self._backend.token_to_id(token)
        return token if isinstance(token, int) and 0 <= token < self.vocab_size else None

    def _state(self) -> dict[str, Any]:
        specials = {"bos_id": self.bos_id, "eos_id": self.eos_id, "pad_id": self.pad_id}
        return {"definition": self._definition, **specials}

    def _encode(self, text: str) -> list[int]:
        return list(self._backend.encode(text, **self._options).ids)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch(list(texts), **self._options)
        return [np.asarray(encoding.ids, np.int32) for encoding in encodings]

    def _decode(self, ids: list[int]) -> str:
        text = str(self._backend.decode(ids, skip_special_tokens=False))
        if REPLACEMENT in text and self._byte_ids:
            return str(self._backend.decode(self._valid_utf8(ids), skip_special_tokens=False))
        return text

    @functools.cached_property
    def _byte_ids(self) -> list[int]:
        """The token of each byte, if the tokenizer has byte fallback."""
        ids = [self._backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        return [] if None in ids else ids

    def _valid_utf8(self, ids: list[int]) -> list[int]:
        """For one stray byte the library would replace a whole run of byte tokens."""
        bytes_of = {index: byte for byte, index in enumerate(self._byte_ids)}
        result: list[int] = []
        for are_bytes, run in itertools.groupby(ids, bytes_of.__contains__):
            if are_bytes:
                valid = bytes(bytes_of[index] for index in run).decode(errors="replace").encode()
                result += [self._byte_ids[byte] for byte in valid]
            else:
                result += run
        return result


def _without_prefix(step: Any) -> Any:
    """A normalizer or a pre-tokenizer, changed to put no space before a text."""
    match step:
        case {"type": "Sequence"}:
            key = "normalizers" if "normalizers" in step else "pretokenizers"
            return step | {key: [*filter(None, map(_without_prefix, step[key]))]}
        case {"type": "Prepend"}:
            return None
        case {"type": "Metaspace"}:
            kept = {key: value for key, value in step.items() if key != "add_prefix_space"}
            return kept | {"prepend_scheme": "never"}
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return step | {"add_prefix_space": False}
    return step
