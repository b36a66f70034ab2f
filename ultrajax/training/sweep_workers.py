"""Trains the runs of a sweep side by side, in processes that each have their own GPUs."""

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection, wait
from typing import Any

import jax

from ultrajax.config import Config
from ultrajax.errors import InputError, Interrupted
from ultrajax.loggers import log_to_terminal
from ultrajax.training.program_cache import ProgramCache
from ultrajax.training.signals import StopRequest
from ultrajax.training.sweep import Outcome, Record, compiling_groups, outcome_of

logger = logging.getLogger(__name__)

_SPAWN = multiprocessing.get_context("spawn")  # JAX does not survive a fork
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_POLL_SECONDS = 0.2


def train_side_by_side(
    configs: Mapping[str, Config], record: Record, jobs: int, setup: Callable[[], object]
) -> None:
    """Each worker calls `setup` first, so that it knows the plug-ins that this process does."""
    with ProcessPoolExecutor(1, _SPAWN) as pool:  # This process must not hold any GPU's memory.
        with _starting_deaf():
            devices = pool.submit(_devices)
        platform, count = devices.result()
    shares = device_shares(platform, count, jobs, os.environ.get(_VISIBLE))
    waiting = [name for group in compiling_groups(configs) for name in group][::-1]
    idle = [_Worker(share, setup) for share in shares[: len(waiting)]]
    busy: dict[Any, tuple[_Worker, str]] = {}
    with StopRequest() as stop:
        try:
            while (waiting or busy) and stop.signal_number is None:
                while waiting and idle:
                    worker, name = idle.pop(), waiting.pop()
                    logger.info("Run %d of %d: %s", len(configs) - len(waiting), len(configs), name)
                    busy[worker.start(name, configs[name])] = worker, name
                for connection in wait(list(busy), _POLL_SECONDS):
                    worker, name = busy.pop(connection)
                    idle.append(worker)
                    outcome = worker.outcome()
                    if stop.signal_number is None:  # Slurm's signal ends the workers too.
                        record(name, outcome)
        finally:
            workers = [*idle, *(worker for worker, _ in busy.values())]
            for worker in workers:
                worker.ask_to_stop()
            for worker in workers:
                worker.join()
    if stop.signal_number is not None:
        raise Interrupted(stop.signal_number)


def device_shares(platform: str, count: int, jobs: int, visible: str | None) -> list[str | None]:
    """Each worker's CUDA_VISIBLE_DEVICES. On a CPU they share the cores."""
    if platform == "cpu":
        return [None] * jobs
    if platform != "gpu":
        raise InputError(f"--jobs cannot divide a {platform.upper()}. Give each host an --index.")
    if count % jobs:
        raise InputError(f"--jobs {jobs} must divide the number of GPUs, {count}.")
    names = visible.split(",") if visible else list(map(str, range(count)))
    each = count // jobs
    return [",".join(names[first : first + each]) for first in range(0, count, each)]


def _devices() -> tuple[str, int]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return jax.default_backend(), jax.local_device_count()


@contextlib.contextmanager
def _starting_deaf() -> Iterator[None]:
    """A process started here has SIGINT blocked: Ctrl-C would break into its imports."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Worker:
    """Its process is started when it is needed, and so again after a crash."""

    def __init__(self, devices: str | None, setup: Callable[[], object]) -> None:
        self._arguments = devices, setup
        self._process: Any = None

    def start(self, name: str, config: Config) -> Connection:
        if self._process is None or not self._process.is_alive():
            self._connection, theirs = _SPAWN.Pipe()
            self._process = _SPAWN.Process(target=_serve, args=(theirs, *self._arguments))
            with _starting_deaf():
                self._process.start()
            theirs.close()
        self._connection.send((name, config))
        return self._connection

    def outcome(self) -> Outcome:
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self.join()
            return Outcome(
                "failed", error=f"Its process ended with status {self._process.exitcode}."
            )

    def ask_to_stop(self) -> None:
        """With a hang-up, which a trainer never takes for the second signal that spares no save."""
        if self._process is not None and self._process.is_alive():
            os.kill(self._process.pid, signal.SIGHUP)
            self._connection.close()

    def join(self) -> None:
        if self._process is not None:
            self._process.join()


def _serve(connection: Connection, devices: str | None, setup: Callable[[], object]) -> None:
    os.setsid()  # Away from the terminal: the sweep passes its signals on.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # drops one that is waiting
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even under nohup
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if devices is not None:
        os.environ[_VISIBLE] = devices
    # Progress bars would overwrite each other. Each run has its training.log.
    os.environ["TTY_COMPATIBLE"] = "0"
    log_to_terminal(logging.WARNING)
    setup()
    cache = ProgramCache()
    with contextlib.suppress(EOFError, ConnectionError, Interrupted):
        while True:
            name, config = connection.recv()
            connection.send(outcome_of(name, config, cache))


def _end_with_parent() -> None:
    """An orphan would keep its run locked against the command that resumes the sweep."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
