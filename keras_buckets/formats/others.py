"""The formats that Pillow decodes: BMP, GIF, WebP, AVIF, HEIF, JPEG 2000 and PNM."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

import numpy as np

from keras_buckets.arrays import Array, with_channels
from keras_buckets.errors import ImageError, optional_module
from keras_buckets.formats import pillow
from keras_buckets.formats.base import Decoded, Header, Request, all_bytes, stretched
from keras_buckets.formats.pillow import PillowFormat, from_pillow

_PPM_LARGEST = re.compile(rb"P[36](?:(?:\s|#[^\r\n]*[\r\n])+(\d+)){3}")
_AV1_SETTINGS = re.compile(rb"av1C\x81.(.)", re.DOTALL)
_CODESTREAM = b"\xff\x4f\xff\x51"
_DEPTH_IN_CODESTREAM = 42


@dataclass
class _Other(PillowFormat):
    """Pillow keeps only 8 bits of colour, so `deep` reads deeper colour. It gives `None` for 8 bits or fewer."""

    name: str
    signature: bytes
    suffixes: tuple[str, ...]
    deep: Callable[[bytes], Array | None] | None = None
    lossy: bytes | None = None

    def decode(self, file: IO[bytes], header: Header, request: Request) -> Decoded:
        with pillow.opened(file, self.name) as image:
            in_colour = not image.mode.startswith(("I", "P"))
            deep = self.deep(all_bytes(file)) if self.deep and in_colour and request.options.dtype == "uint16" else None
            if deep is not None and (image.mode == "CMYK" or deep.shape[:2] != header.size or deep.dtype != np.uint16):
                raise ImageError(f'this variant of {self.name} is not read at full depth. Use dtype="uint8"')
            if deep is None and self.name == "JPEG2000" and image.mode in ("LA", "RGB", "RGBA"):
                deep = _jpeg_2000(all_bytes(file), to_8_bits=True)
            return Decoded(from_pillow(image) if deep is None else deep)


def _ppm(data: bytes) -> Array | None:
    import cv2

    found = _PPM_LARGEST.match(data)
    if found is None or int(found[1]) < 256:
        return None
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ImageError("the PPM file is truncated or damaged")
    return np.asarray(np.rint(values[:, :, ::-1] * (65535 / int(found[1]))).clip(max=65535), np.uint16)


def _jpeg_2000(data: bytes, *, to_8_bits: bool = False) -> Array | None:
    import imagecodecs

    signed, depth = divmod(data[data.index(_CODESTREAM) + _DEPTH_IN_CODESTREAM], 128)
    bits = depth + 1
    if bits <= 8:
        return None
    values = with_channels(imagecodecs.jpeg2k_decode(data)).astype(np.int64) + (signed << depth)
    if to_8_bits:  # With Pillow's rounding, but not its overflow, which turns white into black.
        return np.asarray(np.minimum((values + (1 << bits - 9)) >> bits - 8, 255), np.uint8)
    return stretched(values, bits)


def _avif(data: bytes) -> Array | None:
    import imagecodecs

    found = _AV1_SETTINGS.search(data)
    if found is None or not found[1][0] & 0x40:
        return None
    values = with_channels(imagecodecs.avif_decode(data, index=0, numthreads=1))
    return stretched(values, 12 if found[1][0] & 0x20 else 10)


def _heif(data: bytes) -> Array | None:
    heif = optional_module("pillow_heif", extra="heif")
    image = heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False, hdr_to_16bit=False)
    bits = image.info["bit_depth"]
    return stretched(with_channels(np.asarray(image)), bits) if bits > 8 else None


FORMATS = [
    _Other("GIF", rb"GIF8[79]a", (".gif",)),
    _Other("BMP", rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0", (".bmp",)),
    _Other("WEBP", rb"RIFF....WEBP", (".webp",), lossy=rb"(?!.*VP8L)"),
    _Other("JPEG2000", rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", (".jp2", ".j2k"), _jpeg_2000, rb".*?\xff\x52\0.{10}\0"),
    _Other("AVIF", rb"....ftyp(?:....){0,5}?avi[fs]", (".avif",), _avif, b"."),
    _Other("HEIF", rb"....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1)", (".heif", ".heic"), _heif, b"."),
    _Other("PPM", rb"P[1-6]\s+[#\d]", (".ppm", ".pbm", ".pgm", ".pnm"), _ppm),
]
