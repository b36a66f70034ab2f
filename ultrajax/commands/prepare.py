"""Tokenize the dataset ahead of training, and print its size as JSON."""

import argparse
import json
import logging
from collections.abc import Mapping

from ultrajax.commands.arguments import add_config_arguments, complete_config_from
from ultrajax.config import Config
from ultrajax.config.universality import UniversalityNcaConfig
from ultrajax.parallel.process_group import ProcessGroup
from ultrajax.parallel.processes import joined

logger = logging.getLogger(__name__)

add_arguments = add_config_arguments


def run(args: argparse.Namespace) -> None:
    config = complete_config_from(args)
    with joined(config) as process_group:
        summary = _prepare(config, process_group)
    if process_group.is_main:
        print(json.dumps(summary))


def _prepare(config: Config, process_group: ProcessGroup) -> Mapping[str, object]:
    if isinstance(config.dataset, UniversalityNcaConfig):
        from ultrajax.data.universality import write_corpus

        return write_corpus(config.dataset.config) if process_group.is_main else {}

    from ultrajax.data import open_data
    from ultrajax.data.stages import StagedData

    data = open_data(config, process_group)
    StagedData(config, data, process_group)  # prepares the sources of later stages
    summary = data.summary()
    if summary["train_tokens"] is None:
        logger.info(
            "A stream is read while training. To prepare it, set dataset.streaming = false."
        )
    return summary
