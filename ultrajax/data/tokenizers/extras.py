"""What travels with a tokenizer from a Hub model, through runs, to an export."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from ultrajax.data.text_files import read_text
from ultrajax.model_files import CONFIG, GENERATION, SETTINGS, TEMPLATE, ModelFiles, valid_ids


@dataclasses.dataclass(frozen=True)
class Extras:
    """None of it changes the ids of a text. The fields are a stored format."""

    chat_template: str | None = None
    stop_ids: Sequence[int] = ()  # that end a generated text, as EOS does
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # tokenizer_config.json
    generation: dict[str, Any] = dataclasses.field(default_factory=dict)  # generation_config.json
    model_type: str | None = None
    expects_bos: bool = False  # each document and each prompt begins with it

    @classmethod
    def read(cls, files: ModelFiles, vocab_size: int, adds_bos: bool = False) -> Self:
        """`adds_bos` is what tokenizer.json does, which `add_bos_token` overrules."""
        settings, generation, model = map(files.table, (SETTINGS, GENERATION, CONFIG))
        template = settings.pop("chat_template", None)
        if (path := files.file(TEMPLATE)) is not None:
            template = read_text(path)
        elif isinstance(template, list):  # several, by name
            template = {each.get("name"): each.get("template") for each in template}.get("default")
        listed = (valid_ids(table.get("eos_token_id"), vocab_size) for table in (generation, model))
        stops = [*dict.fromkeys(index for ids in listed for index in ids)]
        stated = settings.get("add_bos_token")
        expects_bos = stated if isinstance(stated, bool) else adds_bos
        return cls(template, stops, settings, generation, model.get("model_type"), expects_bos)
