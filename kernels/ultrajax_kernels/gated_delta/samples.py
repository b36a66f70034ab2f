"""The call on which the kernels are checked: Qwen3.5's heads, two to a key."""

from typing import Any

from ultrajax_kernels.gated_delta import gated_delta
from ultrajax_kernels.sample import Draws, Sample


def samples(dtype: Any) -> list[Sample]:
    draw, (rows, tokens, heads, width) = Draws(dtype), (2, 320, 4, 128)
    options: dict[str, Any] = {"normalize": True, "starts": draw.starts(rows, tokens)}
    inputs = {
        **{name: draw.narrow(rows, tokens, heads // 2, width) for name in "qk"},
        "v": draw.narrow(rows, tokens, heads, width),
        "log_decay": -abs(draw.wide(rows, tokens, heads, scale=0.05)),
        "beta": 0.5 + draw.wide(rows, tokens, heads, scale=0.1),
    }
    return [Sample(lambda x, backend: gated_delta(**x, **options, backend=backend), (inputs,))]
