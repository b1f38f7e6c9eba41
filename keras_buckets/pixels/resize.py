"""Resizing with any of the filters. Arrays are (height, width, channels)."""

import math

import cv2
import numpy as np
from PIL import Image

from keras_buckets.arrays import Array, Size
from keras_buckets.pixels import fast_filter
from keras_buckets.plan.warp import Box

_TIE = 1e-6  # A centre on the edge between two pixels takes the later one, however it was rounded.


def resize(pixels: Array, window: Box, size: Size, how: str, *, reduced: bool = False, alpha: bool = False) -> Array:
    """The `window` of `pixels`, whose edges need not be whole numbers, at `size` by the filter `how`."""
    if pixels.shape[2] == 4 and pixels.dtype == np.uint8 and not alpha:  # Pillow would take the last for opacity.
        return np.dstack([resize(part, window, size, how) for part in np.dsplit(pixels, [3])])
    if how == "nearest":
        for axis, (start, length) in enumerate(zip(window[:2], window[2:], strict=True)):
            centres = start + (np.arange(size[axis]) + 0.5) * length / size[axis]
            pixels = pixels.take((centres + _TIE).astype(np.int64), axis=axis, mode="clip")
        return pixels
    if how == "area":  # For densities: the exact means of whole pixels, in any number of channels.
        planes = pixels[window.slices()].transpose(2, 0, 1)
        return np.dstack([cv2.resize(plane, size[::-1], interpolation=cv2.INTER_AREA) for plane in planes])
    if how != "fast":
        return _with_pillow(pixels, window, size, how)
    if window.height * window.width * 2 < pixels.shape[0] * pixels.shape[1]:
        pixels, window = _around(pixels, window, margin=math.ceil(2 * max(window.height / size[0], 1)) + 2)
    if fast_filter.suits(pixels, window, size):
        return fast_filter.resize(pixels, window, size, reduced=reduced)
    return _with_pillow(pixels, window, size, "bilinear", gap=4.0)


def _around(pixels: Array, window: Box, *, margin: int) -> tuple[Array, Box]:
    """The pixels that a filter needs for `window`, and the window within them."""
    top, left = max(int(window.top) - margin, 0), max(int(window.left) - margin, 0)
    bottom, right = int(window.top + window.height) + margin, int(window.left + window.width) + margin
    return pixels[top:bottom, left:right], window._replace(top=window.top - top, left=window.left - left)


def _with_pillow(pixels: Array, window: Box, size: tuple[int, int], interpolation: str, *, gap: float = 2.0) -> Array:
    """Pillow widens its filters as it shrinks, so strokes survive. It first averages down to `gap` times the size."""
    height, width = size
    resample = Image.Resampling[interpolation.upper()]
    bottom, right = min(window.top + window.height, len(pixels)), min(window.left + window.width, pixels.shape[1])
    box = max(window.left, 0), max(window.top, 0), right, bottom
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3, 4):
        image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
        return np.asarray(image.resize((width, height), resample, box, reducing_gap=gap)).reshape(height, width, -1)
    images = (Image.fromarray(plane.astype(np.float32)) for plane in pixels.transpose(2, 0, 1))
    planes = [image.resize((width, height), resample, box) for image in images]
    result: Array = np.stack([np.asarray(plane) for plane in planes], axis=2)
    if pixels.dtype.kind in "iu":
        result = np.clip(np.rint(result), np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
    return np.asarray(result, pixels.dtype)
