"""Whole runs on this machine's Python sources, compared by their validation loss.

`precision`: does a narrower type end within 1% of bfloat16's loss?
`recipe`: how soon does `recipe124m` reach the loss that `llama124m` ends at?
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import ultrajax
from benchmarks import results
from benchmarks.case import Peer
from benchmarks.python_sources import Corpus
from benchmarks.stepping import Stepper
from benchmarks.threads import compilers
from benchmarks.timing import Measurement
from ultrajax import runtime
from ultrajax.training.program import Program

# About the smallest model that multiplies in float8, on 50M tokens.
SMALL: dict[str, Any] = {
    "model.n_layer": 2,
    "model.n_embd": 1024,
    "model.n_head": 8,
    "model.intermediate_size": 2816,
    "model.vocab_size": 8192,
    "training.max_iters": 1526,
    "training.precision": "bfloat16",
}
VARIANTS: dict[str, dict[str, Any]] = {
    "float8": {"training.precision": "float8"},
    "bfloat16_state": {"optimizer.state_dtype": "bfloat16"},
    "no_master": {"optimizer.state_dtype": "bfloat16", "optimizer.master_weights": False},
}
LOSS_TOLERANCE = 0.01
RECIPE, BASELINE = "recipe124m", "llama124m"
LONGEST_TIME_SHARE = 0.65
RECIPE_VALIDATIONS = 10


class Point(NamedTuple):
    step: int
    seconds: float  # of wall time in training steps, without compilation and validation
    val_loss: float


class Trial:
    """The trainer's own step and scorer under a preset. It holds no array between runs."""

    def __init__(self, preset: str, overrides: Mapping[str, Any]) -> None:
        self._preset, self._overrides = preset, overrides
        self.program = self._program({})

    def _program(self, overrides: Mapping[str, Any]) -> Program:
        config = ultrajax.load_config(self._preset, overrides={**self._overrides, **overrides})
        assert config.model.vocab_size
        return Program(
            config,
            vocab_size=config.model.vocab_size,
            train_tokens=10**9,
            devices=jax.devices()[:1],
        )

    def compile(self) -> None:
        program = self.program
        program.compile_step()
        program.compile_init()
        batch = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), program.batch_shapes())
        program.scorer.compile(program.state_shapes().params, batch)

    def run(self, corpus: Corpus, seed: int, validations: int = 1) -> list[Point]:
        """A whole run, validated at even intervals and at its end."""
        program = self._program({"training.seed": seed})
        program.adopt(self.program)
        rows, length = program.rows_per_step, program.config.training.block_size
        steps = program.length.total_steps
        batches = corpus.batches(rows, length, steps, seed)
        held_out = corpus.validation_batches(rows, length)
        stepper = Stepper(program)
        stepper.wait()
        points, seconds, done = [], 0.0, 0
        for end in np.linspace(0, steps, validations + 1, dtype=int)[1:].tolist():
            start = time.perf_counter()
            for batch in itertools.islice(batches, end - done):
                stepper.step(program.place(batch))
            stepper.wait()
            seconds, done = seconds + time.perf_counter() - start, end
            loss = program.scorer.score(stepper.state.params, held_out).loss
            points.append(Point(end, seconds, loss))
        return points


def prepare(trials: Sequence[Trial], roots: Sequence[Path] | None = None) -> Corpus:
    """Tokenizes the text while the trials compile."""
    with compilers() as pool:
        compiling = [pool.submit(trial.compile) for trial in trials]
        corpus = Corpus.load(trials[0].program.blueprint.vocab_size, roots)
    for future in compiling:
        future.result()
    print(f"The text has {len(corpus.train):,} tokens to train on.", flush=True)
    return corpus


def _shown(name: str, seed: int, point: Point) -> Point:
    outcome = f"val_loss {point.val_loss:.4f} at step {point.step} after {point.seconds:.1f} s"
    print(f"{name}, seed {seed}: {outcome}", flush=True)
    return point


def compare_precisions(options: argparse.Namespace) -> bool:
    keys: dict[str, Any] = {"bfloat16": {}} | {name: VARIANTS[name] for name in options.variants}
    trials = {name: Trial(BASELINE, SMALL | own) for name, own in keys.items()}
    corpus = prepare(list(trials.values()), options.sources)
    losses = {
        name: statistics.mean(
            _shown(name, seed, trial.run(corpus, seed)[-1]).val_loss for seed in options.seeds
        )
        for name, trial in trials.items()
    }
    gaps = {name: losses[name] / losses["bfloat16"] - 1 for name in options.variants}
    for name, gap in gaps.items():
        print(f"{name}: {gap:+.2%} against bfloat16 (allowed: {LOSS_TOLERANCE:.0%})")
    return all(gap <= LOSS_TOLERANCE for gap in gaps.values())


def race_recipe(options: argparse.Namespace) -> bool:
    recipe, baseline = trials = Trial(RECIPE, {}), Trial(BASELINE, {})
    corpus = prepare(trials, options.sources)
    pairs = []
    for seed in options.seeds:
        target = _shown(BASELINE, seed, baseline.run(corpus, seed)[-1])
        points = [_shown(RECIPE, seed, one) for one in recipe.run(corpus, seed, RECIPE_VALIDATIONS)]
        if reached := next((one for one in points if one.val_loss <= target.val_loss), None):
            pairs.append((reached.seconds, target.seconds))
        share = f"in {reached.seconds / target.seconds:.2f} of the time" if reached else "never"
        print(f"Seed {seed}: {RECIPE} gets there {share} (allowed: {LONGEST_TIME_SHARE})")
    if len(pairs) < len(options.seeds):
        return False
    device = jax.devices()[0].device_kind
    ours, theirs = (Measurement(s * 1e3, None, device=device) for s in np.mean(pairs, 0).tolist())
    commit = options.commit or results.current_commit()
    results.record(options.output, commit, RECIPE, ours, Peer(BASELINE), theirs)
    return all(seconds <= LONGEST_TIME_SHARE * whole for seconds, whole in pairs)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    commands = parser.add_subparsers(required=True)
    precision, recipe = commands.add_parser("precision"), commands.add_parser("recipe")
    precision.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    precision.set_defaults(compare=compare_precisions, seeds=[0])
    results.add_arguments(recipe)
    recipe.set_defaults(compare=race_recipe, seeds=[0, 1])
    for command in (precision, recipe):
        command.add_argument("--seeds", nargs="+", type=int, default=command.get_default("seeds"))
        command.add_argument("--sources", nargs="+", type=Path, help="other folders of .py files")
    options = parser.parse_args(argv)
    runtime.configure()
    return 0 if options.compare(options) else 1


if __name__ == "__main__":
    sys.exit(main())
