import json

import pytest
from etils import epath

from ultrajax.data.tokenizers import load_tokenizer
from ultrajax.data.tokenizers.tiktoken_bpe import TiktokenTokenizer
from ultrajax.errors import InputError
from ultrajax.model_files import hub_model_file

TEXT = "It's the theory that they, then, thought: 12345 déjà 語。\n\n  <|endoftext|>"


def bpe(size, **keys):
    return {"type": "rust_bpe", "mergeable_vocab_size": size, **keys}


def test_the_commonest_pair_is_merged_first(open_text, tmp_path):
    tokenizer = open_text("aaab", bpe(257), block_size=1).tokenizer
    saved = json.loads((tmp_path / "cache/tokenizer.rustbpe.json").read_bytes())
    assert saved["merges"] == [{"left": 97, "right": 97, "token_id": 256}]
    assert tokenizer.encode("aaab").tolist() == [256, 97, 98]


def test_a_fitted_encoding_round_trips_and_is_saved(open_text, tmp_path):
    tokenizer = open_text(TEXT * 3, bpe(290, eos_id=299)).tokenizer
    tokenizer.save(epath.Path(tmp_path))
    loaded, ids = load_tokenizer(tmp_path), tokenizer.encode(TEXT)
    assert loaded.vocab_size == 300 and loaded.fingerprint == tokenizer.fingerprint
    assert len(ids) < 0.7 * len(TEXT.encode()) and loaded.decode([*ids, 299, 5]) == TEXT
    assert (
        open_text("other words " * 9, bpe(290, eos_id=299)).tokenizer.fingerprint
        != loaded.fingerprint
    )


def test_the_tokenizer_json_of_gpt2_gives_its_ids(open_text):
    path = hub_model_file("openai-community/gpt2", "tokenizer.json")
    tokenizer = open_text(TEXT, bpe(256, vocab_path=str(path))).tokenizer
    assert tokenizer.vocab_size == 50257
    assert tokenizer.encode(TEXT).tolist() == TiktokenTokenizer.named("gpt2").encode(TEXT).tolist()


def test_a_wrong_pattern_or_file_is_named(open_text, write):
    with pytest.raises(InputError, match=r"tokenizer\.pattern"):
        open_text(TEXT, bpe(260, pattern="("))
    with pytest.raises(InputError, match=r"vocab_path: .*v\.json holds neither"):
        open_text(TEXT, bpe(260, vocab_path=write("v.json", b"[1]")))
