"""The angles of the rotary position code.

Shapes: B rows, T tokens, r rotated elements of a head.
"""

import math

import jax
import numpy as np

from ultrajax.config.rope import RopeScalingConfig
from ultrajax.models.spec import RotarySpec
from ultrajax_kernels.attention.rotary import cos_sin_of
from ultrajax_kernels.phases import angles, turn_fractions


def cos_sin(spec: RotarySpec, positions: jax.Array, reach: float) -> jax.Array:
    """int32[B or 1, T] -> float32[B or 1, T, r]: cosines, then sines.

    `reach` is the most tokens that the row, or its cache, has room for.
    """
    table = cos_sin_of(angles(positions[:, :, None], turn_fractions(frequencies(spec, reach))))
    factor = _attention_factor(spec.scaling) if spec.scaling else 1
    return table if factor == 1 else table * factor


def frequencies(spec: RotarySpec, reach: float = 0) -> np.ndarray:
    """Radians per position, float64[r/2]."""
    plain = spec.theta ** -(np.arange(0, spec.width, 2) / spec.width)
    scaling = spec.scaling
    if scaling is None:
        return plain
    if scaling.rope_type == "linear":
        return plain / scaling.factor
    original = scaling.original_max_position_embeddings
    assert original is not None
    if scaling.rope_type == "longrope":
        return plain / np.array(scaling.long_factor if reach > original else scaling.short_factor)
    # The others slow down the frequencies that make few turns in the original context.
    turns = original * plain / (2 * math.pi)
    if scaling.rope_type == "llama3":
        kept = np.interp(
            turns, np.array([scaling.low_freq_factor, scaling.high_freq_factor]), [0, 1]
        )
    else:
        kept = _yarn_ramp(spec, scaling, turns[0])
    return plain * (kept + (1 - kept) / scaling.factor)


def _yarn_ramp(spec: RotarySpec, scaling: RopeScalingConfig, most_turns: float) -> np.ndarray:
    """From 1 down to 0, linear in a frequency's index (arXiv:2309.00071, as its code has it)."""
    first, last = (
        spec.width / 2 * math.log(most_turns / turns, spec.theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, spec.width - 1)
    return 1 - np.clip((np.arange(spec.width // 2) - first) / (last - first or 1e-3), 0, 1)


def _attention_factor(scaling: RopeScalingConfig) -> float:
    stretch = math.log(scaling.factor)
    if scaling.rope_type == "yarn":
        return scaling.attention_factor or 1 + stretch / 10
    if scaling.rope_type == "longrope":
        original = math.log(scaling.original_max_position_embeddings or 0)
        return scaling.attention_factor or math.sqrt(1 + stretch / original)
    return 1
