"""Turning, resizing and placing pixels. Arrays are (height, width, channels)."""

import cv2
import numpy as np
from PIL import Image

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


def unorient(pixels: Pixels, orientation: int) -> Pixels:
    """Undo an EXIF orientation."""
    return orient(pixels, {6: 8, 8: 6}.get(orientation, orientation))


def resize(pixels: Pixels, size: tuple[int, int], interpolation: str) -> Pixels:
    """Resize to (height, width). Pillow widens its filters as it shrinks, so thin strokes fade but survive."""
    height, width = size
    if pixels.shape[:2] == size:
        return pixels
    if interpolation == "nearest":
        rows, columns = (
            (np.arange(new) * 2 + 1) * old // (2 * new) for old, new in zip(pixels.shape, size, strict=False)
        )
        resized: Pixels = pixels.take(rows, axis=0).take(columns, axis=1)
        return resized
    resample = Image.Resampling[interpolation.upper()]
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3, 4):
        image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
        return np.asarray(image.resize((width, height), resample, reducing_gap=2.0)).reshape(height, width, -1)
    planes = [
        Image.fromarray(plane.astype(np.float32)).resize((width, height), resample)
        for plane in pixels.transpose(2, 0, 1)
    ]
    result: Pixels = np.stack([np.asarray(plane) for plane in planes], axis=2)
    if pixels.dtype.kind in "iu":
        result = np.clip(np.rint(result), np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
    return np.asarray(result, pixels.dtype)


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
