"""Describing where an image lands when it is turned, scaled, cut and padded.

Coordinates are continuous (x, y), so the centre of the first pixel is at (0.5, 0.5). Sizes are (height, width).
"""

import functools
from typing import NamedTuple

import numpy as np

from keras_buckets.arrays import FIRST_THAT_SWAPS, MIRRORS_X, MIRRORS_Y, FloatArray, Size, oriented_size

# Where an image lies in its shape: the shares of the spare rows and columns that come before it, each below 1.
Anchor = tuple[float, float]
CENTRE, TOP_LEFT = (0.5, 0.5), (0.0, 0.0)

# The EXIF orientation that turns an image so many degrees anticlockwise.
TURNS = {0: 1, 90: 8, 180: 3, 270: 6}


class Box(NamedTuple):
    top: float
    left: float
    height: float
    width: float

    @classmethod
    def between(cls, corners: FloatArray) -> "Box":
        """The box with two opposite corners, each as (x, y)."""
        (left, top), (right, bottom) = np.sort(corners, axis=0).tolist()
        return cls(top, left, bottom - top, right - left)

    def rounded_size(self) -> Size:
        return round(self.height), round(self.width)

    def slices(self) -> tuple[slice, slice]:
        """The rows and columns of a box whose edges are whole numbers."""
        top, left, height, width = map(round, self)
        return slice(top, top + height), slice(left, left + width)

    def corners(self) -> FloatArray:
        """The top left and the bottom right corner, each as (x, y)."""
        return np.array([[self.left, self.top], [self.left + self.width, self.top + self.height]], np.float64)

    def scaled(self, down: float, across: float) -> "Box":
        return Box(self.top * down, self.left * across, self.height * down, self.width * across)


class Warp(NamedTuple):
    """An image of `size` gets an EXIF `orientation`. Its `window` then lands on the `target` of a `canvas`."""

    size: Size
    orientation: int
    window: Box
    target: Box
    canvas: Size

    def points(self, xy: FloatArray) -> FloatArray:
        """Where points of the image, as an array whose last axis is (x, y), lie on the canvas."""
        scale, offset = self.scale_and_offset()
        return np.asarray(_oriented(xy, self.size, self.orientation) * scale + offset)

    def scale_and_offset(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """Each as (x, y). A point of the oriented image lands at `point * scale + offset`."""
        window, target = self.window, self.target
        across, down = target.width / window.width, target.height / window.height
        return (across, down), (target.left - window.left * across, target.top - window.top * down)

    def inverse(self) -> "Warp":
        """The warp that takes the canvas back to the image."""
        back = {6: 8, 8: 6}.get(self.orientation, self.orientation)
        window = _oriented_box(self.target, self.canvas, back)
        target = _oriented_box(self.window, oriented_size(self.size, self.orientation), back)
        return Warp(self.canvas, back, window, target, self.size)

    def then(self, other: "Warp") -> "Warp":
        """Both warps as one, so that pixels are resampled once. This one must fill its canvas, and `other` not turn."""
        part = other.window.scaled(self.window.height / self.canvas[0], self.window.width / self.canvas[1])
        window = Box(self.window.top + part.top, self.window.left + part.left, part.height, part.width)
        return Warp(self.size, self.orientation, window, other.target, other.canvas)

    def scaled(self, factor: int) -> "Warp":
        """The same warp for an image and a canvas that are `factor` times as large."""
        size, canvas = ((height * factor, width * factor) for height, width in (self.size, self.canvas))
        window, target = self.window.scaled(factor, factor), self.target.scaled(factor, factor)
        return Warp(size, self.orientation, window, target, canvas)


def whole(size: Size, orientation: int, canvas: Size) -> Warp:
    """The whole image, turned and scaled to fill the canvas."""
    return Warp(size, orientation, Box(0, 0, *oriented_size(size, orientation)), Box(0, 0, *canvas), canvas)


@functools.lru_cache(maxsize=4096)
def fit(size: Size, canvas: Size, shape_mode: str, anchor: Anchor = CENTRE) -> Warp:
    """An image placed on a canvas, cut or padded on each axis. It may first be resampled to cover the canvas."""
    scaled = resampled(size, canvas, shape_mode)
    kept = min(scaled[0], canvas[0]), min(scaled[1], canvas[1])
    window = _placed(kept, scaled, anchor).scaled(size[0] / scaled[0], size[1] / scaled[1])
    return Warp(size, 1, window, _placed(kept, canvas, anchor), canvas)


def resampled(size: Size, canvas: Size, shape_mode: str) -> Size:
    """The size of a whole image on the canvas. For `"resize"`, it is the least of the same aspect that covers it."""
    if shape_mode != "resize":
        return canvas if shape_mode == "stretch" else size
    scale = max(canvas[0] / size[0], canvas[1] / size[1])
    return max(round(size[0] * scale), canvas[0]), max(round(size[1] * scale), canvas[1])


def _placed(inner: Size, outer: Size, anchor: Anchor) -> Box:
    if anchor == CENTRE:
        return Box((outer[0] - inner[0]) // 2, (outer[1] - inner[1]) // 2, *inner)
    return Box(int((outer[0] - inner[0] + 1) * anchor[0]), int((outer[1] - inner[1] + 1) * anchor[1]), *inner)


def _oriented(xy: FloatArray, size: Size, orientation: int) -> FloatArray:
    if orientation == 1:
        return xy
    moved = np.where([orientation in MIRRORS_X, orientation in MIRRORS_Y], np.array(size[::-1]) - xy, xy)
    return moved[..., ::-1] if orientation >= FIRST_THAT_SWAPS else moved


def _oriented_box(box: Box, size: Size, orientation: int) -> Box:
    left = size[1] - box.left - box.width if orientation in MIRRORS_X else box.left
    top = size[0] - box.top - box.height if orientation in MIRRORS_Y else box.top
    return Box(left, top, box.width, box.height) if orientation >= FIRST_THAT_SWAPS else Box(top, left, *box[2:])
