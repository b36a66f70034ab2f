"""From the `parallel` table and the devices at hand to the sizes of the mesh."""

import dataclasses
from collections.abc import Iterator

from ultrajax.config import Config
from ultrajax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Layout:
    stages: int = 1  # on different devices; under mode `single` a pipeline's stages share one
    replicas: int = 1  # each has its own rows: `data.size` x `expert.size`
    tensor: int = 1
    fsdp: bool = False
    context: int = 1
    experts: int = 1  # replicas that share each layer's experts
    group: int | None = None  # replicas that shard one copy of the weights; by default all

    @property
    def copies(self) -> int:
        """Of the weights, under FSDP."""
        return max(self.replicas // self.group, 1) if self.fsdp and self.group else 1

    @property
    def shape(self) -> tuple[int, ...]:
        """Along `mesh.AXES`."""
        data = self.replicas // (self.copies * self.experts)
        return self.stages, self.copies, data, self.experts, self.context, self.tensor

    @property
    def devices(self) -> int:
        return self.stages * self.replicas * self.context * self.tensor

    @property
    def weight_shards(self) -> int:
        """How many devices FSDP shards a matrix over, were it on."""
        return min(self.replicas, self.group or self.replicas) * self.context

    def with_fewer_replicas(self) -> Iterator["Layout"]:
        """This layout, and then each that leaves more devices idle."""
        for replicas in range(self.replicas, 0, -self.experts):
            if replicas % min(replicas, self.group or 1) == 0:
                yield dataclasses.replace(self, replicas=replicas)

    def __str__(self) -> str:
        sizes = {
            "stages": self.stages,
            "replicas": self.replicas // self.experts,
            "expert parts": self.experts,
            "context parts": self.context,
            "tensor parts": self.tensor,
        }
        parts = " x ".join(f"{size} {name}" for name, size in sizes.items() if size > 1)
        groups = f" in {self.copies} groups" * (self.copies > 1)
        return (parts or "one device") + (f" with FSDP{groups}" if self.fsdp else "")


def layout_for(config: Config, available: int) -> Layout:
    """Raises InputError, with a layout that would work, if the devices do not suit the config."""
    parallel = config.parallel
    if parallel.devices > available:
        raise InputError(
            f"parallel.world_size = {parallel.devices} ({parallel.spelled_sizes}) needs more "
            f"devices than the {available} found; "
            f"{parallel.advice(config.model, config.training, available)}"
        )
    if parallel.mode == "single":
        return Layout()
    stages, tensor, fsdp = parallel.pipeline.stages, parallel.tensor.size, parallel.fsdp.enabled
    context, experts, data = parallel.context.size, parallel.expert.size, parallel.data.size
    if parallel.mode == "auto":
        data = (parallel.world_size or available) // (stages * experts * context * tensor)
        for fault in parallel.group_faults(data):
            raise InputError(f'parallel.mode = "auto" makes {data} replicas, but {fault}')
    group = parallel.fsdp.group_size and parallel.fsdp.group_size // (context * tensor)
    return Layout(stages, data * experts, tensor, fsdp, context, experts, group)
