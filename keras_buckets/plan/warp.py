"""Geometry as a value: where an image lands when it is turned, scaled, cut and padded.

Coordinates are continuous (x, y), so the centre of the first pixel is at (0.5, 0.5). Sizes are (height, width).
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]

# The EXIF orientation that turns an image so many degrees anticlockwise.
TURNS = {0: 1, 90: 8, 180: 3, 270: 6}
# What each EXIF orientation does: whether it mirrors x, whether it mirrors y, and whether it then swaps them.
_MOVES = {
    1: (False, False, False),
    2: (True, False, False),
    3: (True, True, False),
    4: (False, True, False),
    5: (False, False, True),
    6: (False, True, True),
    7: (True, True, True),
    8: (True, False, True),
}


class Box(NamedTuple):
    """A rectangle, in pixels."""

    top: float
    left: float
    height: float
    width: float

    def rounded_size(self) -> Size:
        return round(self.height), round(self.width)

    def slices(self) -> tuple[slice, slice]:
        """The rows and columns of a box whose edges are whole numbers."""
        top, left, height, width = map(round, self)
        return slice(top, top + height), slice(left, left + width)

    def scaled(self, down: float, across: float) -> "Box":
        return Box(self.top * down, self.left * across, self.height * down, self.width * across)


class Warp(NamedTuple):
    """An image of `size` gets an EXIF `orientation`. Its `window` then lands on the `target` of a `canvas`.

    >>> warp = fit((2, 4), (6, 4), "pad")
    >>> warp.target, warp.points(np.array([0.5, 0.5])).tolist()
    (Box(top=2, left=0, height=2, width=4), [0.5, 2.5])
    """

    size: Size
    orientation: int
    window: Box
    target: Box
    canvas: Size

    def points(self, xy: NDArray[np.float64]) -> NDArray[np.float64]:
        """Where points of the image, as an array whose last axis is (x, y), lie on the canvas."""
        window, target = self.window, self.target
        scale = np.array([target.width / window.width, target.height / window.height])
        moved = _oriented(xy, self.size, self.orientation) - [window.left, window.top]
        return np.asarray(moved * scale + [target.left, target.top])

    def inverse(self) -> "Warp":
        """The warp that takes the canvas back to the image."""
        back = {6: 8, 8: 6}.get(self.orientation, self.orientation)
        window = _oriented_box(self.target, self.canvas, back)
        target = _oriented_box(self.window, oriented_size(self.size, self.orientation), back)
        return Warp(self.canvas, back, window, target, self.size)

    def scaled(self, factor: int) -> "Warp":
        """The same warp for an image and a canvas that are `factor` times as large."""
        size, canvas = ((height * factor, width * factor) for height, width in (self.size, self.canvas))
        return Warp(
            size, self.orientation, self.window.scaled(factor, factor), self.target.scaled(factor, factor), canvas
        )


def oriented_size(size: Size, orientation: int) -> Size:
    """A size after an EXIF orientation, or before it."""
    return (size[1], size[0]) if orientation > 4 else size


def whole(size: Size, orientation: int, canvas: Size) -> Warp:
    """The whole image, turned and scaled to fill the canvas."""
    return Warp(size, orientation, Box(0, 0, *oriented_size(size, orientation)), Box(0, 0, *canvas), canvas)


@functools.lru_cache(maxsize=4096)
def fit(size: Size, canvas: Size, shape_mode: str) -> Warp:
    """An image centred on a canvas, cut or padded on each axis. `"resize"` first scales it to cover the canvas."""
    scaled = size
    if shape_mode == "resize":
        scale = max(canvas[0] / size[0], canvas[1] / size[1])
        scaled = max(round(size[0] * scale), canvas[0]), max(round(size[1] * scale), canvas[1])
    kept = min(scaled[0], canvas[0]), min(scaled[1], canvas[1])
    window = _centred(kept, scaled).scaled(size[0] / scaled[0], size[1] / scaled[1])
    return Warp(size, 1, window, _centred(kept, canvas), canvas)


def _centred(inner: Size, outer: Size) -> Box:
    return Box((outer[0] - inner[0]) // 2, (outer[1] - inner[1]) // 2, *inner)


def _oriented(xy: NDArray[np.float64], size: Size, orientation: int) -> NDArray[np.float64]:
    *mirrored, swapped = _MOVES[orientation]
    moved = np.where(mirrored, np.array(size[::-1]) - xy, xy)
    return moved[..., ::-1] if swapped else moved


def _oriented_box(box: Box, size: Size, orientation: int) -> Box:
    corners = np.array([[box.left, box.top], [box.left + box.width, box.top + box.height]], np.float64)
    (left, top), (right, bottom) = np.sort(_oriented(corners, size, orientation), axis=0).tolist()
    return Box(top, left, bottom - top, right - left)
