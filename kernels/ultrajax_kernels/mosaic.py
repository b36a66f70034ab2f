"""What the Mosaic GPU kernels share: the devices that run them, and how they are launched."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import backends, cards
from ultrajax_kernels.varying import vary_like

# Each scratch reference of the kernel that is being traced, with its type.
_scratch: contextvars.ContextVar[list[tuple[Any, Any]]] = contextvars.ContextVar("scratch")


def unsupported(*sizes: int, oldest: tuple[int, int] | None = None) -> str | None:
    """Why the current target cannot run a kernel on arrays of these sizes, or None.

    The kernel needs a compute capability of `oldest` or more, or else exactly Hopper's.
    """
    capability = backends.current_target().compute_capability
    if oldest is None and capability != cards.HOPPER:
        return "it needs an NVIDIA Hopper GPU (compute capability 9.0)"
    if oldest is not None and (capability is None or capability < oldest):
        return "it needs an NVIDIA GPU of compute capability {}.{} or more".format(*oldest)
    if not all(0 < size < 2**31 for size in sizes):  # offsets are 32-bit
        return "its arrays must each have at least one element, and fewer than 2^31"
    return None


def swizzled(columns: int = 64, size: int = 128) -> tuple[Any, Any]:
    """The shared-memory layout that the matrix units read: tiles of 8 rows of `size` bytes."""
    return plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(size)  # type: ignore[abstract]


def store(ref: Any, tile: jax.Array) -> None:
    """Writes registers straight to device memory, also where they fill no whole cache lines."""
    if hasattr(plgpu, "store"):  # from JAX 0.12, where an assignment refuses that
        plgpu.store(ref, tile.astype(ref.dtype), optimized=False)
    else:
        ref[...] = tile.astype(ref.dtype)


def in_place(array: jax.Array) -> Any:
    """A reference for a kernel that updates `array`. `frozen` gives the result.

    In a scan, XLA would otherwise let the kernel read or write a slice of a stack directly. Its
    output would then be another buffer than its input, and hold garbage.
    """
    return jax.new_ref(jax.lax.optimization_barrier(array))


def frozen(ref: Any) -> jax.Array:
    return jax.lax.optimization_barrier(jax.ref.freeze(ref))


def kernel(body: Callable[..., None], **options: Any) -> Callable[..., Any]:
    """`plgpu.kernel` for the current target: compiled, or interpreted with race detection.

    Inside `shard_map`, the outputs vary along the mesh axes along which any operand does.
    """

    @functools.wraps(body)
    def noting_scratch(*refs: Any, **named: Any) -> None:
        declared = options.get("scratch_types", [])
        tree: Any
        types, tree = jax.tree.flatten(declared if named else list(declared))
        given = named or list(refs[len(refs) - len(declared) :])
        token = _scratch.set(list(zip(tree.flatten_up_to(given), types, strict=True)))
        try:
            body(*refs, **named)
        finally:
            _scratch.reset(token)

    def launch(*operands: Any) -> Any:
        interpret = None
        if backends.current_target().interpret:
            interpret = plgpu.InterpretGPUParams(detect_races=True)
        results = plgpu.kernel(noting_scratch, interpret=interpret, **options)(*operands)
        return vary_like(results, operands)

    return launch


def declared_transforms(ref: Any) -> tuple[Any, ...]:
    """The tiling and swizzle of the scratch that `ref` views. JAX 0.12's references lack them."""
    for scratch, declared in _scratch.get():
        if getattr(scratch, "ref", scratch) is getattr(ref, "ref", ref):
            return tuple(declared.transforms)
    return ()
