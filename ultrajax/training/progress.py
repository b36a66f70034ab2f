"""What the user sees of a run: a bar on a terminal, plain lines elsewhere."""

import datetime
import logging
import sys
from collections.abc import Mapping

from rich import progress
from rich.console import Console

from ultrajax.config.base import ENDLESS
from ultrajax.loggers import in_background_run
from ultrajax.runs.spending import Spending

logger = logging.getLogger(__name__)


class Progress:
    def __init__(self, first_step: int, last_step: int, spending: Spending, shown: bool) -> None:
        self._end = None if last_step == ENDLESS else last_step
        self._tokens = spending.tokens
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            console=Console(stderr=True),
            disable=not (shown and sys.stderr.isatty()) or in_background_run(),
            redirect_stdout=False,
            refresh_per_second=4,
            expand=True,
        )
        self._task = self._bar.add_task("compiling", total=self._end, completed=first_step)

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, step: int, values: Mapping[str, float]) -> None:
        parts = [f"loss {values['loss']:.4f}", f"{values['tokens_per_s']:,.0f} tokens/s"]
        parts[1:1] = [f"{key} {values[key]:.3f}" for key in ("reward", "accuracy") if key in values]
        if "mfu" in values:
            parts.append(f"MFU {values['mfu']:.1%}")
        if self._end:
            seconds_left = (self._tokens(self._end) - self._tokens(step)) / values["tokens_per_s"]
            parts.append(f"{datetime.timedelta(seconds=round(seconds_left))} left")
        text = "  ".join(parts)
        self._bar.update(self._task, completed=step, description=text)
        shown = {} if self._bar.disable else {"on_terminal": False}
        logger.info("step %d/%s  %s", step, self._end or "?", text, extra=shown)
