"""The calls on which the kernels are checked."""

from typing import Any

from ultrajax_kernels import backends, cards
from ultrajax_kernels.running_sum_sample import running_sum_samples
from ultrajax_kernels.sample import Draws, Sample
from ultrajax_kernels.swiglu import swiglu


def samples(dtype: Any) -> list[Sample]:
    draw = Draws(dtype)

    def layer(tokens: int, width: int, hidden: int) -> Sample:
        gate, up = draw.narrow(2, width, hidden, scale=width**-0.5)
        down = draw.narrow(hidden, width, scale=hidden**-0.5)
        return Sample(swiglu, (draw.narrow(tokens, width), gate, up, down))

    found = [layer(2304, 384, 1280)]
    if backends.current_target().compute_capability == cards.HOPPER:
        found.append(layer(256, 2048, 256))  # at this width it reads the two projections apart
    return found + running_sum_samples(in_float8=False)
