"""A checkpoint's weights as plain float32 matrices: decoded, and with their adapters added in."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from ultrajax.models.blueprint import Blueprint
from ultrajax.models.linear import EncodedMatrix
from ultrajax.models.lora import Lora
from ultrajax.runs.checkpoints import restore
from ultrajax.runs.directory import read_config, read_info
from ultrajax.runs.lookup import CheckpointRef


def stored_lora(checkpoint: CheckpointRef) -> Lora | None:
    model = read_config(checkpoint.run).model
    return Blueprint(model, read_info(checkpoint.run)["vocab_size"]).lora if model.lora else None


def merged_layers(
    checkpoint: CheckpointRef, lora: Lora, name: str, adds_adapter: bool = True
) -> Iterator[jax.Array]:
    """Each layer of a declared weight, or the whole of one that is not stacked.

    The stack waits on the host, so that the device holds one layer at a time.
    """
    parts = lora.parts(name) if adds_adapter else lora.base_parts(name)
    like = {f"params/{part}": lora.weights[part].stored_like for part in parts}
    arrays = restore(checkpoint, like, on_host=True)
    assemble = functools.partial(lora.matrix if adds_adapter else lora.base, name)
    layers = lora.weights[parts[0]].layers
    for index in range(len(layers)) if layers else [...]:
        yield _decoded(assemble({part: arrays[f"params/{part}"][index] for part in parts}))


@jax.jit
def _decoded(matrix: jax.Array | EncodedMatrix) -> jax.Array:
    return (matrix.decoded() if isinstance(matrix, EncodedMatrix) else matrix).astype(jnp.float32)
