"""From what a decoder gives to the colour mode and depth that were asked for."""

from typing import Any

import cv2
import numpy as np
from PIL import Image

from keras_buckets.errors import ImageError
from keras_buckets.pixels.arrays import Pixels

# ITU-R 601 luma, in Pillow's own fixed point, so that every path gives the same grey.
_LUMA = np.array([19595, 38470, 7471], np.uint64)
# A table of the eight pixels of each byte, as one 64-bit number. OpenCV only copies it, so it may be a float.
_EIGHT_GREYS = (np.unpackbits(np.arange(256, dtype=np.uint8)) * np.uint8(255)).view(np.float64)


def from_pillow(image: Any, *, transparency: bool = True) -> Pixels:
    """Decode to grey of 8 or 16 bits, RGB or RGBA."""
    if image.mode == "F":
        raise ImageError("its samples are floats, which have no fixed black and white. Convert it to 8 or 16 bits")
    if image.mode.startswith("I"):
        return np.asarray(image).astype(np.uint16)[:, :, None]
    image.load()
    mode = "RGBA" if transparency and image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return with_channels(np.asarray(image if image.mode == mode else image.convert(mode)))


def from_flags(flags: Pixels, *, set_is_white: bool) -> Pixels:
    """Zeros and ones as black and white. `flags` is overwritten."""
    values = flags.view(np.uint8)  # In uint8, -1 is 255.
    return np.negative(values, out=values) if set_is_white else np.subtract(values, np.uint8(1), out=values)


def from_bits(rows: Pixels, width: int) -> Pixels:
    """Rows of packed bits, in which a set bit is white."""
    return cv2.LUT(rows, _EIGHT_GREYS).view(np.uint8)[:, :width, None]


def stretched(samples: Pixels, bits: int) -> Pixels:
    """Unsigned samples of any depth, on the full scale of uint8 if they fit there, or else of uint16."""
    dtype, white = (np.uint8, 255) if bits <= 8 else (np.uint16, 65535)
    if bits in (8, 16):
        return samples.astype(dtype, copy=False)
    return np.asarray(np.rint(samples * (white / (2**bits - 1))), dtype)


def with_channels(pixels: Pixels) -> Pixels:
    """With a channel axis."""
    return pixels[:, :, None] if pixels.ndim == 2 else pixels


def convert(pixels: Pixels, channels: int, dtype: str) -> Pixels:
    """Scale the depth, composite on white unless alpha is wanted, and add or merge channels."""
    if pixels.dtype != dtype:
        if dtype == "uint16":
            pixels = pixels * np.uint16(257)
        else:
            pixels = with_channels(cv2.convertScaleAbs(pixels, alpha=1 / 257))
    if pixels.shape[2] == channels:
        return pixels
    white = np.iinfo(pixels.dtype).max
    alpha = None
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[:, :, :-1], pixels[:, :, -1:]
        if channels != 4:
            ink = (white - pixels).astype(np.uint32) * alpha
            pixels = (white - (ink + white // 2) // white).astype(pixels.dtype)
    if channels == 1:
        return pixels if pixels.shape[2] == 1 else _grey(pixels)
    if pixels.shape[2] == 1:
        pixels = cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_GRAY2RGB)
    if channels == 3:
        return pixels
    return np.dstack([pixels, np.full_like(pixels[:, :, :1], white) if alpha is None else alpha])


def _grey(rgb: Pixels) -> Pixels:
    if rgb.dtype == np.uint8:
        return np.asarray(Image.fromarray(rgb).convert("L"))[:, :, None]
    grey: Pixels = ((rgb @ _LUMA + 0x8000) >> 16).astype(rgb.dtype)
    return grey[:, :, None]
