"""The arguments of one `rms_norm` call."""

import dataclasses

import jax

KERNEL_PREFIX = "pallas_rms_norm_"  # by which a checkpoint policy can tell these cheap kernels


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    x: jax.Array  # [N, D]
    gain: jax.Array  # float32[D]
    bias: jax.Array | None  # float32[D]
    eps: float = dataclasses.field(metadata={"static": True})
    center: bool = dataclasses.field(metadata={"static": True})
