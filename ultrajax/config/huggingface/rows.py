"""How a file's tensors are made of our weights. One table is read in both directions."""

from collections.abc import Callable
from typing import Any, NamedTuple

HEAD = "lm_head.weight"
ANY_STACK = "blocks.*."


class Form(NamedTuple):
    """From a NumPy array of ours to theirs, and back. `back` may leave it to be reshaped."""

    out: Callable[[Any], Any]
    back: Callable[[Any], Any]


def _transposed(array: Any) -> Any:
    return array.swapaxes(-1, -2)


SAME = Form(lambda array: array, lambda array: array)
TRANSPOSED = Form(_transposed, _transposed)  # PyTorch's Linear is [outputs, inputs]
CONVOLUTION = Form(lambda kernel: kernel.T[:, None], lambda kernel: kernel.T)  # [K, C], [C, 1, K]
MATRIX = Form(lambda slabs: slabs.reshape(-1, slabs.shape[-1]), SAME.back)
# Their norm multiplies by 1 + weight. No gain is decayed, so both forms train alike.
ZERO_CENTRED = Form(lambda gain: gain - 1, lambda offset: offset + 1)


def head_by_head(heads: int) -> Form:
    """`TRANSPOSED`, for two projections of one size whose heads take turns."""

    def regrouped(rows: Any, *groups: int) -> Any:
        return rows.reshape(*groups, -1, rows.shape[-1]).swapaxes(0, 1).reshape(rows.shape)

    return Form(lambda ours: regrouped(ours.T, 2, heads), lambda rows: regrouped(rows, heads, 2).T)


class Row(NamedTuple):
    """A row of a table, passed over where a model lacks its weights.

    A first `{}` in its name stands for each layer, and a second for each expert.
    """

    name: str
    parts: tuple[str, ...]  # our weights, which are joined along their last axis
    form: Form = SAME


def linear(name: str, *modules: str, form: Form = TRANSPOSED) -> list[Row]:
    """The weight and the bias of a projection or convolution that joins several of ours."""
    return [
        Row(f"{name}.weight", tuple(f"{module}.kernel" for module in modules), form),
        Row(f"{name}.bias", tuple(f"{module}.bias" for module in modules)),
    ]


def norm(name: str, module: str, form: Form = SAME) -> list[Row]:
    return [
        Row(f"{name}.weight", (f"{module}.gain",), form),
        Row(f"{name}.bias", (f"{module}.bias",)),
    ]


def under(theirs: str, ours: str, *rows: Row) -> list[Row]:
    """The rows, with a prefix on either side."""
    return [
        Row(theirs + name, tuple(ours + part for part in parts), form) for name, parts, form in rows
    ]


def decoder(*layer: Row, gains: Form = SAME) -> list[Row]:
    """A whole model under Llama's names, around the rows of a layer."""
    return [
        Row("model.embed_tokens.weight", ("embedding",)),
        *under("model.layers.{}.", ANY_STACK, *layer),
        *norm("model.norm", "final_norm", gains),
        Row(HEAD, ("output",)),
    ]
