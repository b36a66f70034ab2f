"""Write a run's weights, config and tokenizer in Hugging Face's layout."""

import argparse
import os

from ultrajax.commands.arguments import add_run_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--output_dir", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="type of the written weights (default: float32, which loses nothing)",
    )
    parser.add_argument(
        "--adapter",
        action="store_true",
        help="write model.lora's adapters alone, in PEFT's layout, instead of adding them in",
    )


def run(args: argparse.Namespace) -> None:
    stay_on_the_host()

    from ultrajax.inference.huggingface import export_model

    export_model(
        args.run,
        args.output_dir,
        step=args.step,
        dtype=args.dtype,
        ema=args.ema,
        adapter=args.adapter,
    )


def stay_on_the_host() -> None:
    """Converting needs no accelerator, which may be too small for the model, or busy training."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
