"""The files of a run that grow line by line."""

import contextlib
import logging
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from ultrajax import buckets
from ultrajax.files import sync, write_atomically
from ultrajax.loggers import LOGGERS, in_background_run, run_name
from ultrajax.runs import layout
from ultrajax.runs.files import reporting_write_errors
from ultrajax.urls import redact

_TEXT_FILES = (layout.METRICS, layout.SAMPLES, layout.LOG)
_SAMPLE_HEADING = re.compile(rb"^===== step (\d+) =====$", re.MULTILINE)


class Logs:
    """They grow in `folder`: the run itself, or for a bucket, which cannot append, a local copy."""

    def __init__(self, run: epath.Path) -> None:
        self._run = self.folder = run
        self._uploaded: dict[Path, tuple[int, int]] = {}
        self._handler: logging.Handler | None = None
        if buckets.is_url(run):
            self.folder = epath.Path(tempfile.mkdtemp(prefix="ultrajax-"), run.name)
            self.folder.mkdir()
            for name in _TEXT_FILES:
                if (content := buckets.read(run / name)) is not None:
                    (self.folder / name).write_bytes(content)

    def persist(self) -> None:
        """Makes what was written so far outlast this machine."""
        with reporting_write_errors(self._run):
            if self.folder == self._run:
                for path in [*self._text_files(), *Path(self._run, layout.TOKENIZER).glob("*")]:
                    sync(path)
                return
            for path in [*self._text_files(), *Path(self.folder, layout.TENSORBOARD).rglob("*")]:
                stamp = path.stat().st_size, path.stat().st_mtime_ns
                if path.is_file() and self._uploaded.get(path) != stamp:
                    buckets.write(self._run / path.relative_to(self.folder), path.read_bytes())
                    self._uploaded[path] = stamp

    def close(self) -> None:
        if self.folder != self._run:
            shutil.rmtree(self.folder.parent, ignore_errors=True)

    def append_sample(self, step: int, text: str) -> None:
        path = self.folder / layout.SAMPLES
        with reporting_write_errors(path), open(path, "ab") as file:
            file.write(f"===== step {step} =====\n{text}\n\n".encode(errors="replace"))

    def drop_samples(self, first_step: int) -> None:
        path = self.folder / layout.SAMPLES
        content = path.read_bytes() if path.exists() else b""
        for heading in _SAMPLE_HEADING.finditer(content):
            if int(heading[1]) >= first_step:
                write_atomically(path, content[: heading.start()])
                return

    @contextlib.contextmanager
    def recording_messages(self) -> Iterator[None]:
        package = logging.getLogger("ultrajax")
        handler = _LogFile(self.folder / layout.LOG, encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        level = package.level
        if level == logging.NOTSET and not package.isEnabledFor(logging.INFO):
            package.setLevel(logging.INFO)  # A caller who set up no logging still gets a full log.
        for early in [each for each in package.handlers if isinstance(each, _EarlyMessages)]:
            _detach(early)
            for record in early.records:
                handler.handle(record)
        self._handler = handler
        try:
            with _attached(handler):
                yield
        finally:
            self._handler = None
            package.setLevel(level)
            with contextlib.suppress(OSError):
                handler.close()

    def record_end(self, error: BaseException) -> None:
        """In training.log alone: whoever catches the error shows it."""
        if self._handler is not None:
            message = str(error) or type(error).__name__
            self._handler.handle(logging.makeLogRecord({"levelname": "ERROR", "msg": message}))

    def _text_files(self) -> list[Path]:
        return [path for name in _TEXT_FILES if (path := Path(self.folder, name)).exists()]


@contextlib.contextmanager
def keeping_early_messages() -> Iterator[None]:
    """What is logged before a run is opened, as about its data, then begins its training.log."""
    with _attached(_EarlyMessages()), _attached(_LastResort()):
        yield


@contextlib.contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    """It gets the messages of this thread, and of those that work for no other run."""
    own, main, name = threading.get_ident(), threading.main_thread().ident, run_name()

    def is_own(record: logging.LogRecord) -> bool:
        trains = record.thread == main or in_background_run()
        return record.thread == own or (not trains and run_name() in (name, None))

    handler.addFilter(is_own)
    for logger in LOGGERS:
        logger.addHandler(handler)
    try:
        yield
    finally:
        _detach(handler)


def _detach(handler: logging.Handler) -> None:
    for logger in LOGGERS:
        logger.removeHandler(handler)


class _EarlyMessages(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


class _LastResort(logging.Handler):
    """Python shows warnings by itself only while there is no handler, and ours only keep them."""

    def emit(self, record: logging.LogRecord) -> None:
        package = logging.getLogger(record.name.partition(".")[0])
        handlers = [*package.handlers, *logging.root.handlers]
        unheard = all(isinstance(one, _EarlyMessages | _LogFile | _LastResort) for one in handlers)
        if unheard and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)


class _LogFile(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk gets one message, from the metric or save that fails next."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)
