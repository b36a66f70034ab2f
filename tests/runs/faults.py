"""Faults that a trainer process arranges for itself, before it runs the command line."""

import errno
import functools
import itertools
import os
import pkgutil
import resource
import signal
import time

from ultrajax.errors import UltrajaxError

STEP = "ultrajax.training.monitor:Monitor.observe"  # called once after each step
SEAL = "ultrajax.runs.checkpoints:sync_and_checksum"  # once in each save, in the background


def ended(status, trainer):
    """The output of a trainer that ends with this status, and without a traceback."""
    with trainer:
        assert trainer.wait() == status, trainer.output
    assert "Traceback" not in trainer.output, trainer.output
    return trainer.output


def before(function, call, action, *arguments):
    """Runs `action(*arguments)` just before that call, from 1, of the function with that name."""
    return functools.partial(_install, function, call, functools.partial(action, *arguments))


def _install(function, call, action):
    module, _, path = function.partition(":")
    inside, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{inside}")
    original, calls = getattr(owner, name), itertools.count(1)

    def wrapped(*arguments, **options):
        if next(calls) == call:
            action()
        return original(*arguments, **options)

    setattr(owner, name, wrapped)


def send(number):
    os.kill(os.getpid(), number)


def interrupt_pipeline():
    """Ctrl-C on `ultrajax ... 2>&1 | tee log`, which ends the reader too."""
    reading, writing = os.pipe()
    os.close(reading)
    os.dup2(writing, 2)
    send(signal.SIGINT)


def kill():
    send(signal.SIGKILL)


def assign(name, value):
    """Replaces the constant "module:NAME"."""
    return functools.partial(_assign, *name.split(":"), value)


def _assign(module, name, value):
    assert hasattr(pkgutil.resolve_name(module), name)
    setattr(pkgutil.resolve_name(module), name, value)


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def outage():
    raise UltrajaxError("The bucket is down.")


def cut_validation_short():
    """Each source's validation rows end in an outage, after their first batch."""
    from ultrajax.data import loader

    batches = loader.scoring_batches

    def cut(*arguments):
        yield next(batches(*arguments))
        outage()

    loader.scoring_batches = cut


def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def hold_until(path):
    os.write(2, b"holding\n")
    while not os.path.exists(path):
        time.sleep(0.02)


def make_read_only(run):
    """Permissions do not bind root, which therefore gives up its power over them."""
    for folder in (run, run / "checkpoint"):
        folder.chmod(0o555)
    if os.geteuid() == 0:
        os.seteuid(65534)


def panic():
    """As a Rust library does: this is no `Exception`."""
    raise BaseException("the worker panicked")


def poison(steps):
    """Puts a NaN among the weights of the targets of these steps."""
    from ultrajax.training.program import Program

    place, calls = Program.place, itertools.count(1)

    def poisoned(self, batch):
        factor = float("nan") if next(calls) in steps else 1
        return place(self, batch._replace(weights=batch.weights * factor))

    Program.place = poisoned
