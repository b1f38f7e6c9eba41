"""Turning and placing pixels. Arrays are (height, width, channels)."""

import cv2
import numpy as np

from keras_buckets.load.spec import Pixels

# The EXIF orientation that turns an image so many degrees anticlockwise.
TURNS = {0: 1, 90: 8, 180: 3, 270: 6}
_ROTATIONS = {3: cv2.ROTATE_180, 6: cv2.ROTATE_90_CLOCKWISE, 8: cv2.ROTATE_90_COUNTERCLOCKWISE}
# For the mirrored orientations, the rotation that comes before a flip from left to right.
_MIRRORED = {2: 1, 4: 3, 5: 6, 7: 8}


def orient(pixels: Pixels, orientation: int) -> Pixels:
    """Apply an EXIF orientation."""
    if orientation == 1:
        return pixels
    if orientation in _MIRRORED:
        return np.ascontiguousarray(orient(pixels, _MIRRORED[orientation])[:, ::-1])
    turned = cv2.rotate(pixels, _ROTATIONS[orientation])
    return turned.reshape(*turned.shape[:2], -1)


def oriented_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """(height, width) after an EXIF orientation, or before it."""
    return (size[1], size[0]) if orientation > 4 else size


def covering(size: tuple[int, int], shape: tuple[int, int]) -> tuple[int, int]:
    """The least size with the same aspect that covers `shape`."""
    scale = max(shape[0] / size[0], shape[1] / size[1])
    return max(round(size[0] * scale), shape[0]), max(round(size[1] * scale), shape[1])


def centred(inner: tuple[int, ...], outer: tuple[int, ...]) -> tuple[slice, slice]:
    """The part of `outer` that `inner` covers when both have one centre."""
    top, left = max(outer[0] - inner[0], 0) // 2, max(outer[1] - inner[1], 0) // 2
    return slice(top, top + inner[0]), slice(left, left + inner[1])


def place(pixels: Pixels, out: Pixels, *, pad_value: float, rescale: float | None) -> None:
    """Write `pixels` into the centre of `out`, cropping or padding each axis, and rescale."""
    if pixels.shape != out.shape:
        pixels = pixels[centred(out.shape, pixels.shape)]
        rows, columns = centred(pixels.shape, out.shape)
        padding = pad_value if rescale is None else np.float32(pad_value) * np.float32(rescale)
        out[: rows.start] = out[rows.stop :] = out[rows, : columns.start] = out[rows, columns.stop :] = padding
        out = out[rows, columns]
    if rescale is None:
        out[...] = pixels
    else:
        np.multiply(pixels, np.float32(rescale), out=out, dtype=np.float32)
