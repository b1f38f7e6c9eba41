"""Resizing with any of the filters. Arrays are (height, width, channels)."""

import math

import numpy as np
from PIL import Image

from keras_buckets.pixels import fast_filter
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.plan.warp import Box

# An enlarged image is made whole and then cut, unless it is both this large and this many times the part that is kept.
_LARGE, _WASTEFUL = 4_000_000, 4


def resize(pixels: Pixels, size: tuple[int, int], interpolation: str, *, keep: Box | None = None) -> Pixels:
    """Resize to (height, width), and return the part `keep` of the result, by default all of it."""
    keep = keep or Box(0, 0, *size)
    rows, columns = keep.slices()
    if pixels.shape[:2] == size:
        return pixels[rows, columns]
    if interpolation == "nearest":
        for axis, part in enumerate((rows, columns)):
            nearest = (np.arange(part.start, part.stop) * 2 + 1) * pixels.shape[axis] // (2 * size[axis])
            pixels = pixels.take(nearest, axis=axis)
        return pixels
    kept = keep.rounded_size()
    if interpolation != "fast" and math.prod(size) <= max(_LARGE, _WASTEFUL * math.prod(kept)):
        return _with_pillow(pixels, None, size, interpolation)[rows, columns]
    window = keep.scaled(pixels.shape[0] / size[0], pixels.shape[1] / size[1])
    return resize_window(pixels, window, kept, interpolation)


def resize_window(
    pixels: Pixels, window: Box, size: tuple[int, int], interpolation: str, *, reduced: bool = False
) -> Pixels:
    """The `window` of `pixels`, whose edges need not be whole numbers, at (height, width)."""
    if interpolation == "nearest":
        for axis, (start, length) in enumerate(zip(window[:2], window[2:], strict=True)):
            centres = start + (np.arange(size[axis]) + 0.5) * length / size[axis]
            pixels = pixels.take(centres.astype(np.int64), axis=axis, mode="clip")
        return pixels
    if interpolation != "fast":
        return _with_pillow(pixels, window, size, interpolation)
    if window.height * window.width * 2 < pixels.shape[0] * pixels.shape[1]:
        pixels, window = _around(pixels, window, margin=math.ceil(2 * max(window.height / size[0], 1)) + 2)
    if fast_filter.suits(pixels, window, size):
        return fast_filter.resize(pixels, window, size, reduced=reduced)
    return _with_pillow(pixels, window, size, "bilinear", gap=4.0)


def _around(pixels: Pixels, window: Box, *, margin: int) -> tuple[Pixels, Box]:
    """The pixels that a filter needs for `window`, and the window within them."""
    top, left = max(int(window.top) - margin, 0), max(int(window.left) - margin, 0)
    bottom, right = int(window.top + window.height) + margin, int(window.left + window.width) + margin
    return pixels[top:bottom, left:right], window._replace(top=window.top - top, left=window.left - left)


def _with_pillow(
    pixels: Pixels, window: Box | None, size: tuple[int, int], interpolation: str, *, gap: float = 2.0
) -> Pixels:
    """Pillow widens its filters as it shrinks, so thin strokes fade but survive. It first takes the means of
    blocks, down to `gap` times the size."""
    height, width = size
    resample = Image.Resampling[interpolation.upper()]
    box = None
    if window is not None:
        bottom, right = min(window.top + window.height, len(pixels)), min(window.left + window.width, pixels.shape[1])
        box = window.left, window.top, right, bottom
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3, 4):
        image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
        return np.asarray(image.resize((width, height), resample, box, reducing_gap=gap)).reshape(height, width, -1)
    planes = [
        Image.fromarray(plane.astype(np.float32)).resize((width, height), resample, box)
        for plane in pixels.transpose(2, 0, 1)
    ]
    result: Pixels = np.stack([np.asarray(plane) for plane in planes], axis=2)
    if pixels.dtype.kind in "iu":
        result = np.clip(np.rint(result), np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
    return np.asarray(result, pixels.dtype)
