"""The input image, which is itself a spatial field."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_buckets.fields.base import Call, TransformError
from keras_buckets.fields.layout import ArraySpec
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.colour import with_channels
from keras_buckets.pixels.geometry import warped
from keras_buckets.pixels.image_ref import ImageRef
from keras_buckets.pixels.padding import Padding
from keras_buckets.pixels.reader import Reader
from keras_buckets.plan.warp import Size, Warp


@dataclass
class ImagePixels:
    """See `Spatial`. `channels` and `dtype` are those after the transform.

    `only_capped` says that no option but `max_side` sizes the image before it is fitted to its shape.
    """

    channels: int
    dtype: str
    interpolation: str
    pad_value: Padding = 0
    rescale: float | None = None
    planar: bool = False
    only_capped: bool = True
    keyword = "image"

    def spec(self, canvas: Size) -> ArraySpec:
        return ArraySpec((*canvas, self.channels), self.dtype if self.rescale is None else "float32", self.planar)

    def read(self, cell: Any, ref: ImageRef, reader: Reader) -> Pixels:
        return reader.image(ref)

    def warp(self, value: Pixels, warp: Warp, out: Pixels | None = None) -> Pixels:
        rescale = None if out is None else self.rescale
        return warped(value, warp, self.interpolation, out, pad_value=self.pad_value, rescale=rescale)

    def padded_with(self, value: Padding) -> "ImagePixels":
        return replace(self, pad_value=value)

    def to_transform(self, value: Pixels, call: Call) -> dict[str, Any]:
        return {"image": np.require(value, requirements=["C", "W"])}

    def from_transform(self, result: Mapping[str, Any], value: Pixels, call: Call) -> Pixels:
        return checked_pixels(result, "image", call)


def checked_pixels(result: Mapping[str, Any], keyword: str, call: Call) -> Pixels:
    """One of a transform's results, with a channel axis. It must have the size that was planned."""
    if np.ndim(result.get(keyword, 0)) not in (2, 3):
        raise TransformError(f"must return a dict with an array under {keyword!r}, as albumentations does.")
    pixels = with_channels(np.asarray(result[keyword]))
    if pixels.shape[:2] != call.after:
        raise TransformError(
            f"turned (height, width) {call.before} into {pixels.shape[:2]} for the {keyword}, but the batch was "
            f"planned for {call.after}. A transform must keep each image's size, or give all images one size, "
            "declared as output_size=(height, width). To size images, use max_side, min_side, height, area or crop."
        )
    return pixels
