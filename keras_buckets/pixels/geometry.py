"""Applying geometry to pixels. Arrays are (height, width, channels)."""

import cv2
import numpy as np

from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.padding import Padding, pad
from keras_buckets.pixels.resize import resize, resize_window
from keras_buckets.plan.warp import Warp, oriented_size

_ROTATIONS = {3: cv2.ROTATE_180, 6: cv2.ROTATE_90_CLOCKWISE, 8: cv2.ROTATE_90_COUNTERCLOCKWISE}
# For the mirrored orientations, the rotation that comes before a flip from left to right.
_MIRRORED = {2: 1, 4: 3, 5: 6, 7: 8}
_QUARTERS = {8: 1, 3: 2, 6: 3}
_SMALL_PART = 4
_OPENCV_DTYPES = (np.uint8, np.uint16, np.int32, np.float32)


def orient(pixels: Pixels, orientation: int) -> Pixels:
    """Apply an EXIF orientation."""
    if orientation == 1:
        return pixels
    if orientation in _MIRRORED:
        return np.ascontiguousarray(orient(pixels, _MIRRORED[orientation])[:, ::-1])
    if pixels.dtype not in _OPENCV_DTYPES or pixels.shape[2] > 4:
        return np.ascontiguousarray(np.rot90(pixels, _QUARTERS[orientation]))
    turned = cv2.rotate(pixels, _ROTATIONS[orientation])
    return turned.reshape(*turned.shape[:2], -1)


def warped(
    pixels: Pixels,
    warp: Warp,
    interpolation: str,
    out: Pixels | None = None,
    *,
    pad_value: Padding = 0,
    rescale: float | None = None,
) -> Pixels:
    """The canvas of `warp`, in `out` if that is given. `pixels` show the whole image, at `warp.size` or smaller."""
    small_part = warp.window.height * warp.window.width * _SMALL_PART < warp.size[0] * warp.size[1]
    if small_part and warp.orientation in _QUARTERS:  # A view, so that only the part is copied.
        pixels = _window(np.rot90(pixels, _QUARTERS[warp.orientation]), warp, interpolation)
    else:
        pixels = _window(orient(pixels, warp.orientation), warp, interpolation)
    if out is None:
        if pixels.shape[:2] == warp.canvas and rescale is None:
            return pixels
        out = np.empty((*warp.canvas, pixels.shape[2]), pixels.dtype if rescale is None else np.float32)
    rows, columns = warp.target.slices()
    write(pixels, out if pixels.shape == out.shape else out[rows, columns], rescale)
    if pixels.shape != out.shape:
        pad(out, rows, columns, pad_value, rescale)
    return out


def write(pixels: Pixels, out: Pixels, rescale: float | None = None) -> None:
    """Copy `pixels` to `out`, which may be a view of a channels-first batch, and rescale them."""
    if out.shape[2] > 1 and out.strides[2] > out.strides[0]:
        # OpenCV separates channels several times as fast as NumPy's strided copy.
        fast = pixels.dtype in (np.uint8, np.uint16, np.float32) and out.shape[2] <= 4
        for channel, plane in enumerate(cv2.split(pixels) if fast else pixels.transpose(2, 0, 1)):
            write(plane[:, :, None], out[:, :, channel : channel + 1], rescale)
    elif rescale is None:
        out[...] = pixels
    else:
        np.multiply(pixels, np.float32(rescale), out=out, dtype=np.float32)


def _window(pixels: Pixels, warp: Warp, interpolation: str) -> Pixels:
    """The window of oriented `pixels`, at the size of the target."""
    height, width = oriented_size(warp.size, warp.orientation)
    wanted = warp.target.rounded_size()
    if pixels.shape[:2] == wanted and warp.window[2:] == (height, width):
        return pixels
    down, across = wanted[0] / warp.window.height, wanted[1] / warp.window.width
    keep, size = warp.window.scaled(down, across), (height * down, width * across)
    if all(abs(value - round(value)) < 1e-6 for value in (*keep, *size)):  # A part of the whole, resized.
        return resize(pixels, (round(size[0]), round(size[1])), interpolation, keep=keep)
    window = warp.window.scaled(pixels.shape[0] / height, pixels.shape[1] / width)
    return resize_window(pixels, window, wanted, interpolation)
