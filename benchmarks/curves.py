"""Does a run with Pallas kernels follow the loss curve of the same run with the XLA back ends?

Both take the same seed and batches. The losses are compared as means over windows of steps.
"""

import argparse
import sys
from collections.abc import Sequence

import jax
import numpy as np

import ultrajax
from benchmarks.stepping import Stepper
from benchmarks.threads import compilers
from ultrajax import runtime
from ultrajax.data import Data, open_data
from ultrajax.training.program import Program

WINDOWS = 6
TOLERANCE = 0.02  # relative; rounding alone can move a run by about a percent


def losses(program: Program, data: Data) -> np.ndarray:
    seen = [metrics["loss"] for metrics in Stepper(program).train(data)]
    return np.array(jax.device_get(seen))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.curves", description=__doc__)
    parser.add_argument("config", help="a preset or a file")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for both runs")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_intermixed_args(argv)
    if options.steps < WINDOWS:
        parser.error(f"--steps must be at least {WINDOWS}, not {options.steps}")
    runtime.configure()
    keys = [*options.overrides, f"training.max_iters={options.steps}"]
    config = ultrajax.load_config(options.config, overrides=keys)
    plain = [f"model.kernels.{op}=xla" for op, _ in config.model.kernels]
    data = open_data(config)
    programs = [
        Program(one, vocab_size=data.vocab_size, train_tokens=data.epoch_tokens)
        for one in (config, ultrajax.load_config(options.config, overrides=[*keys, *plain]))
    ]
    with compilers() as pool:
        compiling = [pool.submit(program.compile_step) for program in programs]
        programs[0].compile_init()
    for future in compiling:
        future.result()

    means = []
    for program in programs:
        means.append([part.mean() for part in np.array_split(losses(program, data), WINDOWS)])
        print(*(f"{mean:.4f}" for mean in means[-1]), program.kernels)
    gap = np.max(np.abs(np.divide(means[0], means[1]) - 1))
    print(f"{options.config}: the curves are at most {gap:.2%} apart (allowed: {TOLERANCE:.0%})")
    if "pallas" not in programs[0].kernels.values():
        print("No Pallas kernel ran, so this shows nothing.")
        return 1
    return 0 if gap <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
