"""Turn Hugging Face weights into a run directory at step 0."""

import argparse

from ultrajax.commands.export_model import stay_on_the_host


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source", required=True, metavar="HUB_ID_OR_DIR", help="a Hub model's id, or a folder"
    )
    parser.add_argument(
        "--base",
        metavar="HUB_ID_OR_DIR",
        help="the model under a PEFT adapter (default: the one that the adapter names)",
    )
    parser.add_argument("--output_dir", required=True, metavar="DIR", help="a new or empty folder")


def run(args: argparse.Namespace) -> None:
    stay_on_the_host()

    from ultrajax.inference.huggingface import import_model

    import_model(args.source, args.output_dir, base=args.base)
