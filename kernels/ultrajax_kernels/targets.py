"""The device that ops are traced for, and the card that will run them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from ultrajax_kernels import architecture, cards

OLDEST_JAX_FOR_PALLAS = (0, 11, 2)
OLDEST_SOUND_JAX_ON_CPU = (0, 11, 1)  # older ones have faults that we steer around


@dataclasses.dataclass(frozen=True)
class Target:
    """The device that ops are traced for."""

    platform: str  # "cpu", "gpu" or "tpu"
    device_kind: str = ""  # as `jax.Device.device_kind`
    compute_capability: tuple[int, int] | None = None  # NVIDIA GPUs only
    interpret: bool = False  # Pallas kernels run in their interpreter, on the CPU
    absent: bool = False  # programs are compiled for it, and never run

    @property
    def is_tpu_before_v5(self) -> bool:
        """These have at most 16 MiB of VMEM, and fewer ways to move values between lanes."""
        return self.device_kind.startswith(("TPU v2", "TPU v3", "TPU v4"))


# A JAX user context is part of the key of every trace cache, so no target sees another's choice.
_target = jax.make_user_context(None)


@contextlib.contextmanager
def target(
    platform: str,
    device_kind: str = "",
    compute_capability: str | tuple[int, int] | None = None,
    *,
    interpret: bool = False,
    absent: bool = False,
) -> Iterator[None]:
    """Traces ops for a device other than the default one: `target("gpu", "NVIDIA H100", "9.0")`.

    Lower inside it too. On a newer GPU the kernels then keep to that card's instructions and
    shared memory, and run. With `absent`, nothing is taken from this machine's device.
    """
    platform = "gpu" if platform == "cuda" else platform
    if platform not in ("cpu", "gpu", "tpu"):
        raise ValueError(f"platform must be cpu, gpu or tpu, not {platform!r}")
    capability = _capability(compute_capability)
    if capability is not None and jax.__version_info__ >= OLDEST_JAX_FOR_PALLAS:
        architecture.follow(_card_to_lower_for)
    with _target(Target(platform, device_kind, capability, interpret, absent)):
        yield


def current_target() -> Target:
    """The innermost `target`, or else JAX's default device."""
    if _target.value is not None:
        return _target.value
    device = default_device()
    capability = _capability(getattr(device, "compute_capability", None))
    return Target(device.platform, device.device_kind, capability)


def current_card() -> cards.Card:
    """The card that kernels size their tiles and grids for; an H100 if the target is no card."""
    aim = current_target()
    if aim.compute_capability is None:
        return cards.CARDS["h100"]
    card = cards.described(aim.device_kind, aim.compute_capability)
    if (here := card_here()) is None:
        return card
    if _target.value is None:
        return here
    shared_memory = min(card.shared_memory, here.shared_memory)
    return dataclasses.replace(
        card, shared_memory=shared_memory, multiprocessors=here.multiprocessors
    )


def default_device() -> Any:
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    return device


def card_here() -> cards.Card | None:
    """The card that will run what is being traced, if there is one."""
    aim = current_target()
    if aim.absent or aim.interpret:
        return None
    device = default_device()
    capability = _capability(getattr(device, "compute_capability", None))
    if capability is None:
        return None
    shared_memory = device.shared_memory_per_block_optin
    return cards.Card(device.device_kind, capability, shared_memory, device.core_count)


def _card_to_lower_for() -> cards.Card | None:
    if _target.value is None or _target.value.compute_capability is None:
        return None
    card, here = current_card(), card_here()
    if here is not None and here.compute_capability < card.compute_capability:
        return dataclasses.replace(card, compute_capability=here.compute_capability)
    return card


def _capability(value: str | tuple[int, int] | None) -> tuple[int, int] | None:
    if not isinstance(value, str):
        return value
    major, _, minor = value.partition(".")
    return (int(major), int(minor or 0)) if major.isdigit() else None  # AMD's read "gfx942"
