"""A file to pixels: check it against the index, decode it, and give it its colour mode, orientation and size."""

import contextlib
import io
from collections.abc import Iterator
from typing import IO

import cv2
import numpy as np
from PIL import Image

from keras_buckets import files
from keras_buckets.arrays import Array, oriented_size, with_channels
from keras_buckets.errors import ImageChangedError, ImageError
from keras_buckets.formats.base import Decoded, Request, Version
from keras_buckets.formats.registry import START_BYTES, identify
from keras_buckets.options import PixelOptions
from keras_buckets.pixels import geometry
from keras_buckets.pixels.geometry import resize
from keras_buckets.pixels.image_ref import ImageRef
from keras_buckets.plan.warp import Box
from keras_buckets.sources import read_file, source_for

# ITU-R 601 luma, in Pillow's own fixed point, so that every path gives the same grey.
_LUMA = np.array([19595, 38470, 7471], np.uint64)
_REBUILD = "Rebuild the index: keras-buckets index --update"


def convert(pixels: Array, channels: int, dtype: str) -> Array:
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


def _grey(rgb: Array) -> Array:
    if rgb.dtype == np.uint8:
        return np.asarray(Image.fromarray(rgb).convert("L"))[:, :, None]
    return np.asarray((rgb @ _LUMA + 0x8000) >> 16, rgb.dtype)[:, :, None]


@contextlib.contextmanager
def as_image_error(what: str, advice: str = "") -> Iterator[None]:
    """Within this, whatever a decoder raises becomes an `ImageError` that names the file."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise ImageError(f"{what} cannot be read: {files.reason(error).rstrip('.')}.{advice}") from error


class Decoder:
    """Reads images under one set of options. `may_hold_gil` allows decoders that keep other threads waiting."""

    def __init__(self, options: PixelOptions, storage_options: files.StorageOptions = None) -> None:
        self.options, self.storage_options, self.may_hold_gil = options, storage_options, False

    def read(self, ref: ImageRef, out: Array | None = None) -> Array:
        """The image, before `turn`. It may or may not be decoded into `out`, which must have its shape."""
        name, storage = ref.name, self.storage_options
        try:
            whole = io.BytesIO(read_file(name, storage, ref.file_size)) if ref.is_read_whole else None
            with whole or source_for(name, storage).open(name) as file:
                if ref.file_size not in (-1, size := file.seek(0, 2)):
                    raise ImageChangedError(f"has {size:,} bytes, but the index says {ref.file_size:,}")
                decoded = self.decode(file, ref, lambda: (name, source_for(name, storage).stat(name)), out)
        except ImageChangedError as error:
            raise ImageChangedError(f"{ref} {error}.\n{_REBUILD}") from None
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Decoders raise many kinds.
            way_out = 'List all such files with keras-buckets verify, or train past them with on_error="skip".'
            raise ImageError(f"{ref} cannot be read: {files.reason(error).rstrip('.')}.\n{way_out}") from error
        return decoded.pixels if decoded.pixels is out else self.finished(decoded, ref)

    def decode(self, file: IO[bytes], ref: ImageRef, version: Version = None, out: Array | None = None) -> Decoded:
        """The page of an open file as its format gives it; see `Request`. Errors are left to the caller."""
        file.seek(0)
        start, options = file.read(-1 if isinstance(file, io.BytesIO) else START_BYTES), self.options  # No copy.
        if not (kind := identify(start)).holds_numbers and options.keeps_values:
            raise ImageError(f"it is a {kind.name} picture, among arrays of {options.dtype}. Give all rows one kind")
        sizes = ref.size, ref.orientation, ref.stored_size
        request = Request(ref.page, *sizes, options, version, self.may_hold_gil, out)
        return kind.read(file, start, request)

    def finished(self, decoded: Decoded, ref: ImageRef) -> Array:
        """A page in the wanted channels and depth, oriented, at its stored size. Colour comes once it is small."""
        (pixels, orientation, extent), options = decoded, self.options
        size, (height, width) = oriented_size(ref.stored_size, orientation), extent or pixels.shape[:2]
        if (height, width) != size:
            channels = options.channels if pixels.shape[2] in (2, 4) else min(options.channels, pixels.shape[2])
            pixels = convert(pixels, channels, options.dtype)
            how = options.filter if options.resizes else "nearest"  # A fax is stretched alike under all filters.
            window, alpha = Box(0, 0, height, width), not options.keeps_values
            pixels = resize(pixels, window, size, how, reduced=extent is not None, alpha=alpha)
        return geometry.orient(convert(pixels, options.channels, options.dtype), orientation)
