"""What a worker is told: one row's source, and how images are to be decoded."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_buckets.checks import one_of, whole_number

Pixels = NDArray[Any]

CHANNELS = {"grayscale": 1, "rgb": 3, "rgba": 4}
INTERPOLATIONS = ("fast", "nearest", "box", "bilinear", "bicubic", "lanczos")

# Where a row's pixels are: in its file (and wanted by the cache, or not), or in a cache or pack.
FILE, WANTED, RAW, LZ4 = 0, -1, 1, 2


@dataclass(frozen=True)
class PixelOptions:
    """The steps before a cache or pack. Pixels stored under other options cannot be used."""

    color_mode: str = "rgb"
    max_side: int | None = None
    interpolation: str = "fast"
    dtype: str = "uint8"

    def __post_init__(self) -> None:
        one_of("color_mode", self.color_mode, CHANNELS)
        one_of("interpolation", self.interpolation, INTERPOLATIONS)
        one_of("dtype", self.dtype, ("uint8", "uint16"))
        object.__setattr__(self, "dtype", np.dtype(self.dtype).name)
        if self.max_side is not None:
            object.__setattr__(self, "max_side", whole_number("max_side", self.max_side))

    @property
    def channels(self) -> int:
        return CHANNELS[self.color_mode]


class Box(NamedTuple):
    """A rectangle in an image, in pixels."""

    top: float
    left: float
    height: float
    width: float

    def rounded_size(self) -> tuple[int, int]:
        return round(self.height), round(self.width)

    def slices(self) -> tuple[slice, slice]:
        """The rows and columns of a box whose edges are whole numbers."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


class Decoded(NamedTuple):
    """What a decoder gives, and the EXIF orientation that is still to be applied.

    A decoder that shrinks an image rounds its size up. `extent` is then the picture's exact (height, width).
    """

    pixels: Pixels
    orientation: int = 1
    extent: tuple[float, float] | None = None


class ImageRef(NamedTuple):
    """All that is needed to load one row, so that no worker holds the table.

    `height` and `width` are as displayed, and `out_height` and `out_width` after `max_side`; both before `turn`.
    A `file_size` of -1 is unknown, and an `orientation` of 0 is the file's own.
    """

    row: int
    name: str
    mask: str | None
    height: int
    width: int
    out_height: int
    out_width: int
    file_size: int
    orientation: int
    page: int
    turn: int
    codec: int = FILE
    offset: int = 0
    length: int = 0
    checksum: int = 0

    def __str__(self) -> str:
        return f"row {self.row}, {self.name}" + (f", page {self.page}" if self.page else "")
