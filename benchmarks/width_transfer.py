"""Does a rate that is tuned at one width hold at another, with muP and without?

For each family and width it measures how far a few steps move the logits (a coordinate check),
and the final loss at each rate of a factor-2 grid. It prints a table and plots both.
"""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ultrajax
from benchmarks.threads import compilers
from ultrajax import runtime
from ultrajax.config import Config
from ultrajax.data import Data, open_data
from ultrajax.data.batch import Batch
from ultrajax.training.program import Program
from ultrajax.training.state import TrainState

WIDTHS = (128, 256, 512, 1024)
RATES = 2.0 ** np.arange(-12, -3)
FAMILIES = ("Transformer", "Mamba-2", "Dragon")
OPTIMIZERS = {"AdamW": {}, "Muon": {"name": "muon_hybrid_exp", "muon": {"enabled": True}}}
CHECK_STEPS, CHECK_RATE = 4, 2.0**-9

Result = dict[str, Any]


def config_of(family: str, optimizer: str, width: int, base: int, steps: int) -> Config:
    models: dict[str, dict[str, Any]] = {
        "Transformer": {
            "architecture": "transformer",
            "n_head": width // 64,
            "intermediate_size": 2 * width,
            "rope_theta": 10_000,
        },
        "Mamba-2": {"architecture": "mamba", "mamba": {"d_state": 32}},
        "Dragon": {"architecture": "dragon", "mlp_internal_dim_multiplier": 4, "dropout": 0.0},
    }
    # Only XLA's kernels can be mapped over runs.
    shared = {"n_layer": 2, "n_embd": width, "mup_base_width": base, "fused_kernels": False}
    schedule = {"type": "linear", "warmup_steps": "auto", "final_lr": 0}
    recipe = {"learning_rate": 1.0, "beta2": 0.95, "grad_clip_norm": 1.0, "lr_schedule": schedule}
    return ultrajax.load_config(
        {
            "dataset": {"type": "python_stdlib", "tokenizer": {"type": "byte"}},
            "model": models[family] | shared | {"scan_layers": True},
            "training": {"block_size": 64, "batch_size": 16, "max_iters": steps},
            "optimizer": recipe | OPTIMIZERS[optimizer],
        }
    )


class Trial:
    """One model at all rates at once, through the trainer's step. Creating it compiles.

    A model whose base width is its own is the ordinary one, so one step serves both.
    """

    def __init__(
        self, family: str, optimizer: str, width: int, base: int, steps: int, data: Data
    ) -> None:
        self.names = {"family": family, "optimizer": optimizer, "width": width}
        self._starts = {}
        for mup, own_base in {True: base, False: width}.items():
            program = Program(
                config_of(family, optimizer, width, own_base, steps),
                vocab_size=data.vocab_size,
                train_tokens=data.epoch_tokens,
                devices=jax.devices()[:1],
            )
            self._starts[mup] = _compiled_start(program), _hyperparameters(program)
        self._is_base = width == base
        states = jax.tree.map(
            lambda one: one.update(shape=(len(RATES), *one.shape)), program.state_shapes()
        )
        batch, numbers = program.batch_shapes(), self._starts[False][1]["run"][0]

        def step(state: TrainState, batch: Batch, numbers: jax.Array) -> Any:
            state, metrics = program.step(program.phase_at(0), state, batch, numbers)
            return state, jnp.where(metrics["skipped_steps"] > 0, jnp.nan, metrics["loss"])

        def logits(states: TrainState, batch: Batch) -> jax.Array:
            forward = program.scorer.forward
            model = forward.bind({name: runs[0] for name, runs in states.params.items()})
            return model.logits(forward(model, batch.inputs).features, forward.mode)

        steps_of_all = runtime.jit(jax.vmap(step, (0, None, 0)), program.dtype, donate_argnums=0)
        self._step = steps_of_all.lower(states, batch, numbers).compile()
        self._logits = runtime.jit(logits, program.dtype).lower(states, batch).compile()

    def run(self, batches: Sequence[Sequence[Batch]]) -> list[Result]:
        """The means over seeds, each of which has its own batches."""

        def mean(mup: bool) -> Result:
            seeds = [self.measure(mup, seed, own) for seed, own in enumerate(batches)]
            return {key: np.mean([one[key] for one in seeds], 0).tolist() for key in seeds[0]}

        with_mup = mean(True)
        without = with_mup if self._is_base else mean(False)
        return [self.names | with_mup | {"mup": True}, self.names | without | {"mup": False}]

    def measure(self, mup: bool, seed: int, batches: Sequence[Batch]) -> Result:
        start, numbers = self._starts[mup]
        words = runtime.seed_words(seed)
        states = start(words)
        before = np.asarray(self._logits(states, batches[-1]))
        for batch, values in zip(batches, numbers["check"], strict=False):
            states, _ = self._step(states, batch, values)
        change = np.asarray(self._logits(states, batches[-1])) - before
        states, losses = start(words), []
        for batch, values in zip(batches, numbers["run"], strict=True):
            states, loss = self._step(states, batch, values)
            losses.append(loss)
        # No row is seen twice, so the training loss is a held-out one.
        final = np.mean(jax.device_get(losses[-max(len(losses) // 5, 1) :]), 0)
        return {"change": float(np.sqrt(np.mean(change**2))), "losses": final.tolist()}


def _compiled_start(program: Program) -> Any:
    def start(seed: jax.Array) -> TrainState:
        state = program.init_state(program.blueprint.init(seed))
        return jax.vmap(lambda _: state)(RATES)

    return jax.jit(start).lower(runtime.seed_words(0)).compile()


def _hyperparameters(program: Program) -> dict[str, np.ndarray]:
    """[steps, rates, numbers], packed, for the run and for the coordinate check."""
    of_step = jax.vmap(lambda step: program.optimizer.hyperparameters(step).packed())
    table = np.asarray(jax.jit(of_step)(np.arange(program.length.total_steps)))
    run = np.repeat(table[:, None], len(RATES), axis=1)
    check = run[:CHECK_STEPS].copy()
    run[..., 0] *= RATES  # the rate comes first
    check[..., 0] = CHECK_RATE
    return {"run": run, "check": check}


def compile_trials(
    family: str, optimizer: str, widths: Sequence[int], steps: int, seeds: int
) -> tuple[list[Trial], list[list[Batch]]]:
    config = config_of(family, optimizer, widths[0], widths[0], steps)
    data = open_data(config)
    with contextlib.closing(data.batches(config.training.batch_size)) as rows:
        batches = jax.device_put([[next(rows)[0] for _ in range(steps)] for _ in range(seeds)])
    with compilers(len(widths)) as pool:
        trials = pool.map(lambda w: Trial(family, optimizer, w, widths[0], steps, data), widths)
        return list(trials), batches


def _by_model(results: Sequence[Result]) -> dict[str, dict[bool, list[Result]]]:
    models: dict[str, dict[bool, list[Result]]] = {}
    for result in results:
        name = f"{result['family']}, {result['optimizer']}"
        models.setdefault(name, {True: [], False: []})[result["mup"]].append(result)
    return models


def table(results: Sequence[Result]) -> str:
    lines = [
        "| model | muP | widths | change of the logits | log₂ of the best rate | its loss |",
        "|---|---|---|---|---|---|",
    ]
    for name, both in _by_model(results).items():
        for mup, runs in both.items():
            columns = (
                [f"{run['width']}" for run in runs],
                [f"{run['change']:.2f}" for run in runs],
                [f"{np.log2(RATES[np.nanargmin(run['losses'])]):.0f}" for run in runs],
                [f"{np.nanmin(run['losses']):.2f}" for run in runs],
            )
            cells = name, "yes" if mup else "no", *(", ".join(column) for column in columns)
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    models = _by_model(results)
    figure = Figure(figsize=(10, 2.2 * len(models)), layout="constrained")
    rows = figure.subplots(len(models), 3, squeeze=False, sharex="col")
    for (name, both), (check, *sweeps) in zip(models.items(), rows, strict=True):
        sweeps[1].sharey(sweeps[0])
        for (mup, runs), axes in zip(both.items(), sweeps, strict=True):
            label = "muP" if mup else "without muP"
            widths, changes = ([run[key] for run in runs] for key in ("width", "change"))
            check.loglog(widths, changes, "k.-" if mup else "k.:", label=label, base=2)
            for index, run in enumerate(runs):
                losses, color = run["losses"], f"C{index}"
                axes.semilogx(RATES, losses, color=color, label=run["width"], base=2)
                axes.plot(RATES[np.nanargmin(losses)], np.nanmin(losses), "o", color=color)
            axes.set(title=label, ylabel="loss")
        least = np.nanmin([run["losses"] for runs in both.values() for run in runs])
        sweeps[0].set_ylim(least - 0.05, least + 1)
        check.set(title=name, ylabel="change of the logits")
    rows[0][0].legend(frameon=False)
    rows[0][1].legend(frameon=False, ncols=2)
    for axes, label in zip(rows[-1], ("width", "rate", "rate"), strict=True):
        axes.set_xlabel(label)
    figure.savefig(path, dpi=80)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.width_transfer")
    parser.description = __doc__
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--optimizer", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS, help="the base first")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=1, help="to average over")
    parser.add_argument("--plot", type=Path, default=Path("docs/width_transfer.png"))
    options = parser.parse_args(argv)
    runtime.configure()
    results = []
    for optimizer in options.optimizer:
        for family in options.family:
            trials, batches = compile_trials(
                family, optimizer, options.widths, options.steps, options.seeds
            )
            results += [result for trial in trials for result in trial.run(batches)]
    print(table(results))
    plot(results, options.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
