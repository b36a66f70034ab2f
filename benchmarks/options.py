"""Trains each model option on one short run, beside the plain model that it changes.

The figures are merged into a results file, and the table of all that it holds is printed.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import ultrajax
from benchmarks.families import FAMILIES, RECIPE
from benchmarks.stepping import Stepper
from benchmarks.timing import GIB
from ultrajax import runtime
from ultrajax.config import Config
from ultrajax.data import open_data
from ultrajax.training.memory import step_memory
from ultrajax.training.program import Program
from ultrajax.training.state import TrainState

RESULTS = Path(__file__).resolve().with_name("options.json")

Figures = dict[str, Any]
Turn = contextlib.AbstractContextManager[Any]


class Row(NamedTuple):
    """`keys` go over an overlay, and that over the family's plain model."""

    family: str
    overlay: str | None = None
    keys: tuple[str, ...] = ()


_OVERLAYS = (
    "fanout",
    "fast_steps",
    "neuron_recurrence",
    "slow_memory",
    "summary_memory",
    "mhc",
    "attention_residual",
    "block_attention_residual",
    "bitnet",
)
ROWS = {
    "dragon": Row("Dragon"),
    "dragon_reseeded": Row("Dragon", keys=("training.seed=1",)),
    **{name: Row("Dragon", name) for name in _OVERLAYS},
    "windows": Row("Dragon", "compressed_rho", ("model.rho.compression=none",)),
    "compressed_rho": Row("Dragon", "compressed_rho"),
    # In the overlay's pairs, four layers would finish no block before the last stage.
    "block_residual_cache": Row(
        "Dragon",
        "block_residual_cache",
        ("parallel.mode=single", "model.block_attention_residual.layers_per_block=1"),
    ),
    "transformer": Row("Transformer"),
    "dre": Row("Transformer", "dre"),
    "moe": Row("Transformer", "moe"),
}
_SHORT_RUN = {"training": {"max_iters": 300}, "dataset": {"val_samples": 256}}


def row_config(name: str, overrides: Sequence[str] = ()) -> Config:
    family, overlay, keys = ROWS[name]
    recipe = ultrajax.load_config(RECIPE).to_dict()
    plain = {section: recipe[section] for section in ("dataset", "training", "optimizer")}
    plain["model"] = {"n_embd": 256, "dropout": 0.0, "scan_layers": True} | FAMILIES[family]
    overlays = [f"options/{overlay}"] if overlay else []
    return ultrajax.load_config(plain, _SHORT_RUN, *overlays, overrides=[*keys, *overrides])


class Run:
    """The trainer's step is all that is compiled, because compiling takes most of the time."""

    def __init__(self, config: Config) -> None:
        self.data = data = open_data(config)
        self.program = Program(config, vocab_size=data.vocab_size, train_tokens=data.epoch_tokens)
        self.step = self.program.compile_step()
        self.validation = list(data.validation(self.program.rows_per_step))

    def sizes(self) -> Figures:
        return {
            "parameters": self.program.blueprint.parameter_count,
            "gib": round((step_memory(self.program) or 0) / GIB, 3),
        }

    def loss(self, state: TrainState) -> float:
        """After training. There is no dropout, so a step reports the loss of a held-out batch."""
        stepper = Stepper(self.program, state)
        for _ in stepper.train(self.data):
            pass
        trained = jax.device_get(stepper.state)  # each step uses up a copy
        losses = [self.step(*jax.device_put((trained, b)))[1]["loss"] for b in self.validation]
        targets = [batch.weights.sum() for batch in self.validation]
        return round(float(np.average(jax.device_get(losses), weights=targets)), 4)

    def step_ms(self, state: TrainState) -> float:
        batch = self.program.place(self.validation[0])
        return round(Stepper(self.program, state).step_ms(batch), 3)


def measure(config: dict[str, Any], trains: bool, device: Turn | None = None) -> Figures:
    runtime.configure()
    run = Run(ultrajax.load_config(config))
    timed, trained = run.program.init_state(), run.program.init_state()
    with device or contextlib.nullcontext():
        kind = run.program.device.device_kind
        figures = run.sizes() | {"step_ms": run.step_ms(timed), "step_device": kind}
        return figures | ({"loss": run.loss(trained), "loss_device": kind} if trains else {})


def measure_all(
    configs: Mapping[str, dict[str, Any]], trains: bool, jobs: int
) -> Iterator[tuple[str, Figures]]:
    """Several jobs compile in processes of their own, and take turns on the device."""
    if jobs == 1:
        yield from ((name, measure(config, trains)) for name, config in configs.items())
        return
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        device = manager.Lock()
        names = {pool.submit(measure, configs[name], trains, device): name for name in configs}
        yield from ((names[future], future.result()) for future in as_completed(names))


def table(results: Mapping[str, Figures]) -> str:
    """A figure that was not measured is a dash."""

    def cell(own: Figures, plain: Figures, key: str, form: str, change: Callable[..., str]) -> str:
        if key not in own:
            return "-"
        compares = key in plain and plain is not own
        return format(own[key], form) + (f" ({change(own[key], plain[key])})" if compares else "")

    lines = ["| run | parameters | validation loss | step, ms | GiB |", "|---|--:|--:|--:|--:|"]
    for name in filter(results.__contains__, ROWS):
        own, plain = results[name], results.get(ROWS[name].family.lower(), {})
        loss = cell(own, plain, "loss", ".3f", lambda new, old: f"{new - old:+.3f}")
        rival = plain if plain.get("step_device") == own.get("step_device") else {}
        speed = cell(own, rival, "step_ms", ".2f", lambda new, old: f"{new / old:.2f}x")
        size = f"{own['parameters'] / 1e6:.2f}M"
        lines.append(f"| `{name}` | {size} | {loss} | {speed} | {own['gib']:.2f} |")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.options", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every run")
    parser.add_argument("--run", action="append", choices=ROWS, help="by default, all")
    parser.add_argument("--no-loss", action="store_true", help="keep the recorded losses")
    parser.add_argument("--jobs", type=int, default=1, help="runs that compile at once, on a GPU")
    parser.add_argument("--output", type=Path, default=RESULTS, metavar="FILE")
    options = parser.parse_args(argv)
    try:
        names = options.run or ROWS
        configs = {name: row_config(name, options.overrides).to_dict() for name in names}
        results = dict(json.loads(options.output.read_bytes())) if options.output.exists() else {}
    except ultrajax.InputError as error:
        parser.error(str(error))
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"{options.output} is not a results file: {error}")
    if not options.output.parent.is_dir():
        parser.error(f"{options.output.parent} is not a folder")
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, not {options.jobs}")
    for name, figures in measure_all(configs, not options.no_loss, options.jobs):
        print(name, figures, file=sys.stderr)
        results[name] = results.get(name, {}) | figures
        options.output.write_text(json.dumps(results, indent=2, sort_keys=True) + "\n")
    print(table(results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
