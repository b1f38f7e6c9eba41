"""The types of decoded images."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[Any]


class Decoded(NamedTuple):
    """What a decoder gives, and the EXIF orientation that is still to be applied.

    A decoder that shrinks an image rounds its size up. `extent` is then the picture's exact (height, width).
    """

    pixels: Pixels
    orientation: int = 1
    extent: tuple[float, float] | None = None


def value_range(dtype: str) -> tuple[float, float]:
    """The least and the greatest value of a dtype."""
    if dtype.startswith("float"):
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return np.iinfo(dtype).min, np.iinfo(dtype).max
