"""Which sizes of a model the devices must divide, and a layout that does divide them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ultrajax.config.dragon import DragonConfig
from ultrajax.config.mamba import MambaConfig
from ultrajax.config.mamba_mixer import MAMBA1
from ultrajax.config.model import ModelConfig, has_mixer
from ultrajax.config.training import TrainingConfig

_MOST_DEVICES_SUGGESTED = 2**16


class Sizes(NamedTuple):
    """The `size` of each of these tables under `parallel`."""

    data: int = 1
    tensor: int = 1
    context: int = 1
    expert: int = 1

    @property
    def devices(self) -> int:
        """Of one stage."""
        return math.prod(self)


class Split(NamedTuple):
    """A logical axis that tensor parallelism shards."""

    axis: str
    size: int
    origin: str  # the keys that set the size


def tensor_splits(model: ModelConfig, parts: int, partition: str) -> list[Split]:
    if isinstance(model, DragonConfig):
        return [_dragon_split(model, parts, partition)]
    splits = []
    if isinstance(model, MambaConfig) and has_mixer(model, "mamba"):
        size = model.mamba.inner_size(model.n_embd)
        origin = model.mamba.inner_origin(model.n_embd)
        if model.memory_system == MAMBA1:
            splits.append(Split("inner", size, f"the {size} inner channels ({origin})"))
        else:
            size //= model.mamba.headdim
            origin += f" over model.mamba.headdim = {model.mamba.headdim}"
            splits.append(Split("inner", size, f"the {size} heads ({origin})"))
    if has_mixer(model, "gated_delta"):
        heads = model.gated_delta.key_heads
        splits.append(Split("inner", heads, f"model.gated_delta.key_heads = {heads}"))
    sizes = {}
    if has_mixer(model, "attention"):
        sizes["heads"] = "n_head"
        # With fewer key-value heads than devices, each device keeps them all and uses one.
        if parts <= model.n_kv_head or parts % model.n_kv_head:
            sizes["kv_heads"] = "n_kv_head"
    if any(layer.feed_forward for layer in model.kinds_of_layer()):
        sizes["mlp"] = "intermediate_size"
    for axis, key in sizes.items():
        splits.append(Split(axis, getattr(model, key), f"model.{key} = {getattr(model, key)}"))
    for key in ("intermediate_size", "shared_intermediate_size"):
        if model.moe.enabled and (width := getattr(model.moe, key)):
            splits.append(Split("mlp", width, f"model.moe.{key} = {width}"))
    return splits


def _dragon_split(model: DragonConfig, parts: int, partition: str) -> Split:
    heads, each = model.n_head, model.neurons_per_head
    if partition == "head_aligned":
        origin = f'model.n_head = {heads} under parallel.tensor.partition = "head_aligned"'
        return Split("neuron_heads", heads, origin)
    if key := model.key_that_needs_whole_heads:
        return Split("neuron_heads", heads, f"model.n_head = {heads} under {key}")
    # Rotary positions turn pairs of neighbours, which must stay on one device.
    pairs = model.rotary_embedding == "rope"
    size = each // 2 if pairs else each
    if size % parts and heads % parts == 0:
        return Split("neuron_heads", heads, f"model.n_head = {heads}")
    origin = (
        f"model.n_head = {heads} or a head's {size} {'pairs of ' * pairs}neurons (of "
        f"{model.neurons} in all, from model.latent_total or model.mlp_internal_dim_multiplier)"
    )
    return Split("neurons", size, origin)


def tensor_faults(model: ModelConfig, tensor: int, partition: str) -> Iterator[str]:
    for split in tensor_splits(model, tensor, partition):
        if split.size % tensor:
            yield f"parallel.tensor.size = {tensor} must divide {split.origin}"


def row_lengths(training: TrainingConfig) -> dict[str, int]:
    """By key, the length of a row in each stage of the run."""
    lengths = {"training.block_size": training.block_size}
    for index, stage in enumerate(training.stages):
        if stage.block_size:
            lengths[f"training.stages[{index}].block_size"] = stage.block_size
    return lengths


def carrying_key(training: TrainingConfig) -> str | None:
    """A key under which a state passes from call to call, which split rows do not allow."""
    keys = ("tbptt_chunk_size", "tbptt_persist_across_steps")
    return next((f"training.{key}" for key in keys if getattr(training, key)), None)


def implied_mode(sizes: Sizes, devices: int, fsdp: bool) -> str:
    if devices == 1:
        return "single"
    if sizes.tensor > 1:
        return "hybrid_2d" if sizes.devices > sizes.tensor else "tensor_parallel_neuron"
    return "fsdp" if fsdp else "ddp"


def working_layout(
    model: ModelConfig,
    training: TrainingConfig,
    devices: int,
    stages: int,
    asked: Sizes,
    partition: str,
    fsdp: bool,
    group_size: int | None,
) -> str:
    """Keys that use the most of `devices`, with sizes near those that were asked for."""
    room = min(devices // stages, _MOST_DEVICES_SUGGESTED)
    moe = getattr(model, "moe", None)
    length = 1 if carrying_key(training) else math.gcd(*row_lengths(training).values())
    context = _largest_divisor(length, min(asked.context, room))
    experts = moe.num_experts if moe and moe.enabled else 1
    expert = _largest_divisor(experts, min(asked.expert, room // context))
    options = (
        Sizes(used // parts, parts, context, expert)
        for used in range(room // (context * expert), 0, -1)
        for parts in sorted(divisors(used), key=lambda parts: abs(math.log(parts / asked.tensor)))
    )
    working = (one for one in options if not any(tensor_faults(model, one.tensor, partition)))
    sizes = next(working, Sizes())
    world = sizes.devices * stages if room else 1
    shards = fsdp and sizes.devices > sizes.tensor
    keys: dict[str, object] = {
        "mode": f'"{implied_mode(sizes, world, shards)}"',
        "world_size": world,
    }
    for axis, size in sizes._asdict().items():
        if axis in ("data", "tensor") or getattr(asked, axis) > 1:
            keys[f"{axis}.size"] = size
    if fsdp and not shards:
        keys["fsdp.enabled"] = "false"
    if group_size:
        replica = sizes.devices // sizes.data
        keys["fsdp.group_size"] = replica * _largest_divisor(
            sizes.data, min(group_size // replica, sizes.data)
        )
    return "this would work: " + ", ".join(f"parallel.{key} = {keys[key]}" for key in keys)


def _largest_divisor(number: int, most: int) -> int:
    return next(n for n in range(max(most, 1), 0, -1) if number % n == 0)


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
