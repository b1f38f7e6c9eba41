"""Opening an image with Pillow, under this package's limit and not Pillow's."""

import contextlib
import threading
from collections.abc import Iterator
from typing import IO

from PIL import Image, UnidentifiedImageError

from keras_buckets.checks import limit, optional_module, within_limit
from keras_buckets.errors import ImageError

_ORIENTATION = 274


class _PixelLimit:
    """Pillow's limit is a global, below real scans. It is ours while any thread is in here, then restored."""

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
    """The image, not yet decoded. Always from a file object: by path, Pillow misreads some turned TIFFs."""
    file.seek(0)
    with _pixel_limit:
        try:
            if kind == "HEIF":
                image = optional_module("pillow_heif", extra="heif").HeifImageFile(file)
            else:
                image = Image.open(file, formats=[kind])
        except UnidentifiedImageError:
            raise ImageError(f"a damaged {kind} file, or a variant that Pillow does not read") from None
        except Image.DecompressionBombError as error:
            raise ImageError(f"{error} To raise the limit, set KERAS_BUCKETS_MAX_PIXELS.") from None
        within_limit("MAX_PIXELS", image.width * image.height, "pixels")
        yield image


def orientation(image: Image.Image) -> int:
    """The EXIF orientation, from 1 to 8."""
    value = image.getexif().get(_ORIENTATION)
    return value if isinstance(value, int) and 1 <= value <= 8 else 1
