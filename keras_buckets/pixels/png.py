"""PNG files. Plain grey and colour take a fast decoder, and all others Pillow; they give the same bytes."""

import contextlib
import functools
import io
from typing import Any

import cv2
import numpy as np

from keras_buckets.errors import ImageError
from keras_buckets.formats import pillow, png
from keras_buckets.formats.header import Header
from keras_buckets.pixels import colour
from keras_buckets.pixels.arrays import Pixels


def decode(data: bytes, header: Header, dtype: str, *, may_hold_gil: bool) -> Pixels:
    """The pixels as stored. `may_hold_gil` admits the fastest decoder, which keeps other threads waiting."""
    found = _plain(data, header, may_hold_gil) if header.channels and header.bits <= 8 else None
    return _general(png.without_metadata(data), header, dtype) if found is None else found


def _plain(data: bytes, header: Header, may_hold_gil: bool) -> Pixels | None:
    """`None` if the fast decoder refuses the file."""
    if header.bits == 1 and (packed := png.as_packed_rows(data)):
        rows = _plain(packed, header._replace(width=-(-header.width // 8), bits=8), may_hold_gil)
        return None if rows is None else colour.from_bits(rows[:, :, 0], header.width)
    if header.bits == 8 and may_hold_gil:
        with contextlib.suppress(Exception):  # It raises a bare Exception.
            pixels: Pixels = _kornia()(data, header[:2], "mono" if header.channels == 1 else "rgb")
            return pixels
        return None
    flags = cv2.IMREAD_GRAYSCALE if header.channels == 1 else cv2.IMREAD_COLOR_RGB
    with contextlib.suppress(cv2.error):
        found = cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
        return None if found is None else colour.with_channels(found)
    return None


@functools.cache
def _kornia() -> Any:
    import kornia_rs

    return kornia_rs.io.decode_image_png_u8


def _general(data: bytes, header: Header, dtype: str) -> Pixels:
    with pillow.opened(io.BytesIO(data), "PNG") as image:
        key = image.info.get("transparency")
        if header.bits == 16 and image.mode in ("RGB", "RGBA") and (dtype == "uint16" or key is not None):
            return _deep_colour(data)
        if image.mode.startswith(("L", "I")) and isinstance(key, int):
            # Pillow stretches grey of 2 or 4 bits to 8, but not the value that marks transparency.
            grey = colour.from_pillow(image, transparency=False)
            white = np.iinfo(grey.dtype).max
            return np.dstack(
                [grey, np.where(grey == key * (white // (2**header.bits - 1)), 0, white).astype(grey.dtype)]
            )
        return colour.from_pillow(image)


def _deep_colour(data: bytes) -> Pixels:
    """Colour of 16 bits, of which Pillow would keep only the upper 8."""
    deep = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if deep is None:
        raise ImageError("the PNG file is truncated or damaged")
    return np.ascontiguousarray(deep[:, :, [2, 1, 0, 3][: deep.shape[2]]])
