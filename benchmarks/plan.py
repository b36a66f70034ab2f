"""How near is `ultrajax plan` to the steps in results.json?

Each case is compiled for the card that it was measured on, which needs the `cuda` extra and no GPU.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ultrajax
from benchmarks.case import Case, find_cases
from benchmarks.results import RESULTS
from benchmarks.timing import GIB
from ultrajax.training.planning import plan

TRANSFORMERS = ("llama124m", "llama1b", "gpt2", "smol135", "qwen06", "wide")
CASES = (*TRANSFORMERS, "bdh25m", "mamba1", "mamba2", "mamba3")
MOST_MEMORY_ERROR, MOST_TIME_ERROR = 0.05, 0.2


class Measured(NamedTuple):
    ms: float
    gib: float


def measured(
    entries: Sequence[Mapping[str, Any]], cases: Mapping[str, Case], card: str
) -> dict[str, Measured]:
    """By case. One without an entry of its own has its figures in those of its peers."""
    own, as_peer = {}, {}
    for entry in (one for one in entries if card in one["device"].lower()):
        own[entry["case"]] = Measured(entry["ours_ms"], entry["ours_gib"])
        peer = cases[entry["case"]].peer if entry["case"] in cases else None
        if peer and peer.case and entry["peer_measured"]:
            as_peer[peer.case] = Measured(entry["peer_ms"], entry["peer_gib"])
    return as_peer | own


def compared(report: Mapping[str, Any], real: Measured) -> tuple[str, bool]:
    """Two cells of the table, and whether both are within their bounds."""
    gib, ms = report["bytes_per_device"] / GIB, 1e3 * report["estimate"]["step_seconds"]
    memory, time = gib / real.gib - 1, ms / real.ms - 1
    cells = f"{gib:.2f} / {real.gib:.2f} | {memory:+.0%} | {ms:.1f} / {real.ms:.1f} | {time:+.0%}"
    return cells, abs(memory) <= MOST_MEMORY_ERROR and abs(time) <= MOST_TIME_ERROR


def _rows(names: Sequence[str], cards: Sequence[str], path: Path) -> Iterator[tuple[str, bool]]:
    cases, entries = find_cases("benchmarks.cases")[0], json.loads(path.read_bytes())
    for name in names:
        if name not in cases or (step := cases[name].step) is None:
            raise SystemExit(
                f"{name} is no case that times a training step on the card's own code."
            )
        found = ((card, measured(entries, cases, card).get(name)) for card in cards)
        card, real = next((pair for pair in found if pair[1]), (None, None))
        if real is None:
            yield f"| `{name}` | not measured |", False
            continue
        cells, is_near = compared(
            plan(ultrajax.load_config(step[0], overrides=step[1]), card), real
        )
        yield f"| `{name}` | {str(card).upper()} | {cells} |", is_near


def main(argv: Sequence[str] | None = None) -> int:
    """Fails if a case's memory is off by over 5%, or its time by over 20%."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plan", description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE")
    parser.add_argument(
        "--cards", nargs="+", default=("h100", "h200"), help="a case takes the first that has it"
    )
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="FILE")
    options = parser.parse_args(argv)
    print("| case | card | GiB, planned / measured | error | ms, planned / measured | error |")
    print("|---|---|--:|--:|--:|--:|")
    status = 0
    for row, is_near in _rows(options.cases, options.cards, options.results):
        print(row, flush=True)
        status |= not is_near
    return status


if __name__ == "__main__":
    sys.exit(main())
