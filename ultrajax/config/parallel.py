"""The `parallel` table."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from ultrajax.config.base import Section
from ultrajax.config.model import ModelConfig
from ultrajax.config.parallel_sizes import (
    Sizes,
    carrying_key,
    divisors,
    implied_mode,
    row_lengths,
    tensor_faults,
    working_layout,
)
from ultrajax.config.pipeline import PipelineConfig
from ultrajax.config.training import TrainingConfig

ParallelMode = Annotated[
    Literal["auto", "single", "ddp", "fsdp", "tensor_parallel_neuron", "hybrid_2d"],
    BeforeValidator(lambda mode: "hybrid_2d" if mode == "hybrid2_d" else mode),
]

_COLLECTIVE_KEYS = (
    "collective_num_nodes",
    "collective_global_address",
    "collective_node_address",
    "collective_data_service_port",
)


class DataParallelConfig(Section):
    """Replicas, each with its own rows, and how their processes find each other."""

    size: PositiveInt = 1
    """Number of replicas."""
    backend: Literal["auto", "nccl", "gloo"] = "auto"
    """Recorded only."""
    find_unused_parameters: bool = False
    """Recorded only."""
    gradient_as_bucket_view: bool = True
    """Recorded only."""
    collective_num_nodes: PositiveInt | None = None
    """Number of processes. Each takes its own index from `RANK`, or from MPI or Slurm."""
    collective_global_address: str | None = None
    """`host:port` of process 0. A scheme such as `ws://` is dropped."""
    collective_node_address: str | None = None
    """This process's address; recorded only."""
    collective_data_service_port: int | None = Field(default=None, ge=1, le=65535)
    """Recorded only."""

    def broken_rules(self) -> Iterator[str]:
        unset = [f"parallel.data.{key}" for key in _COLLECTIVE_KEYS if getattr(self, key) is None]
        if 0 < len(unset) < len(_COLLECTIVE_KEYS):
            yield f"parallel.data.collective_* keys go together, so set {' and '.join(unset)} too"
        for key in ("collective_global_address", "collective_node_address"):
            if getattr(self, key) is not None and not getattr(self, key).strip():
                yield f"parallel.data.{key} must not be blank"


class TensorParallelConfig(Section):
    """Devices that share each layer's neurons, heads or channels."""

    size: PositiveInt = 1
    """Number of devices that share a layer."""
    axis: Literal["neuron"] = "neuron"
    """What is cut: Dragon's neurons, or else heads, hidden channels and the vocabulary."""
    partition: Literal["contiguous", "head_aligned"] = "contiguous"
    """Give a device a range of every Dragon head's neurons, or whole heads."""
    sequence_parallel: bool = False
    """Recorded only."""


class ContextParallelConfig(Section):
    """Devices that share each row, for rows too long for one."""

    size: PositiveInt = 1
    """Number of devices that share a row's tokens. It must divide `training.block_size`."""


class ExpertParallelConfig(Section):
    """Devices that share each layer's experts. In other layers they are further replicas."""

    size: PositiveInt = 1
    """Number of devices that share the experts. It must divide `model.moe.num_experts`."""


class FsdpConfig(Section):
    """Weights and optimiser state cut between the replicas."""

    enabled: bool = False
    """Cut them. Under `mode = "auto"` this also happens when the step would not fit otherwise."""
    group_size: PositiveInt | None = None
    """Neighbouring devices that share one copy of them, such as a host's 8. By default all do."""
    reshard_after_forward: bool = True
    """Gather each layer's weights again for the backward pass, rather than keep them."""
    cpu_offload: bool = False
    """Keep the optimiser's state in host memory between steps."""
    mixed_precision: Literal["disabled", "bf16", "f16"] | None = None
    """Type of the gathered weights and of the computation; by default `training.precision`."""


class ParallelCheckpointConfig(Section):
    """How checkpoints are written."""

    format: Literal["unsharded_v1", "sharded_v2"] = "unsharded_v1"
    """Recorded only: every checkpoint restores under any layout."""
    async_write: bool = True
    """Go on training while a checkpoint is written."""


def _default_mode(keys: dict[str, Any]) -> Any:
    axes, pipeline = [keys[axis] for axis in Sizes._fields], keys["pipeline"]
    sized = keys["world_size"] or any("size" in axis.model_fields_set for axis in axes)
    if not (sized or pipeline.enabled):
        return "auto"
    sizes = Sizes(*(axis.size for axis in axes))
    devices = keys["world_size"] or sizes.devices * pipeline.stages
    return implied_mode(sizes, devices, keys["fsdp"].enabled)


class ParallelConfig(Section):
    """How the work is shared between devices. No layout changes the gradients."""

    data: DataParallelConfig = DataParallelConfig()
    """Replicas and processes."""
    tensor: TensorParallelConfig = TensorParallelConfig()
    """Splitting each layer."""
    context: ContextParallelConfig = ContextParallelConfig()
    """Splitting each row."""
    expert: ExpertParallelConfig = ExpertParallelConfig()
    """Splitting each layer's experts."""
    fsdp: FsdpConfig = FsdpConfig()
    """Splitting the weights between replicas."""
    pipeline: PipelineConfig = PipelineConfig()
    """Splitting the layers into stages."""
    world_size: PositiveInt | None = None
    """Devices to use: the product of the sizes and stages. Under `auto`, by default all."""
    mode: ParallelMode = Field(default_factory=_default_mode)
    """By default what the sizes imply, or with none `auto`, which makes every device a replica."""
    cluster: Literal["none", "tpu", "slurm"] = "none"
    """Find the other processes from the environment of a Cloud TPU slice or a Slurm job."""
    checkpoint: ParallelCheckpointConfig = ParallelCheckpointConfig()
    """How checkpoints are written."""

    @property
    def devices(self) -> int:
        """How many the run takes; under `auto` with no `world_size`, how many at least."""
        return self.world_size or (1 if self.mode == "single" else self._product)

    @property
    def spelled_sizes(self) -> str:
        """The keys whose product is the number of devices."""
        sizes = self._sizes._asdict()
        shown = [axis for axis in sizes if axis in ("data", "tensor") or sizes[axis] > 1]
        keys = [f"parallel.{axis}.size = {sizes[axis]}" for axis in shown]
        stages = [f"parallel.pipeline.stage_count = {self.pipeline.stages}"]
        return " times ".join(keys + stages * self.pipeline.enabled)

    def advice(self, model: ModelConfig, training: TrainingConfig, devices: int) -> str:
        """Names the keys of a layout like this one that works on `devices`."""
        stages = 1 if self.mode == "single" else self.pipeline.stages
        fsdp, partition = self.fsdp, self.tensor.partition
        return working_layout(
            model, training, devices, stages, self._sizes, partition, fsdp.enabled, fsdp.group_size
        )

    def group_faults(self, data: int) -> Iterator[str]:
        """Of `fsdp.group_size`, when `data.size` is this. A group may exceed the devices."""
        size, replica = self.fsdp.group_size, self._sizes._replace(data=1).devices
        if size and size < data * replica and (size % replica or data % (size // replica)):
            nearest = min((replica * n for n in divisors(data)), key=lambda n: abs(n - size))
            yield (
                f"parallel.fsdp.group_size = {size} must divide a stage's {data * replica} devices "
                f"and be a multiple of {replica}, the product of the expert, context and tensor "
                f"sizes; this would work: parallel.fsdp.group_size = {nearest}"
            )

    @model_validator(mode="after")
    def _default_world_size(self) -> Self:
        return self if self.mode == "auto" else self.model_copy(update={"world_size": self.devices})

    def broken_rules(self) -> Iterator[str]:
        if self.cluster != "none" and self.data.collective_num_nodes:
            yield f'parallel.cluster = "{self.cluster}" does not go with parallel.data.collective_*'
        sizes = self.spelled_sizes
        stages = f"parallel.pipeline.stage_count = {self.pipeline.stages}"
        world = f"parallel.world_size = {self.devices}"
        if self._sizes.devices * self.pipeline.stages >= 2**63:
            yield f"{sizes} does not fit in 64 bits"
            return
        if self.mode != "single" and self.pipeline.stages > self.devices:
            yield f"{stages} must not exceed {world}"
        if self.mode not in ("single", "auto") and self._product != self.devices:
            replicas, rest = divmod(self.devices, self._product // self.data.size)
            fix = f"parallel.world_size = {self._product}"
            if not rest and "size" not in self.data.model_fields_set:
                fix = f"parallel.data.size = {replicas}"
            yield f"{sizes} must equal {world}; this would work: {fix}"
        if needs := self._unmet_needs():
            implied = implied_mode(self._sizes, self._product, self.fsdp.enabled)
            hint = f'; the sizes imply parallel.mode = "{implied}"' * (implied != self.mode)
            yield f'parallel.mode = "{self.mode}" needs {" and ".join(needs)}{hint}'

    def _unmet_needs(self) -> list[str]:
        sizes, tensor, fsdp = self._sizes, self.tensor.size, self.fsdp.enabled
        one_replica = [
            (f"{axis}.size = 1", getattr(sizes, axis) == 1)
            for axis in ("data", "context", "expert")
        ]
        whole_layers = "tensor.size = 1", tensor == 1
        whole_weights = "fsdp.enabled = false", not fsdp
        several = "world_size of 2 or more", self.devices >= 2
        one_device = "world_size = 1", self.devices == 1
        needs = {
            "auto": [],
            "single": [one_device, *one_replica, whole_layers, whole_weights],
            "ddp": [several, whole_layers, whole_weights],
            "fsdp": [several, whole_layers, ("fsdp.enabled = true", fsdp)],
            "tensor_parallel_neuron": [several, *one_replica, whole_weights],
            "hybrid_2d": [
                ("world_size of 4 or more", self.devices >= 4),
                ("data.size of 2 or more", sizes.devices > tensor),
                ("tensor.size of 2 or more", tensor >= 2),
            ],
        }
        return [f"parallel.{need}" for need, met in needs[self.mode] if not met]

    def broken_rules_with(self, model: ModelConfig, training: TrainingConfig) -> Iterator[str]:
        yield from self.pipeline.broken_rules_with(model, training)
        sizes = self._least_sizes
        for fault in self._size_faults(model, training):
            yield f"{fault}; {self.advice(model, training, self.devices)}"
        if sizes.devices < 2**32:
            yield from self.group_faults(sizes.data)

    def _size_faults(self, model: ModelConfig, training: TrainingConfig) -> Iterator[str]:
        sizes, partition = self._least_sizes, self.tensor.partition
        yield from tensor_faults(model, sizes.tensor, partition)
        for key, length in row_lengths(training).items():
            if length % sizes.context:
                yield f"parallel.context.size = {sizes.context} must divide {key} = {length}"
        if sizes.context > 1 and (carrying := carrying_key(training)):
            yield f"parallel.context.size = {sizes.context} does not go with {carrying}"
        moe, experts = getattr(model, "moe", None), f"parallel.expert.size = {sizes.expert}"
        if sizes.expert > 1 and not (moe and moe.enabled):
            yield f"{experts} needs model.moe.enabled = true"
        elif moe and moe.num_experts % sizes.expert:
            yield f"{experts} must divide model.moe.num_experts = {moe.num_experts}"

    @property
    def _sizes(self) -> Sizes:
        return Sizes(self.data.size, self.tensor.size, self.context.size, self.expert.size)

    @property
    def _least_sizes(self) -> Sizes:
        """Under `auto`, the replicas follow from the devices found."""
        return self._sizes._replace(data=1) if self.mode == "auto" else self._sizes

    @property
    def _product(self) -> int:
        return self._least_sizes.devices * self.pipeline.stages
