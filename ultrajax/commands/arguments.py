"""The arguments that several commands share."""

import argparse
import logging
import re
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from ultrajax.commands import flags
from ultrajax.config import Config, idle_keys, load_config
from ultrajax.config.files import preset_files
from ultrajax.config.loading import folded, missing_base
from ultrajax.config.overrides import override_layers
from ultrajax.errors import InputError

if TYPE_CHECKING:
    from ultrajax.inference.trained import TrainedModel

logger = logging.getLogger(__name__)

_OVERRIDE = "--config."
_EXAMPLES = """\
examples:
  %(prog)s --config=quickstart
  %(prog)s --config=llama124m --config.training.max_iters=100
  %(prog)s --config=llama124m --config=mine.toml --output_dir=my-run
  %(prog)s --config=quickstart --dataset=custom --data_path=notes.txt

`ultrajax check` with the same arguments prints every key and its value."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a like-named flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        if key := re.search(r"^unrecognized arguments:.* --(\w+\.[\w.]+)", message):
            message += f"; did you mean {_OVERRIDE}{key[1]}?"
        raise InputError(f"{message}\nSee `{self.prog} --help`.")


def split_overrides(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Takes out `--config.KEY=VALUE` and `--config.KEY VALUE`, which argparse cannot declare."""
    others, overrides = [], []
    remaining = iter(argv)
    for argument in remaining:
        if not argument.startswith(_OVERRIDE):
            others.append(argument)
            continue
        if "=" not in argument:
            value = next(remaining, None)
            if value is None or value.startswith("--"):
                raise InputError(f"{argument} needs a value, as in {argument}=VALUE.")
            argument = f"{argument}={value}"
        overrides.append(argument.removeprefix(_OVERRIDE))
    return others, overrides


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        action="append",
        default=[],
        metavar="LAYER",
        help="a preset's name, or a .py, .toml, .yaml or .json file; repeat it to add a layer",
    )
    flags.add_flags(parser)
    parser.usage = "%(prog)s [--config=LAYER ...] [--config.KEY=VALUE ...] [FLAG ...]"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    presets = textwrap.fill(
        ", ".join(preset_files()), 78, initial_indent="  ", subsequent_indent="  "
    )
    description = textwrap.fill(parser.description or "", 78)
    parser.description = f"{description}\n\n{_EXAMPLES}\n\npresets:\n{presets}"


def config_from(args: argparse.Namespace) -> Config:
    config = loaded_config(args)
    if idle := idle_keys(config):
        logger.info("These keys have no effect with the other settings: %s.", ", ".join(idle))
    return config


def complete_config_from(args: argparse.Namespace) -> Config:
    """For a command that would otherwise answer for the default model or tokenizer."""
    config = config_from(args)
    if fault := missing_base(config, always=not args.config):
        raise InputError(fault)
    return config


def loaded_config(args: argparse.Namespace, more_overrides: Sequence[str] = ()) -> Config:
    if not (args.config or args.flags or args.overrides):
        raise InputError("No config was given. Try --config=quickstart.")
    alone = not args.config
    keys = flags.keys_of(args.flags, alone=alone)
    if "dataset.type" in keys:
        keys = _tokenizer_keys(folded(args.config).get("dataset")) | keys
    layers = [*args.config, *override_layers(keys, [Config])]
    if not alone and "warmup_steps" in args.flags:
        layers.insert(0, {"optimizer": {"lr_schedule": {"type": "constant"}}})
    defaults = flags.DEFAULTS if alone else None
    return load_config(*layers, overrides=[*args.overrides, *more_overrides], defaults=defaults)


def _tokenizer_keys(dataset: Any) -> dict[str, Any]:
    """What `--dataset` keeps of the table that it replaces. A vocabulary may lie in the cache."""
    kept = ("tokenizer", "add_bos", "chat_template", "cache_dir")
    table = dataset if isinstance(dataset, dict) else {}
    return {f"dataset.{key}": table[key] for key in kept if key in table}


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--run", required=True, metavar="DIR", help="a run directory")
    parser.add_argument(
        "--step",
        type=_step,
        metavar="N|best",
        help="that step, or the one with the lowest validation loss (default: the newest)",
    )
    parser.add_argument(
        "--ema", action="store_true", help="the weights' moving average (training.ema_decay)"
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command that computes with a run's model."""
    add_run_arguments(parser)
    parser.add_argument(
        "--precision", metavar="TYPE", help="such as float32 (default: training.precision)"
    )
    parser.add_argument(
        "--devices",
        type=int,
        metavar="N",
        help="shard the weights over this many (default: one, or all if they need more)",
    )


def model_from(args: argparse.Namespace) -> "TrainedModel":
    from ultrajax.inference.trained import load_run

    return load_run(
        args.run, args.step, precision=args.precision, devices=args.devices, ema=args.ema
    )


def _step(text: str) -> int | Literal["best"]:
    if text == "best":
        return "best"
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a step number nor 'best'")
    return int(text)
