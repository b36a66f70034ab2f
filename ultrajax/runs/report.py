"""Several runs side by side, as a table or a plot."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from ultrajax.errors import InputError
from ultrajax.files import write_atomically
from ultrajax.runs import plots, scaling_law
from ultrajax.runs.files import absolute, reporting_write_errors
from ultrajax.runs.metrics import metrics_by_step
from ultrajax.runs.ranking import find_runs, rank
from ultrajax.runs.spending import Spending
from ultrajax.runs.tables import as_csv, as_text

logger = logging.getLogger(__name__)

Row = dict[str, Any]

# What curves can run along: its column, and its label.
AXES = {
    "steps": ("step", "step"),
    "tokens": ("tokens", "tokens"),
    "flops": ("flops", "FLOPs"),
    "time": ("seconds", "seconds of training"),
}
_LEADING = ("run", "step", "tokens", "flops", "seconds", "loss", "val_loss", *plots.PANELS)
_PICTURES = (".png", ".svg", ".pdf")


def report(
    paths: Sequence[epath.PathLike], output: epath.PathLike | None, x: str, fit: bool
) -> str:
    """The ranking or the law, as text. `x`, a key of AXES or of the config, shapes `output`."""
    path = None if output is None else _checked(output)
    runs = find_runs(paths)
    ranking = rank(runs)
    if x not in AXES and x not in ranking.differing_keys:
        choices = ", ".join([*AXES, *ranking.differing_keys])
        raise InputError(f"--x {x} is no axis or key in which the runs differ. Choose: {choices}.")
    law = scaling_law.fit(ranking.finished) if fit else None
    rows = _law_rows(law) if law else ranking.rows()
    if path is not None:
        file_format = path.suffix.lower()[1:]
        curves = _curves(runs) if x in AXES and not law else None
        if file_format == "csv":
            content = as_csv(_joined(curves), _LEADING) if curves else as_csv(rows)
        elif curves:
            content = plots.rendered(plots.curves(curves, *AXES[x]), file_format)
        else:
            figure = (
                plots.fitted_law(law, ranking.metric) if law else plots.loss_against(ranking, x)
            )
            content = plots.rendered(figure, file_format)
        with reporting_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
    heading = f"{ranking.metric} = {law.formula}, from {len(law.losses)} runs\n" if law else ""
    return heading + as_text(rows)


def _checked(output: epath.PathLike) -> epath.Path:
    path = absolute(output)
    if path.suffix.lower() not in (".csv", *_PICTURES):
        raise InputError(f"The report {output} must end in {', '.join(_PICTURES)} or .csv.")
    if path.is_dir():
        raise InputError(f"The report {output} is a folder.")
    return path


def _law_rows(law: scaling_law.ScalingLaw) -> list[Row]:
    return [{"name": name, **estimate._asdict()} for name, estimate in law.estimates.items()]


def _curves(runs: Sequence[str]) -> dict[str, list[Row]]:
    tables = {run: rows_of(run) for run in runs}
    if empty := [run for run, rows in tables.items() if not rows]:
        message = f"These runs have logged no step yet: {', '.join(empty)}."
        if len(empty) == len(tables):
            raise InputError(message)
        logger.warning(message)
    return {run: rows for run, rows in tables.items() if rows}


def _joined(tables: dict[str, list[Row]]) -> list[Row]:
    return [row | {"run": run} for run, rows in tables.items() for row in rows]


def rows_of(run: epath.PathLike) -> list[Row]:
    """A row for each logged step, with the tokens, FLOPs and seconds spent until then.

    Seconds are those of training alone, without compiling, validating or saving.
    """
    by_step = metrics_by_step(run)
    if not by_step:
        return []
    spending = Spending.of_run(run)
    rows = [by_step[step] for step in sorted(by_step)]

    # A speed holds since the line before; a validation between two such lines has none of its own.
    timed = [row for row in rows if row.get("tokens_per_s")]
    steps = [0, *(row["step"] for row in timed)]
    spent = np.diff([spending.tokens(step) for step in steps]) / [
        row["tokens_per_s"] for row in timed
    ]
    seconds = np.interp([row["step"] for row in rows], steps, [0.0, *np.cumsum(spent)])
    for row, elapsed in zip(rows, seconds.tolist(), strict=True):
        row["tokens"] = spending.tokens(row["step"])
        row["flops"] = spending.flops(row["step"])
        row["seconds"] = elapsed
    return rows
