"""Trains each family of model on character-level Shakespeare, at one size and with one recipe.

It prints a table of validation loss and speed, and plots the losses.
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

import ultrajax
from benchmarks.stepping import Stepper, random_batch
from benchmarks.threads import compilers
from ultrajax import runtime
from ultrajax.config import Config
from ultrajax.data import Data, open_data
from ultrajax.training.program import Program

RECIPE = "dragon_shakespeare"
TARGET_LOSS = 1.7
VALIDATIONS = 8

_ATTENTION = {"n_head": 4, "intermediate_size": 688, "rope_theta": 10_000}
_MAMBA = {"architecture": "mamba", "n_layer": 7}
_HEADS = {"mamba": {"d_state": 64}}
FAMILIES: dict[str, dict[str, Any]] = {
    "Transformer": {"architecture": "transformer", "n_layer": 4} | _ATTENTION,
    "Dragon": {"architecture": "dragon", "n_layer": 4, "mlp_internal_dim_multiplier": 16},
    "Mamba-1": _MAMBA | {"sequence_kernel": "mamba1_selective_scan"},
    "Mamba-2": _MAMBA | _HEADS,
    "Mamba-3": _MAMBA | _HEADS | {"sequence_kernel": "mamba3_state_space_duality"},
    "Hybrid": _MAMBA | _HEADS | _ATTENTION | {"n_layer": 6, "attention_layers": [3]},
}
# Scanned layers compile several times sooner, and compiling is most of this command's time.
_EVERY_FAMILY = {"n_embd": 256, "dropout": 0.0, "scan_layers": True}


def family_config(name: str, overrides: Sequence[str] = ()) -> Config:
    layer = ultrajax.load_config(RECIPE).to_dict() | {"model": _EVERY_FAMILY | FAMILIES[name]}
    return ultrajax.load_config(layer, overrides=overrides)


class Trial:
    """One family's run, through the trainer's own step. Creating it compiles everything."""

    def __init__(self, config: Config, data: Data) -> None:
        self.data = data
        self.program = Program(config, vocab_size=data.vocab_size, train_tokens=data.epoch_tokens)
        self.validation = list(data.validation(config.training.batch_size))
        self.losses: dict[int, float] = {}  # by step
        with compilers() as pool:
            step = pool.submit(self.program.compile_step)
            state = self.program.init_state()
            # Compiled but not run: cuDNN's graph capture fails while other threads use the GPU.
            self.program.scorer.compile(state.params, self.validation[0])
        step.result()
        self._stepper = Stepper(self.program, state)

    def train(self) -> None:
        program, steps = self.program, self.program.length.total_steps
        validated = {steps * part // VALIDATIONS for part in range(1, VALIDATIONS + 1)}
        for step, _ in enumerate(self._stepper.train(self.data), start=1):
            if step in validated:
                score = program.scorer.score(self._stepper.state.params, self.validation)
                self.losses[step] = score.loss

    @property
    def loss(self) -> float:
        return self.losses[max(self.losses)]

    def step_ms(self) -> float:
        """Timed apart from the run, so that neither data nor validation counts."""
        return self._stepper.step_ms(random_batch(self.program))


def compile_trials(names: Sequence[str], overrides: Sequence[str] = ()) -> dict[str, Trial]:
    configs = [family_config(name, overrides) for name in names]
    data = open_data(configs[0])
    with compilers(len(names)) as pool:
        return dict(zip(names, pool.map(lambda config: Trial(config, data), configs), strict=True))


def table(trials: Mapping[str, Trial], step_ms: Mapping[str, float]) -> str:
    lines = [
        "| family | parameters | MFLOP per token | validation loss | step, ms | tokens/s |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, trial in trials.items():
        program = trial.program
        tokens = program.rows_per_step * program.config.training.block_size
        lines.append(
            f"| {name} | {program.blueprint.parameter_count / 1e6:.2f}M "
            f"| {program.flops_per_token / 1e6:.0f} | {trial.loss:.3f} "
            f"| {step_ms[name]:.1f} | {round(tokens / step_ms[name]) * 1000:,} |"
        )
    return "\n".join(lines)


def plot(trials: Mapping[str, Trial], step_ms: Mapping[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for name, trial in trials.items():
        steps, losses = list(trial.losses), list(trial.losses.values())
        by_step.plot(steps, losses, marker=".", label=name)
        by_time.plot([step * step_ms[name] / 1e3 for step in steps], losses, marker=".")
    by_step.set(xlabel="step", ylabel="validation loss, nats per character")
    by_time.set(xlabel=f"seconds of training on {jax.devices()[0].device_kind}")
    by_step.legend(frameon=False)
    for axes in (by_step, by_time):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every family")
    parser.add_argument("--family", action="append", choices=FAMILIES, help="by default, all")
    parser.add_argument("--plot", type=Path, default=Path("docs/families.png"))
    options = parser.parse_args(argv)
    runtime.configure()
    trials = compile_trials(options.family or list(FAMILIES), options.overrides)
    for trial in trials.values():
        trial.train()
    step_ms = {name: trial.step_ms() for name, trial in trials.items()}
    print(table(trials, step_ms))
    plot(trials, step_ms, options.plot)
    return 0 if all(trial.loss <= TARGET_LOSS for trial in trials.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
