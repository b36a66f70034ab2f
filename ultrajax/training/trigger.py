"""The one key of a model that only the tokenizer can resolve."""

import logging
from collections.abc import Callable

from ultrajax.config import Config
from ultrajax.config.dragon import DragonConfig
from ultrajax.data.tokenizers import Tokenizer
from ultrajax.errors import InputError

logger = logging.getLogger(__name__)


def with_encoded_trigger(config: Config, tokenizer: Callable[[], Tokenizer]) -> Config:
    """With the ids of the summary memory's trigger text, so that the model needs no tokenizer."""
    model = config.model
    if not (isinstance(model, DragonConfig) and model.summary_memory.enabled):
        return config
    if (text := model.summary_memory.write_trigger_text) is None:
        return config
    setting, encoder = f"model.summary_memory.write_trigger_text = {text!r}", tokenizer()
    try:
        ids = tuple(encoder.encode(text).tolist())
    except InputError as error:
        raise InputError(f"{setting} cannot be encoded: {error}") from error
    if not ids:
        raise InputError(f"{setting} encodes to no token.")
    if encoder.unk_id in ids:
        logger.warning("%s is not all in the vocabulary, so it may never be matched.", setting)
    table = model.summary_memory.model_copy(update={"write_trigger_token_ids": ids})
    return config.model_copy(update={"model": model.model_copy(update={"summary_memory": table})})
