"""The types of decoded images."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

Pixels = NDArray[Any]


class Decoded(NamedTuple):
    """What a decoder gives, and the EXIF orientation that is still to be applied.

    A decoder that shrinks an image rounds its size up. `extent` is then the picture's exact (height, width).
    """

    pixels: Pixels
    orientation: int = 1
    extent: tuple[float, float] | None = None
