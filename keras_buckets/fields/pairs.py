"""An image as the target: a clean page, a depth map, or a sharper picture at a whole multiple of the size."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_buckets.arrays import IntArray
from keras_buckets.errors import InputError
from keras_buckets.fields import companions
from keras_buckets.fields.base import Call, Field, Given, TransformError
from keras_buckets.fields.layout import ArraySpec
from keras_buckets.fields.raster import ImagePixels, checked_pixels
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.image_ref import ImageRef
from keras_buckets.pixels.padding import Padding
from keras_buckets.pixels.reader import Reader
from keras_buckets.plan.warp import Size, Warp


@dataclass(frozen=True)
class PairedPixels:
    """See `Spatial`. The target is `factor` times as high and wide as the image, and otherwise `like` it."""

    like: ImagePixels
    factor: int

    @property
    def keyword(self) -> str | None:
        return "mask" if self.factor == 1 else None

    def spec(self, canvas: Size) -> ArraySpec:
        return self.like.spec((canvas[0] * self.factor, canvas[1] * self.factor))

    def read(self, cell: Any, ref: ImageRef, reader: Reader) -> Pixels:
        with companions.opened("target", cell, ref, reader.decoder, factor=self.factor) as target:
            return reader.decoder.companion_pixels(target, (ref.out_height * self.factor, ref.out_width * self.factor))

    def warp(self, value: Pixels, warp: Warp, out: Pixels | None = None) -> Pixels:
        return self.like.warp(value, warp.scaled(self.factor), out)

    def padded_with(self, value: Padding) -> "PairedPixels":
        return replace(self, like=self.like.padded_with(value))

    def to_transform(self, value: Pixels, call: Call) -> dict[str, Any]:
        return {call.style.paired: np.require(value, requirements=["C", "W"])}

    def from_transform(self, result: Mapping[str, Any], value: Pixels, call: Call) -> Pixels:
        pixels = checked_pixels(result, call.style.paired, call)
        if pixels.shape[2] != value.shape[2] or (pixels.dtype != value.dtype and self.like.rescale is None):
            raise TransformError(
                f"turned a target with {value.shape[2]} channels of {value.dtype} into {pixels.shape[2]} of "
                f"{pixels.dtype}. It must keep the channels. To keep floats, pass rescale=1."
            )
        return pixels


class Pairs(Field):
    """`label_mode="image"`."""

    per_pixel = True
    pads_unasked = False

    def __init__(self, given: Given) -> None:
        if given.image is None:
            raise InputError('label_mode="image" needs BucketSequence or BucketLoader.')
        names = given.columns.file_names(given.column)
        self._names, self._factor = np.array(names, dtype=object), given.columns.whole_multiple(names)
        self.spatial = PairedPixels(replace(given.image), self._factor)

    def take(self, rows: IntArray) -> Any:
        return self._names[rows].tolist()

    def real_pixels(self, inside: Pixels) -> Pixels:
        return inside if self._factor == 1 else inside.repeat(self._factor, 1).repeat(self._factor, 2)
