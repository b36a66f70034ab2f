"""How JAX is set up: the compilation cache, compiler options and the type to compute in."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ultrajax.user_cache import user_cache
from ultrajax_kernels.backends import current_target
from ultrajax_kernels.targets import OLDEST_SOUND_JAX_ON_CPU

# cuBLAS beats XLA's own Triton products on whole steps, and its own choice of kernel is as fast as
# one found by timing, which takes compile time and memory, and varies from run to run.
_GPU_OPTIONS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
_OVERLAPPING: dict[str, Any] = {"xla_gpu_enable_latency_hiding_scheduler": True}
_COMBINING = [f"xla_gpu_{op}_combine_threshold_bytes" for op in ("all_gather", "reduce_scatter")]
_DETERMINISTIC: dict[str, Any] = {"xla_gpu_exclude_nondeterministic_ops": True}  # no atomic sums
# Above four fifths of the memory XLA repeats kernels to save some, also where that saves none.
_NO_REMATERIALIZATION: dict[str, Any] = {"xla_disable_hlo_passes": "rematerialization"}
# XLA joins products of one input, and then copies their results apart if a kernel reads them.
_NO_MERGING: dict[str, Any] = {"xla_gpu_dot_merger_threshold_mb": 0}
# In an older JAX, YNNPACK's fused sums crash or are wrong at some shapes. It keeps the products.
_NO_FUSED_SUMS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}


def configure() -> None:
    """Keep compiled programs between runs and use most of a GPU. The user's settings win."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    if "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE" not in os.environ:
        # A save pins as much as the state takes, which may be more than XLA allows by default.
        os.environ.setdefault(
            "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(max((host_memory() or 0) >> 30, 64))
        )
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", _own_cache())
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def compile_alike() -> None:
    """For one of many processes, of which only the first writes to the compilation cache.

    If it loads a program that the others compile, their collectives can wait for each other for
    ever. So only a cache that the user named, for all hosts, is used; on a CPU, not even that.
    """
    if jax.default_backend() == "cpu" or jax.config.jax_compilation_cache_dir == _own_cache():
        jax.config.update("jax_enable_compilation_cache", False)


def host_memory() -> int | None:
    """In bytes; None where the system does not tell."""
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None


def _own_cache() -> str:
    return str(user_cache() / "xla")


def compiler_options(
    platform: str,
    deterministic: bool = False,
    rematerializes: bool = True,
    layer_bytes: int = 0,
    merges_products: bool = True,
) -> dict[str, Any]:
    """Our XLA options for a platform, less those that the user has set in XLA_FLAGS.

    `layer_bytes` are those of one layer's gradients, if FSDP gathers the layers ahead.
    """
    if platform == "cpu" and jax.__version_info__ < OLDEST_SOUND_JAX_ON_CPU:
        return _without_users(_NO_FUSED_SUMS)
    if platform != "gpu":
        return {}
    options = _GPU_OPTIONS | (_DETERMINISTIC if deterministic else {})
    options |= {} if rematerializes else _NO_REMATERIALIZATION
    options |= {} if merges_products else _NO_MERGING
    if layer_bytes:
        # XLA has one collective in flight at a time, and hides only the last few of a layer.
        options |= _OVERLAPPING | dict.fromkeys(_COMBINING, layer_bytes)
    return _without_users(options)


def _without_users(options: dict[str, Any]) -> dict[str, Any]:
    users_flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in users_flags}


def compute_dtype(precision: str) -> jnp.dtype:
    """The type of activations under `training.precision`."""
    if precision not in ("auto", "float8"):
        return jnp.dtype(precision)
    target = current_target()
    if target.platform == "cpu" and precision == "auto":
        return jnp.dtype("float32")
    before_ampere = target.compute_capability is not None and target.compute_capability < (8, 0)
    return jnp.dtype("float16" if before_ampere else "bfloat16")


def seed_words(seed: int) -> np.ndarray:
    """A 64-bit seed as uint32[2], which is also the data of a threefry key."""
    return np.array(divmod(seed % 2**64, 2**32), np.uint32)


def jit(
    function: Callable[..., Any],
    dtype: jnp.dtype,
    deterministic: bool = False,
    rematerializes: bool = True,
    layer_bytes: int = 0,
    merges_products: bool = True,
    **options: Any,
) -> Any:
    """`jax.jit` for a whole program that computes in `dtype`.

    If it `rematerializes`, XLA may recompute values on its own account to save memory.
    """
    # By default accelerators round the operands of a float32 product to 10 bits or fewer.
    precision = "highest" if dtype == jnp.float32 else None

    @functools.wraps(function)
    def program(*args: Any) -> Any:
        with jax.default_matmul_precision(precision):
            return function(*args)

    settings = deterministic, rematerializes, layer_bytes, merges_products
    ours = compiler_options(current_target().platform, *settings)
    return jax.jit(program, compiler_options=ours, **options)
