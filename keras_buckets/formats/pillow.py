"""Opening an image with Pillow, under this package's limit and not Pillow's."""

import contextlib
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from PIL import Image

from keras_buckets.arrays import Array, with_channels
from keras_buckets.errors import ImageError, optional_module, within_limit
from keras_buckets.formats.base import METADATA_BYTES, Format, Header, read_at, xmp_orientation
from keras_buckets.formats.exif import exif_orientation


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
                orientation = xmp_orientation(image.info.get("xmp") or b"")
            return Header(image.height, image.width, orientation or 1, bits=16 if image.mode.startswith("I") else 8)

    def values(self, file: IO[bytes], header: Header) -> Array:
        if self.lossy and not header.lossless and re.match(self.lossy, read_at(file, 0, METADATA_BYTES), re.DOTALL):
            raise ImageError(f"it is a lossy {self.name} file, which adds values that nobody drew. Save it as PNG")
        with opened(file, self.name) as image:
            return with_channels(np.asarray(image))
