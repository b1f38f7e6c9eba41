"""Opening images with Pillow, and the formats that only it reads: BMP, GIF, WebP, AVIF, HEIF, JPEG 2000 and PNM."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from PIL import Image

from keras_buckets.arrays import Array, with_channels
from keras_buckets.errors import ImageError, optional_module, within_limit
from keras_buckets.formats import base
from keras_buckets.formats.base import METADATA_BYTES, Decoded, Format, Header, Request
from keras_buckets.formats.exif import exif_orientation

_PPM_LARGEST = re.compile(rb"P[36](?:(?:\s|#[^\r\n]*[\r\n])+(\d+)){3}")
_AV1_SETTINGS = re.compile(rb"av1C\x81.(.)", re.DOTALL)
_CODESTREAM = b"\xff\x4f\xff\x51"
_DEPTH_IN_CODESTREAM = 42


@contextlib.contextmanager
def opened(file: IO[bytes], kind: str) -> Iterator[Image.Image]:
    """The image, not yet decoded. `Image.open` would apply Pillow's own limit, which is too low for real scans."""
    file.seek(0)
    Image.init()
    reader = optional_module("pillow_heif", extra="heif").HeifImageFile if kind == "HEIF" else Image.OPEN[kind][0]
    try:
        image = reader(file, "")
    except SyntaxError:
        raise ImageError(f"its {kind} header is not one that Pillow can read") from None
    within_limit("MAX_PIXELS", image.width * image.height, "pixels")
    yield image


def from_pillow(image: Any, *, transparency: bool = True) -> Array:
    """Decode to grey of 8 or 16 bits, RGB or RGBA."""
    if image.mode == "F":
        raise ImageError("its samples are floats, which have no fixed black and white. Convert it to 8 or 16 bits")
    if image.mode.startswith("I"):
        return np.asarray(image).astype(np.uint16)[:, :, None]
    image.load()
    mode = "RGBA" if transparency and image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return with_channels(np.asarray(image if image.mode == mode else image.convert(mode)))


class PillowFormat(Format):
    """A format that Pillow opens. `lossy` is a pattern for the start of a file that does not keep its values."""

    lossy: bytes | None = None

    def header(self, file: IO[bytes], start: bytes) -> Header:
        with opened(file, self.name) as image:
            orientation = exif_orientation(image.info.get("exif") or b"")
            if not orientation and self.name == "WEBP":  # AVIF and HEIF have their own field, so their XMP is stale.
                orientation = base.xmp_orientation(image.info.get("xmp") or b"")
            return Header(image.height, image.width, orientation or 1, bits=16 if image.mode.startswith("I") else 8)

    def values(self, file: IO[bytes], header: Header) -> Array:
        lossy = None if header.lossless else self.lossy
        if lossy and re.match(lossy, base.read_at(file, 0, METADATA_BYTES), re.DOTALL):
            raise ImageError(f"it is a lossy {self.name} file, which adds values that nobody drew. Save it as PNG")
        with opened(file, self.name) as image:
            return with_channels(np.asarray(image))


@dataclass
class _Other(PillowFormat):
    """Pillow keeps only 8 bits of colour, so `deep` reads deeper colour. It gives `None` for 8 bits or fewer."""

    name: str
    signature: bytes
    suffixes: tuple[str, ...]
    deep: Callable[[bytes], Array | None] | None = None
    lossy: bytes | None = None

    def decode(self, file: IO[bytes], header: Header, request: Request) -> Decoded:
        with opened(file, self.name) as image:
            in_colour = not image.mode.startswith(("I", "P"))
            wants_depth = in_colour and request.options.dtype == "uint16"
            deep = self.deep(base.all_bytes(file)) if self.deep and wants_depth else None
            if deep is not None and (image.mode == "CMYK" or deep.shape[:2] != header.size or deep.dtype != np.uint16):
                raise ImageError(f'this variant of {self.name} is not read at full depth. Use dtype="uint8"')
            if deep is None and self.name == "JPEG2000" and image.mode in ("LA", "RGB", "RGBA"):
                deep = _jpeg_2000(base.all_bytes(file), to_8_bits=True)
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
    return base.stretched(values, bits)


def _avif(data: bytes) -> Array | None:
    import imagecodecs

    found = _AV1_SETTINGS.search(data)
    if found is None or not found[1][0] & 0x40:
        return None
    values = with_channels(imagecodecs.avif_decode(data, index=0, numthreads=1))
    return base.stretched(values, 12 if found[1][0] & 0x20 else 10)


def _heif(data: bytes) -> Array | None:
    heif = optional_module("pillow_heif", extra="heif")
    image = heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False, hdr_to_16bit=False)
    bits = image.info["bit_depth"]
    return base.stretched(with_channels(np.asarray(image)), bits) if bits > 8 else None


FORMATS = [
    _Other("GIF", rb"GIF8[79]a", (".gif",)),
    _Other("BMP", rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0", (".bmp",)),
    _Other("WEBP", rb"RIFF....WEBP", (".webp",), lossy=rb"(?!.*VP8L)"),
    _Other("JPEG2000", rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", (".jp2", ".j2k"), _jpeg_2000, rb".*?\xff\x52\0.{10}\0"),
    _Other("AVIF", rb"....ftyp(?:....){0,5}?avi[fs]", (".avif",), _avif, b"."),
    _Other("HEIF", rb"....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1)", (".heif", ".heic"), _heif, b"."),
    _Other("PPM", rb"P[1-6]\s+[#\d]", (".ppm", ".pbm", ".pgm", ".pnm"), _ppm),
]
