"""The `dataset.tokenizer` table: how text becomes token ids."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, ValidationInfo, field_validator

from ultrajax.config.base import Location, Section

GPT4_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s+"
)


class TokenizerSection(Section):
    vocab_path: str | None = Field(default=None, min_length=1)
    """File of a fitted vocabulary, relative to `cache_dir`: loaded if present, else written."""


class CharTokenizerConfig(TokenizerSection):
    """One id for each character of the corpus."""

    type: Literal["char"] = "char"
    include_unknown: bool = True
    """Give unseen characters an id of their own; without it they are an error."""


class ByteTokenizerConfig(TokenizerSection):
    """One id for each byte of UTF-8."""

    type: Literal["byte"] = "byte"
    add_special_tokens: bool = True
    """Add BOS 256, EOS 257 and PAD 258."""


class PretokenizedConfig(TokenizerSection):
    """The data already holds decimal ids."""

    type: Literal["pretokenized"] = "pretokenized"
    vocab_size: int = Field(gt=0, lt=2**31)
    """Number of ids."""
    bos_id: NonNegativeInt | None = None
    """Id that begins a text."""
    eos_id: NonNegativeInt | None = None
    """Id that ends a document."""
    pad_id: NonNegativeInt | None = None
    """Id of padding."""
    unk_id: NonNegativeInt | None = None
    """Id for a piece that is not a number; without it such a piece is an error."""

    @field_validator("bos_id", "eos_id", "pad_id", "unk_id")
    @classmethod
    def _inside_vocabulary(cls, value: int | None, info: ValidationInfo) -> int | None:
        size = info.data.get("vocab_size")
        if value is not None and size is not None and value >= size:
            raise ValueError(f"must be below vocab_size ({size})")
        return value


class RustBpeConfig(TokenizerSection):
    """A byte-pair encoding, fitted on the corpus or loaded from `vocab_path`."""

    type: Literal["rust_bpe"] = "rust_bpe"
    mergeable_vocab_size: int = Field(ge=256, lt=2**31)
    """Number of ids to fit: the 256 bytes, then one for each merge."""
    pattern: str = Field(GPT4_PATTERN, min_length=1)
    """Regular expression that cuts text into the pieces inside which merges stay."""
    bos_id: int | None = Field(None, lt=2**31)
    """Id that begins a text. The vocabulary grows to hold the special ids."""
    eos_id: int | None = Field(None, lt=2**31)
    """Id that ends a document."""
    pad_id: int | None = Field(None, lt=2**31)
    """Id of padding."""
    unk_id: int | None = Field(None, lt=2**31)
    """Id that decodes to `?`. No text is encoded to it."""
    reserve_eos: bool = True
    """Without `eos_id`, take the next free id for EOS if documents or replies need an end."""


class TiktokenConfig(TokenizerSection):
    """One of tiktoken's byte-pair encodings."""

    type: Literal["tiktoken"] = "tiktoken"
    encoding: str = Field("gpt2", min_length=1)
    """Name of the encoding, such as `gpt2` or `cl100k_base`."""


class HuggingFaceTokenizerConfig(TokenizerSection):
    """A `tokenizer.json`, run by the tokenizers library."""

    type: Literal["hugging_face"] = "hugging_face"
    name: str = Field(min_length=1)
    """Hub id or folder that holds `tokenizer.json`."""
    vocab_size: int | None = Field(default=None, gt=0)
    """Leave out added tokens from this id on, for a model that has no rows for them."""


class RunTokenizerConfig(TokenizerSection):
    """The tokenizer that another run saved, with its chat template."""

    type: Literal["run"] = "run"
    path: Location
    """That run's directory."""


AnyTokenizer = (
    CharTokenizerConfig
    | ByteTokenizerConfig
    | PretokenizedConfig
    | RustBpeConfig
    | TiktokenConfig
    | HuggingFaceTokenizerConfig
    | RunTokenizerConfig
)
TokenizerConfig = Annotated[AnyTokenizer, Field(discriminator="type")]
