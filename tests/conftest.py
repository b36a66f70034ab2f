"""The environment of every test, set before JAX is imported. Subprocesses inherit it."""

import gc
import itertools
import os
import signal
from pathlib import Path

import pytest

# libtpu asks the cloud metadata server for whatever these leave open.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # each of TRL's trainers would report to the Hub

# The suite's time is compile time, so programs are optimised less and shared between tests.
_QUICK_TO_COMPILE = (
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter",
)
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("XLA_FLAGS", " ".join(_QUICK_TO_COMPILE))
_CACHE = Path(__file__).parents[1] / ".pytest_cache" / "xla"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(_CACHE))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

# Tracing makes millions of objects, among which Python would look for cycles after every 700.
gc.set_threshold(100_000, 20, 100)

# Under nohup the processes that tests start would ignore SIGHUP too. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

import jax  # noqa: E402

from ultrajax.runtime import compiler_options  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)  # in this process alone

# What steers our programs around an old JAX's faults, for the tests' own references too. As a flag,
# it also lets a test trace one of our programs inside another, which a compiler option forbids.
for _name, _value in compiler_options("cpu").items():
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --{_name}={_value}"

_MAPS, _tests_run = Path("/proc/self/maps"), itertools.count(1)


def pytest_runtest_teardown():
    """Compiled programs take memory mappings, of which Linux allows a process 65,530."""
    if next(_tests_run) % 20 == 0 and _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


def pytest_sessionfinish():
    """A last collection takes so long that xdist interrupts the worker, with a stray traceback."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def one_device_unless_asked():
    """With a default device, only a config that sets a size under `parallel` gets a mesh."""
    jax.config.update("jax_default_device", jax.devices()[0])


@pytest.fixture(autouse=True, scope="session")
def private_cache_home(tmp_path_factory):
    """Prepared tokens stay out of the user's cache; models from the Hub are kept in theirs."""
    users_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(users_cache / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
