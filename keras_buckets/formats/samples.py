"""From what decoding libraries give to grey or RGB of 8 or 16 bits."""

from typing import Any

import numpy as np

from keras_buckets.arrays import Array, with_channels
from keras_buckets.errors import ImageError

# A table of the eight pixels of each byte, as one 64-bit number. OpenCV only copies it, so it may be a float.
_EIGHT_GREYS = (np.unpackbits(np.arange(256, dtype=np.uint8)) * np.uint8(255)).view(np.float64)


def from_pillow(image: Any, *, transparency: bool = True) -> Array:
    """Decode to grey of 8 or 16 bits, RGB or RGBA."""
    if image.mode == "F":
        raise ImageError("its samples are floats, which have no fixed black and white. Convert it to 8 or 16 bits")
    if image.mode.startswith("I"):
        return np.asarray(image).astype(np.uint16)[:, :, None]
    image.load()
    mode = "RGBA" if transparency and image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return with_channels(np.asarray(image if image.mode == mode else image.convert(mode)))


def from_flags(flags: Array, *, set_is_white: bool) -> Array:
    """Zeros and ones as black and white. `flags` is overwritten."""
    values = flags.view(np.uint8)  # In uint8, -1 is 255.
    return np.negative(values, out=values) if set_is_white else np.subtract(values, np.uint8(1), out=values)


def from_bits(rows: Array, width: int) -> Array:
    """Rows of packed bits, in which a set bit is white."""
    import cv2

    return cv2.LUT(rows, _EIGHT_GREYS).view(np.uint8)[:, :width, None]


def stretched(samples: Array, bits: int) -> Array:
    """Unsigned samples of any depth, on the full scale of uint8 if they fit there, or else of uint16."""
    dtype, white = (np.uint8, 255) if bits <= 8 else (np.uint16, 65535)
    if bits in (8, 16):
        return samples.astype(dtype, copy=False)
    return np.asarray(np.rint(samples * (white / (2**bits - 1))), dtype)
