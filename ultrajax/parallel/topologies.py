"""Devices that are not there, for which XLA can still compile."""

import contextlib
import importlib.util
import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.experimental.topologies import get_topology_desc

from ultrajax.config.parallel_sizes import divisors
from ultrajax.errors import InputError
from ultrajax.parallel.mesh import GPUS_PER_MACHINE, Device
from ultrajax_kernels import backends
from ultrajax_kernels.cards import CARDS, Card

# GiB that a program may use on one JAX device: a TPU's memory less what its runtime reserves,
# and the share of a GPU's that `runtime.configure` takes.
_TPU_MEMORY = {"v4": 30.75, "v5e": 15.75, "v5p": 95.0, "v6e": 31.25}
_GPU_MEMORY = {
    "t4": 13.4,
    "l4": 20.2,
    "a100": 36.3,
    "a100_80gb": 72.8,
    "rtx3090": 21.6,
    "rtx4090": 21.6,
    "rtx5090": 28.8,
    "h100": 72.8,
    "h200": 128.6,
    "b200": 164.0,
}
_COUNTED_IN_CORES = ("v4", "v5p")  # in Cloud TPU's names; a chip has two
_SMALL_GRIDS = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4"}  # of those, by their chips
_CUBE = 4  # chips along each edge of the cubes that their larger slices are made of

# The clock, the cache and the bandwidth are an H100's: they only weigh XLA's choice of fusions.
_GPU = """
platform_name: "CUDA"
device_description_str: "{card.device_kind}"
runtime_version {{ major: 13 }}
dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
  core_count: {card.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {threads}
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {card.shared_memory}
  shared_memory_per_core: {shared_memory_per_core} l2_cache_size: 52428800
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 device_memory_size: {bytes}
}}
"""


class Topology(NamedTuple):
    devices: list[Device]
    memory: int  # bytes on each
    target: tuple[
        str, str, tuple[int, int] | None
    ]  # the arguments of the kernels' `backends.target`

    @contextlib.contextmanager
    def targeted(self) -> Iterator[None]:
        """Ops choose their back ends for these devices."""
        # The compilation cache would store these programs, and warn that it cannot load them.
        was_enabled = jax.config.jax_enable_compilation_cache
        _switch_cache(False)
        try:
            with backends.target(*self.target, absent=True):
                yield
        finally:
            _switch_cache(was_enabled)


def _switch_cache(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    reset_cache()


def absent_devices(name: str) -> Topology:
    """`v5p-128`, `v6e-64`, `v5p:4x4x4`, `v5e:16x16*2` (two slices), `h100:8` or `t4` (one)."""
    if name.lower() in _GPU_MEMORY:
        return _gpus(name, name.lower(), 1)
    number = "[1-9][0-9]{0,3}"
    pattern = rf"(\w+)(?::({number}(?:x{number})*)|-({number}|1[0-9]{{4}}))(?:\*({number}))?"
    if match := re.fullmatch(pattern, name.lower().replace("v5litepod", "v5e")):
        chip, grid, count, slices = match.groups()
        if chip in _GPU_MEMORY and not slices and (count or grid).isdecimal():
            return _gpus(name, chip, int(count or grid))
        if chip in _TPU_MEMORY:
            return _tpus(name, chip, grid or cloud_grid(chip, int(count)), int(slices or 1))
    raise InputError(
        f"--topology {name!r} is not understood. Give a TPU ({', '.join(_TPU_MEMORY)}) by its "
        "cloud name, as in v5p-128, or with its grid, as in v5e:4x4 or, for two slices, "
        f"v5e:4x4*2; or a GPU ({', '.join(_GPU_MEMORY)}) and, for more than one, a count, as in "
        "h100:8."
    )


def cloud_grid(chip: str, count: int) -> str:
    """The grid of the slice that Cloud TPU sells as `chip-count`: the one nearest to a cube."""
    if chip not in _COUNTED_IN_CORES:
        rows = max(n for n in divisors(count) if n * n <= count)
        return f"{rows}x{count // rows}"
    if count % 2 == 0 and count // 2 in _SMALL_GRIDS:
        return _SMALL_GRIDS[count // 2]
    cubes, rest = divmod(count, 2 * _CUBE**3)
    if rest:
        raise InputError(
            f"There is no {chip}-{count}. The number counts cores, of which a chip has two, and is "
            f"8, 16, 32, 64 or a multiple of 128, as in {chip}-128."
        )
    grids = ((a, b, cubes // (a * b)) for a in divisors(cubes) for b in divisors(cubes // a))
    return "x".join(str(_CUBE * edge) for edge in sorted(min(grids, key=sum)))


def _tpus(name: str, chip: str, grid: str, slices: int) -> Topology:
    if importlib.util.find_spec("libtpu") is None:
        raise InputError(f"--topology {name} needs the TPU compiler: pip install 'ultrajax[tpu]'.")
    # libtpu asks the cloud metadata server for whatever these leave open.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # its lock guards chips, and we open none
    # libtpu describes no grid smaller than one machine's, so one chip is taken from that.
    is_one_chip = grid in ("1", "1x1")
    described = "2x2" if is_one_chip else grid
    try:
        found = get_topology_desc(f"{chip}:{described}", "tpu", num_slices=slices)
    except RuntimeError as error:
        raise InputError(f"--topology {name}: {str(error).splitlines()[0]}") from None
    devices: list[Device] = list(found.devices)
    target = "tpu", devices[0].device_kind, None
    return Topology(devices[:1] if is_one_chip else devices, int(_TPU_MEMORY[chip] * 2**30), target)


def _gpus(name: str, chip: str, count: int) -> Topology:
    if not any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13)):
        raise InputError(f"--topology {name} needs the GPU compiler: pip install 'ultrajax[cuda]'.")
    card, memory = CARDS[chip], int(_GPU_MEMORY[chip] * 2**30)
    grid = f"1x{math.ceil(count / GPUS_PER_MACHINE)}x{min(count, GPUS_PER_MACHINE)}"
    description = _description(card, memory)
    devices = get_topology_desc(chip, "cuda", target_config=description, topology=grid).devices
    return Topology(devices[:count], memory, ("gpu", card.device_kind, card.compute_capability))


def _description(card: Card, memory: int) -> str:
    major, minor = card.compute_capability
    return _GPU.format(
        card=card,
        major=major,
        minor=minor,
        features="feature_extension: ACCELERATED_FEATURES" if major >= 10 else "",
        threads=1024 if major < 8 else 1536 if card.shared_memory < 100 * 1024 else 2048,
        shared_memory_per_core=card.shared_memory + (1024 if major >= 8 else 0),
        bytes=memory,
    )
