"""The Polar Express (Amsel et al., arXiv:2505.16932): the best odd quintic for each iteration.

Each is the nearest to 1 over the singular values that the ones before it can have left.
"""

import functools

import numpy as np

Quintic = tuple[float, float, float]  # the coefficients of x, x^3 and x^5

_LEAST_SINGULAR_VALUE = 1e-3  # of a matrix of norm 1, that is meant to be lifted
_CUSHION = 0.024  # a fit from lower than this would send some large values almost to zero
_SAFETY = 1.02  # room above the interval, for bfloat16's rounding


@functools.cache
def quintics(steps: int) -> list[Quintic]:
    found, low, high = [], _LEAST_SINGULAR_VALUE, 1.0
    for _ in range(steps):
        reach = high * _SAFETY
        best = _nearest_to_one(max(low, _CUSHION * reach), reach)
        ends = _powers([low, reach]) @ best
        best *= 2 / ends.sum()  # centred on 1 again, over the whole interval
        low = 2 * ends[0] / ends.sum()
        high = 2 - low
        found.append(tuple(best.tolist()))
    return found


def _nearest_to_one(low: float, high: float) -> np.ndarray:
    """By Remez's exchange: the error alternates between both ends and two turning points."""
    points = np.linspace(low, high, 4)
    for _ in range(30):
        system = np.column_stack([_powers(points), [1, -1, 1, -1]])
        a, b, c, _ = np.linalg.solve(system, np.ones(4))
        points[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a])))
    return np.array([a, b, c])


def _powers(x: list[float] | np.ndarray) -> np.ndarray:
    return np.power.outer(x, [1, 3, 5])
