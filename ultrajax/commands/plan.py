"""Compile the training step, also for devices that are not there, and print its needs as JSON."""

import argparse
import json

from ultrajax.commands.arguments import add_config_arguments, complete_config_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--topology",
        help="devices to compile for, such as v5p-128, t4 or h100:8 (default: this machine's)",
    )
    parser.add_argument(
        "--suggest",
        action="store_true",
        help="print a list of plans: those of the best few layouts that fit, fastest first",
    )


def run(args: argparse.Namespace) -> None:
    config = complete_config_from(args)

    from ultrajax.training.planning import plan, suggest

    report = (suggest if args.suggest else plan)(config, args.topology)
    print(json.dumps(report, indent=2))
