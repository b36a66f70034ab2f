"""Writes a run's metrics to metrics.jsonl and TensorBoard, and reads them back."""

import contextlib
import functools
import importlib
import json
import logging
import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from etils import epath

from ultrajax.files import write_atomically
from ultrajax.runs import layout
from ultrajax.runs.files import absolute, reporting_write_errors

logger = logging.getLogger(__name__)

Metrics = Mapping[str, float | int | bool]


class MetricWriter(Protocol):
    def write(self, step: int, values: Metrics) -> None: ...

    def close(self) -> None: ...


class MetricWriters:
    """Hands each line of metrics to every writer."""

    def __init__(self, writers: Sequence[MetricWriter]) -> None:
        self._writers = writers

    def write(self, step: int, values: Metrics) -> None:
        plain = {  # JSON takes no NumPy or JAX scalars.
            name: value.item() if hasattr(value, "item") else value
            for name, value in values.items()
        }
        for writer in self._writers:
            writer.write(int(step), plain)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for writer in self._writers:
                stack.callback(writer.close)


class JsonLinesWriter:
    """Appends to metrics.jsonl, after dropping what it holds from `first_step` on."""

    def __init__(self, path: epath.Path, first_step: int) -> None:
        self._path = path
        if path.exists():
            kept = [record for record in _read_records(path) if record["step"] < first_step]
            write_atomically(path, b"".join(map(_line, kept)))

    def write(self, step: int, values: Metrics) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with reporting_write_errors(self._path), open(self._path, "ab") as file:
            file.write(_line({"step": step, **finite}))

    def close(self) -> None:
        """No file stays open between lines."""


class TensorBoardWriter:
    """Writes an event file for this launch, which hides earlier events from `first_step` on.

    It uses tensorboardX's file writer directly. SummaryWriter puts a thread and a bounded queue
    before it, and blocks for ever once a full disk has ended that thread.
    """

    def __init__(self, folder: epath.Path, first_step: int) -> None:
        self._folder = folder
        self._first_step = first_step
        self._events: Any = None

    def write(self, step: int, values: Metrics) -> None:
        _import_tensorboardx()
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=step)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=float(value))
        with reporting_write_errors(self._folder):
            if self._events is None:
                self._open()
            self._events.write_event(event)
            self._events.flush()

    def close(self) -> None:
        if self._events is not None:
            events, self._events = self._events, None
            with reporting_write_errors(self._folder):
                events.close()

    def _open(self) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._folder.mkdir(exist_ok=True)
        # Names hold the time in seconds; the count keeps two launches in one second apart.
        suffix = f".{len(list(self._folder.iterdir())):04d}"
        self._events = EventsWriter(os.fspath(self._folder / "events"), suffix)
        restart = SessionLog(status=SessionLog.START)
        self._events.write_event(
            Event(wall_time=time.time(), step=self._first_step, session_log=restart)
        )


@functools.cache
def _import_tensorboardx() -> None:
    """Hides PyTorch meanwhile: tensorboardX would spend seconds loading it for a type hint."""
    modules: dict[str, Any] = sys.modules
    hidden = modules.setdefault("torch", None) is None  # None makes `import torch` fail.
    try:
        importlib.import_module("tensorboardX")
    finally:
        if hidden:
            del modules["torch"]


def read_metrics(run: epath.PathLike) -> list[dict[str, Any]]:
    """The lines of a run's metrics.jsonl, in order. The run may be training meanwhile."""
    layout.read_info(run)
    path = absolute(run) / layout.METRICS
    return _read_records(path) if path.exists() else []


def metrics_by_step(run: epath.PathLike) -> dict[int, dict[str, Any]]:
    """Each step's lines merged into one: training and validation write their own."""
    by_step: dict[int, dict[str, Any]] = {}
    for line in read_metrics(run):
        by_step.setdefault(line["step"], {}).update(line)
    return by_step


def _read_records(path: epath.Path) -> list[dict[str, Any]]:
    content = path.read_bytes()
    lines = content.decode(json.detect_encoding(content), errors="replace").split("\n")
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
        elif line.strip() and number < len(lines):  # A kill may tear the last line.
            logger.warning("Line %d of %s is not a line of metrics. Leaving it out.", number, path)
    return records


def _line(record: Mapping[str, Any]) -> bytes:
    return (json.dumps(record) + "\n").encode()
