"""A checkpoint's weights as plain matrices: decoded, and with their adapters added in."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ultrajax.models.blueprint import Blueprint
from ultrajax.models.lora import Lora
from ultrajax.models.stored import EncodedMatrix
from ultrajax.runs.layout import read_config, read_info
from ultrajax.runs.lookup import CheckpointRef


def stored_lora(checkpoint: CheckpointRef) -> Lora | None:
    model = read_config(checkpoint.run).model
    return Blueprint(model, read_info(checkpoint.run)["vocab_size"]).lora if model.lora else None


@dataclasses.dataclass(frozen=True)
class Merged(Mapping[str, Any]):
    """The weights that the layers declare. As in `stored_arrays`, an index reads only its part."""

    lora: Lora
    stored: Mapping[str, Any]  # by the names of `lora.weights`
    dtype: DTypeLike  # in which they will be held, so that the sum is rounded as training rounds it
    adds_adapters: bool = True

    def __getitem__(self, name: str) -> Any:
        parts = self.lora.parts(name) if self.adds_adapters else self.lora.base_parts(name)
        arrays = {part: self.stored[part] for part in parts}
        return arrays[name] if parts == [name] else _Matrices(self, name, arrays)

    def __contains__(self, name: object) -> bool:
        return name in self.lora.declared

    def __iter__(self) -> Iterator[str]:
        return iter(self.lora.declared)

    def __len__(self) -> int:
        return len(self.lora.declared)


@dataclasses.dataclass(frozen=True)
class _Matrices:
    """A projection in float32. An index begins with the layer and the expert, if it picks any."""

    merged: Merged
    name: str
    arrays: Mapping[str, Any]

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self[()]

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        lora = self.merged.lora
        leading = tuple(itertools.takewhile(lambda one: isinstance(one, int), index))
        parts = {}
        for part, array in self.arrays.items():
            weight = lora.weights[part]
            dtype = self.merged.dtype if weight.frozen and weight.is_castable else weight.dtype
            parts[part] = np.asarray(array[leading]).astype(dtype)
        assemble = lora.matrix if self.merged.adds_adapters else lora.base
        return np.asarray(_decoded(assemble(self.name, parts)))[index[len(leading) :]]


@jax.jit
def _decoded(matrix: EncodedMatrix) -> jax.Array:
    return matrix.decoded().astype(jnp.float32)
