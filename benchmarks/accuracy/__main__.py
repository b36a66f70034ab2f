"""Holds the Pallas kernels to the float32 reference, on the accelerator that is here."""

import argparse
import contextlib
import functools
import importlib
import pkgutil
import sys
import traceback
from collections.abc import Sequence

from benchmarks.checks import Check, Verdict
from benchmarks.threads import compilers
from ultrajax_kernels import backends
from ultrajax_kernels.cards import CARDS, HOPPER, Card


def main(argv: Sequence[str] | None = None, package: str = "benchmarks.accuracy") -> int:
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    ops = [module.name for module in modules if not module.name.startswith("_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"default: {' '.join(ops)}")
    parser.add_argument("-k", default="", metavar="TEXT", help="only checks with this in the name")
    parser.add_argument("--threads", type=int, default=4, help="checks at a time (default: 4)")
    parser.add_argument(
        "--card", choices=CARDS, help="keep to this card's instructions and shared memory"
    )
    options = parser.parse_intermixed_args(argv)
    if unknown := [op for op in options.ops if op not in ops]:
        parser.error(f"no op is called {', '.join(unknown)}; choose from {', '.join(ops)}")
    if options.threads < 1:
        parser.error(f"--threads must be at least 1, not {options.threads}")
    card = CARDS.get(options.card)
    chosen = {op: importlib.import_module(f"{package}.{op}") for op in options.ops or ops}
    with _held_to(card):
        is_hopper = backends.current_target().compute_capability == HOPPER
    absent = [op for op in chosen if getattr(chosen[op], "NEEDS_HOPPER", False) and not is_hopper]
    if absent:
        print(f"Not checked, since only Hopper has their kernels: {', '.join(absent)}")
    checks = {
        f"{op}: {check.name}": check
        for op in chosen
        if op not in absent
        for check in chosen[op].CHECKS
        if options.k in check.name
    }
    if not checks:
        parser.error(f"no check for this card has {options.k!r} in its name")

    with compilers(options.threads) as pool:
        passed = list(pool.map(functools.partial(_report, card), checks, checks.values()))
    print(f"{sum(passed)} of {len(passed)} checks passed")
    return 0 if all(passed) else 1


def _held_to(card: Card | None) -> contextlib.AbstractContextManager[object]:
    if card is None:
        return contextlib.nullcontext()
    return backends.target("gpu", card.device_kind, card.compute_capability)


def _report(card: Card | None, name: str, check: Check) -> bool:
    try:
        with _held_to(card):  # a target holds for one thread
            verdict = check.run()
    except Exception:
        verdict = Verdict(False, traceback.format_exc())
    print(f"{'ok    ' if verdict.passed else 'FAILED'} {name}: {verdict.finding}", flush=True)
    return verdict.passed


if __name__ == "__main__":
    sys.exit(main())
