"""The formats that Pillow decodes: BMP, GIF, WebP, AVIF, HEIF, JPEG 2000 and PNM."""

import io
import re
from typing import IO

import cv2
import imagecodecs
import numpy as np

from keras_buckets.checks import optional_module
from keras_buckets.errors import ImageError
from keras_buckets.formats import pillow
from keras_buckets.pixels import colour
from keras_buckets.pixels.arrays import Pixels

_PPM_LARGEST = re.compile(rb"P[36](?:(?:\s|#[^\r\n]*[\r\n])+(\d+)){3}")
_AV1_SETTINGS = re.compile(rb"av1C\x81.(.)", re.DOTALL)
_CODESTREAM = b"\xff\x4f\xff\x51"
_DEPTH_IN_CODESTREAM = 42


def decode(file: IO[bytes], kind: str, dtype: str) -> Pixels:
    """The pixels as stored. Pillow keeps only 8 bits of colour, so deeper colour is read by other decoders."""
    with pillow.opened(file, kind) as image:
        if dtype == "uint16" and kind in _DEEP_READERS and not image.mode.startswith(("I", "P")):
            file.seek(0)
            if (deep := _DEEP_READERS[kind](file.read())) is not None:
                if image.mode == "CMYK" or deep.shape[:2] != (image.height, image.width) or deep.dtype != np.uint16:
                    raise ImageError(f'this variant of {kind} is not read at full depth. Use dtype="uint8"')
                return deep
        if kind == "JPEG2000" and image.mode in ("LA", "RGB", "RGBA"):
            file.seek(0)
            if (coarse := _jpeg_2000(file.read(), to_8_bits=True)) is not None:
                return coarse
        return colour.from_pillow(image)


def _ppm(data: bytes) -> Pixels | None:
    found = _PPM_LARGEST.match(data)
    if found is None or int(found[1]) < 256:
        return None
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ImageError("the PPM file is truncated or damaged")
    return np.asarray(np.rint(values[:, :, ::-1] * (65535 / int(found[1]))).clip(max=65535), np.uint16)


def _jpeg_2000(data: bytes, *, to_8_bits: bool = False) -> Pixels | None:
    signed, depth = divmod(data[data.index(_CODESTREAM) + _DEPTH_IN_CODESTREAM], 128)
    bits = depth + 1
    if bits <= 8:
        return None
    values = colour.with_channels(imagecodecs.jpeg2k_decode(data)).astype(np.int64) + (signed << depth)
    if to_8_bits:  # With Pillow's rounding, but not its overflow, which turns white into black.
        return np.asarray(np.minimum((values + (1 << bits - 9)) >> bits - 8, 255), np.uint8)
    return colour.stretched(values, bits)


def _avif(data: bytes) -> Pixels | None:
    found = _AV1_SETTINGS.search(data)
    if found is None or not found[1][0] & 0x40:
        return None
    values = colour.with_channels(imagecodecs.avif_decode(data, index=0, numthreads=1))
    return colour.stretched(values, 12 if found[1][0] & 0x20 else 10)


def _heif(data: bytes) -> Pixels | None:
    heif = optional_module("pillow_heif", extra="heif")
    image = heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False, hdr_to_16bit=False)
    bits = image.info["bit_depth"]
    return colour.stretched(colour.with_channels(np.asarray(image)), bits) if bits > 8 else None


# Each gives `None` for a file of 8 bits or fewer.
_DEEP_READERS = {"PPM": _ppm, "JPEG2000": _jpeg_2000, "AVIF": _avif, "HEIF": _heif}
