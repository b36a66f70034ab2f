"""A file's tensors, each cut from our weights as a row of a family's table says."""

import dataclasses
import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ultrajax.config.huggingface.rows import ANY_STACK, Form, Row
from ultrajax.models.weights import Weight

Shape = tuple[int, ...]

_OF_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight")


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One tensor of a file."""

    parts: dict[str, Shape]  # without the axes that `index` selects on, and without padding
    index: tuple[int, ...]  # the layer's place in its stack, and then the expert's
    form: Form
    dtype: str | None = None  # if it is not the file's type of floats

    @property
    def shape(self) -> Shape:
        return self.form.out(np.broadcast_to(np.int8(0), self.joined_shape)).shape

    @property
    def size(self) -> int:
        return math.prod(self.joined_shape)

    def take(self, params: Mapping[str, Any]) -> np.ndarray:
        """`params` are arrays, or anything that gives one when it is indexed."""
        views = [
            params[name][*self.index, *map(slice, shape)] for name, shape in self.parts.items()
        ]
        return self.form.out(views[0] if len(views) == 1 else np.concatenate(views, axis=-1))

    def split(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """The reverse of `take`: what each part holds at `index`."""
        return self.cut(self.form.back(values).reshape(self.joined_shape))

    def cut(self, joined: np.ndarray) -> dict[str, np.ndarray]:
        """Each part's share of the last axis."""
        ends = list(itertools.accumulate(shape[-1] for shape in list(self.parts.values())[:-1]))
        return dict(zip(self.parts, np.split(joined, ends, -1) if ends else [joined], strict=True))

    @property
    def joined_shape(self) -> Shape:
        first, *others = self.parts.values()
        return (*first[:-1], first[-1] + sum(shape[-1] for shape in others)) if others else first


def tensors_of(rows: Iterable[Row], weights: Mapping[str, Weight]) -> dict[str, Tensor]:
    """A model's tensors by name, those of one weight together."""
    stacks = dict.fromkeys(name.split(".")[1] for name in weights if name.startswith("blocks."))
    tensors = {}
    for (name, patterns, form), stack in itertools.product(rows, stacks or [""]):
        parts = [pattern.replace(ANY_STACK, f"blocks.{stack}.") for pattern in patterns]
        if not weights.keys() >= set(parts):
            continue
        first, depth = weights[parts[0]], name.count("{}")
        shapes = {part: weights[part].shape[depth:] for part in parts}
        # Rounded, the bias would change which experts are chosen.
        dtype = "float32" if first.role == "choice_bias" else None
        for index in np.ndindex(first.shape[:depth]):
            numbers = (first.layers[index[0]], *index[1:]) if index else ()
            tensors[name.format(*numbers)] = Tensor(shapes, index, form, dtype)
    return tensors


def with_stacked_experts(
    tensors: Mapping[str, Tensor], names: Collection[str]
) -> dict[str, Tensor]:
    """For files with these `names`, which may hold all the experts of a layer in two tensors."""
    result: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        stacked = None
        if match := _OF_ONE_EXPERT.fullmatch(name):
            kinds = ("down",) if match[2] == "down" else ("gate_up", match[2])
            stacked = next(
                (one for kind in kinds if (one := f"{match[1]}.{kind}_proj") in names), None
            )
        if stacked is None:
            result[name] = tensor
            continue
        *layer, expert = tensor.index  # The last expert comes last, and sets their number.
        parts = {part: (expert + 1, *shape) for part, shape in tensor.parts.items()}
        earlier = result[stacked].parts if stacked in result else {}
        result[stacked] = Tensor(earlier | parts, tuple(layer), tensor.form)
    return result
