"""Train a run for each combination of some keys' values, and print them as JSON, best first."""

import argparse
import functools
import json
import logging
import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ultrajax.commands.arguments import add_config_arguments, loaded_config
from ultrajax.config import Config, idle_keys
from ultrajax.config.grid import Combination, combinations
from ultrajax.config.loading import folded
from ultrajax.errors import InputError, UltrajaxError

if TYPE_CHECKING:
    from ultrajax.training.sweep import Outcome

logger = logging.getLogger(__name__)

_OWN_KEYS = ("logging.output_dir", "training.launch_mode")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vary",
        action="append",
        required=True,
        metavar="KEY=[A,B,...]",
        help="a key and its values; repeat it for a grid",
    )
    sharing = parser.add_mutually_exclusive_group()
    sharing.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="train this many runs at a time, each on an equal share of the GPUs "
        "(default: 1, but small runs on a CPU overlap)",
    )
    sharing.add_argument(
        "--index", type=int, metavar="I", help="train only this run of the grid, counted from 0"
    )
    add_config_arguments(parser)
    parser.usage = "%(prog)s [train's arguments] --vary KEY=[A,B,...] ... --output_dir DIR"


def run(args: argparse.Namespace) -> None:
    grid = combinations(args.vary)
    if args.jobs is not None and args.jobs < 1:
        raise InputError(f"--jobs {args.jobs} must be at least 1.")
    if args.index is not None:
        if not 0 <= args.index < len(grid):
            raise InputError(f"--index {args.index} must be from 0 to {len(grid) - 1}.")
        grid = [grid[args.index]]
    configs = _configs(args, grid)

    from ultrajax.training.sweep import train_in_process
    from ultrajax.training.sweep_workers import train_side_by_side

    outcomes: dict[str, Outcome] = {}

    def record(name: str, outcome: "Outcome") -> None:
        outcomes[name] = outcome
        if outcome.error:
            logger.warning("%s (%s): %s", name, outcome.status, outcome.error)

    if args.jobs in (None, 1):
        train_in_process(configs, record, overlaps=args.jobs is None)
    else:
        train_side_by_side(configs, record, args.jobs, functools.partial(folded, args.config))
    _print_ranked(grid, configs, outcomes)
    statuses = [outcome.status for outcome in outcomes.values()]
    if faults := statuses.count("failed") + statuses.count("refused"):
        kind = UltrajaxError if "failed" in statuses else InputError
        raise kind(f"{faults} of {len(statuses)} runs failed. The same command tries them again.")


def _configs(args: argparse.Namespace, grid: list[Combination]) -> dict[str, Config]:
    """By the runs' names. One faulty combination refuses them all, before anything is written."""
    from ultrajax.runs.files import absolute
    from ultrajax.runs.layout import is_run

    def load(one: Combination, *more: str) -> Config:
        try:
            return loaded_config(args, [*one.overrides, *more])
        except InputError as error:
            raise InputError(f"With {', '.join(one.overrides)}: {error}") from None

    if own := [key for key in _OWN_KEYS if key in grid[0].values]:
        raise InputError(f"--vary cannot change {own[0]}, which the sweep sets for each run.")
    first = load(grid[0])
    folder, run_name = first.logging.output_dir, first.logging.run_name
    if folder is None:
        raise InputError("A sweep needs --output_dir, the folder that will hold its runs.")
    if is_run(path := absolute(folder)) or (path.exists() and not path.is_dir()):
        raise InputError(f"--output_dir {folder} must be a folder for runs, not a run or a file.")
    if first.training.resume_run_dir is not None:
        raise InputError("A sweep resumes its own runs, and takes no training.resume_run_dir.")
    has_hosts = first.parallel.cluster != "none" or first.parallel.data.collective_global_address
    if has_hosts and args.index is None:
        raise InputError("Processes that train one run together fail together. Give an --index.")
    configs = {}
    for one in grid:
        keys = {
            "logging.output_dir": os.path.join(folder, one.name),
            "training.launch_mode": "resume_latest_checkpoint_if_present",
        }
        if run_name and "logging.run_name" not in one.values:
            keys["logging.run_name"] = f"{run_name}/{one.name}"
        quoted = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in keys.items())
        configs[one.name] = load(one, *quoted)
    if idle := set.intersection(*(set(idle_keys(config)) for config in configs.values())):
        level = logging.WARNING if idle & grid[0].values.keys() else logging.INFO
        logger.log(level, "These keys have no effect in any run: %s.", ", ".join(sorted(idle)))
    return configs


def _print_ranked(
    grid: list[Combination], configs: Mapping[str, Config], outcomes: Mapping[str, "Outcome"]
) -> None:
    def rank(one: Combination) -> tuple[bool, float]:
        status, loss, _ = outcomes[one.name]
        return status != "finished", math.inf if loss is None else loss

    for one in sorted(grid, key=rank):
        line = {"run": configs[one.name].logging.output_dir, "values": one.values}
        print(json.dumps(line | outcomes[one.name]._asdict()))
