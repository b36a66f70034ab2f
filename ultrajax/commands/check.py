"""Apply every rule to a config, and print it resolved, as JSON."""

import argparse
import json
import logging

from ultrajax.commands.arguments import add_config_arguments, config_from
from ultrajax.config.loading import missing_base

logger = logging.getLogger(__name__)

add_arguments = add_config_arguments


def run(args: argparse.Namespace) -> None:
    config = config_from(args)
    # No refusal: a config may be checked on another machine than the one that has the run.
    if fault := missing_base(config, always=not args.config):
        logger.warning("%s The defaults are shown in their place.", fault)
    print(json.dumps(config.to_dict(), indent=2))
