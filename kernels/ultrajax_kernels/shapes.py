"""The check of an op's optional arguments."""

from typing import Any


def require_shape(name: str, array: Any, *shapes: tuple[int, ...]) -> None:
    """Raises ValueError unless `array` is None or has one of the shapes."""
    if array is not None and array.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must have shape {wanted}, not {array.shape}")
