"""Opening an image with Pillow, under this package's limit and not Pillow's."""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError

from keras_buckets.arrays import Array, with_channels
from keras_buckets.checks import limit, optional_module, within_limit
from keras_buckets.errors import ImageError
from keras_buckets.formats.base import METADATA_BYTES, Format, Header, read_at, xmp_orientation
from keras_buckets.formats.exif import exif_orientation


class _PixelLimit:
    """Replaces Pillow's global limit, which is too low for real scans, while any thread is in this context."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._theirs: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, limit("MAX_PIXELS")
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                Image.MAX_IMAGE_PIXELS = self._theirs


_pixel_limit = _PixelLimit()


@contextlib.contextmanager
def opened(file: IO[bytes], kind: str) -> Iterator[Image.Image]:
    """The image, not yet decoded."""
    file.seek(0)
    with _pixel_limit:
        try:
            if kind == "HEIF":
                image = optional_module("pillow_heif", extra="heif").HeifImageFile(file)
            else:
                image = Image.open(file, formats=[kind])
        except UnidentifiedImageError:
            raise ImageError(f"its {kind} header is not one that Pillow can read") from None
        except Image.DecompressionBombError as error:
            raise ImageError(f"{error} To raise the limit, set KERAS_BUCKETS_MAX_PIXELS.") from None
        within_limit("MAX_PIXELS", image.width * image.height, "pixels")
        yield image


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
