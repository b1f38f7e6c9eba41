"""The input image, which is itself a spatial field."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_buckets.load.fields.base import SizeChangedError
from keras_buckets.load.image_ref import ImageRef
from keras_buckets.load.layout import ArraySpec
from keras_buckets.load.pixels.arrays import Pixels
from keras_buckets.load.pixels.colour import with_channels
from keras_buckets.load.pixels.geometry import warped
from keras_buckets.load.pixels.reader import Reader
from keras_buckets.plan.warp import Size, Warp


@dataclass
class ImagePixels:
    """See `Spatial`. `channels` and `dtype` are those after the transform."""

    channels: int
    dtype: str
    interpolation: str
    pad_value: float = 0
    rescale: float | None = None
    planar: bool = False
    keyword: str = "image"
    batch_keyword: str = "images"

    def spec(self, canvas: Size) -> ArraySpec:
        return ArraySpec((*canvas, self.channels), self.dtype if self.rescale is None else "float32", self.planar)

    def read(self, cell: Any, ref: ImageRef, reader: Reader) -> Pixels:
        return reader.image(ref)

    def warp(self, value: Pixels, warp: Warp, out: Pixels | None = None) -> Pixels:
        rescale = None if out is None else self.rescale
        return warped(value, warp, self.interpolation, out, pad_value=self.pad_value, rescale=rescale)

    def to_transform(self, value: Pixels) -> Any:
        return np.require(value, requirements=["C", "W"])

    def from_transform(self, result: Any, size: Size | None) -> Pixels:
        return checked_pixels(result, size)


def checked_pixels(result: Any, size: Size | None) -> Pixels:
    """A transform's result with a channel axis. It must have `size`, unless that is `None`."""
    pixels = with_channels(np.asarray(result))
    if size is not None and pixels.shape[:2] != size:
        raise SizeChangedError(pixels.shape[:2])
    return pixels
