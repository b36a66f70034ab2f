"""One side of one case in a process of its own, so that it has the GPU's allocator alone.

A worker prepares at once: ours compiles, and a peer's step compiles one layer. Then it waits
for its turn.
"""

import contextlib
import dataclasses
import importlib.util
import json
import logging
import multiprocessing
import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.case import Peer, find_cases
from benchmarks.timing import Measurement

CHECKOUT = Path(__file__).resolve().parent.parent
_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # others are waiting too
    "HF_HUB_DISABLE_TELEMETRY": "1",  # TRL would report each trainer to the Hub
}


class Worker:
    """The parent's handle on a worker. If the worker fails, it says why itself."""

    def __init__(self, *arguments: str) -> None:
        read, write = os.pipe()
        self._replies = open(read)  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", str(write), *arguments],
            stdin=subprocess.PIPE,
            text=True,
            cwd=CHECKOUT,
            pass_fds=[write],
            env=os.environ | _ENVIRONMENT,
        )
        os.close(write)
        self._is_ready = False

    @classmethod
    def ours(cls, package: str, case: str) -> "Worker":
        return cls("ours", package, case)

    @classmethod
    def peer(cls, peer: Peer) -> "Worker":
        return cls("peer", str(peer.function), json.dumps(dict(peer.arguments)))

    def wait_until_ready(self) -> bool:
        self._is_ready = self._is_ready or bool(self._replies.readline())
        return self._is_ready

    def measure(self, argument: bool | str) -> Measurement | None:
        """Ours takes whether to profile, and a peer its device."""
        if not self.wait_until_ready():
            return None
        self._process.stdin.write(json.dumps(argument) + "\n")  # type: ignore[union-attr]
        self._process.stdin.flush()  # type: ignore[union-attr]
        reply = self._replies.readline()
        self.close()
        return Measurement(**json.loads(reply)) if reply else None

    def close(self) -> None:
        if not self._replies.closed:
            self._process.kill()
            self._process.communicate()
            self._replies.close()


def _prepare_ours(package: str, case: str) -> Callable[[Any], Measurement]:
    from ultrajax import runtime

    runtime.configure()
    cases, _ = find_cases(package)
    return cases[case].prepare()


def _prepare_peer(function: str, arguments: str) -> Callable[[Any], Measurement]:
    if importlib.util.find_spec("torch") is None:
        sys.exit("The peers need PyTorch, which is not installed.")
    measure, sizes = _load_peer(function), json.loads(arguments)
    if "layers" in sizes:
        rehearsal = multiprocessing.get_context("spawn").Process(
            target=_rehearse, args=(function, sizes | {"layers": 1})
        )
        rehearsal.start()
        rehearsal.join()
    return lambda device: measure(device, **sizes)


def _load_peer(function: str) -> Callable[..., Measurement]:
    inductor: Any = importlib.import_module("torch._inductor.compile_fx")
    # A rehearsal shares the card, so the kernels that win its timings must not be remembered.
    inductor.config.autotune_local_cache = False
    os.environ["FLA_CACHE_RESULTS"] = "0"  # the same for flash-linear-attention
    return pkgutil.resolve_name(function)


def _rehearse(function: str, sizes: dict[str, Any]) -> None:
    """Fills PyTorch's cache of compiled regions, which the timed run then only loads."""
    torch = importlib.import_module("torch")
    if torch.cuda.is_available():
        with contextlib.suppress(torch.OutOfMemoryError):  # the timed run compiles the rest
            _load_peer(function)("cuda", **sizes)


def main(descriptor: str, side: str, *arguments: str) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("benchmarks").setLevel(logging.INFO)
    os.set_inheritable(int(descriptor), False)  # or a compiler's processes would hold the pipe open
    measure = (_prepare_ours if side == "ours" else _prepare_peer)(*arguments)
    os.write(int(descriptor), b"ready\n")
    measurement = measure(json.loads(input()))
    os.write(int(descriptor), f"{json.dumps(dataclasses.asdict(measurement))}\n".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
