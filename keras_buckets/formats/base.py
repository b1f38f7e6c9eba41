"""What every image format offers, and the pieces that several of them share."""

import re
import struct
from collections.abc import Callable, Hashable
from typing import IO, Any, NamedTuple

import numpy as np

from keras_buckets.arrays import Array, Size, oriented_size, with_channels
from keras_buckets.checks import within_limit
from keras_buckets.errors import ImageChangedError, ImageError
from keras_buckets.options import PixelOptions

Version = Callable[[], Hashable] | None  # Gives a key that changes whenever the file does.
METADATA_BYTES = 2**20
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([1-8])')
# A table of the eight pixels of each byte, as one 64-bit number. OpenCV only copies it, so it may be a float.
_EIGHT_GREYS = (np.unpackbits(np.arange(256, dtype=np.uint8)) * np.uint8(255)).view(np.float64)


class Header(NamedTuple):
    """One page as it is stored, before its EXIF `orientation` (1 to 8) is applied.

    Attributes:
        oblong: The file states one resolution across and another down, as a fax does.
        channels: 1 or 3 for a PNG or JPEG in plain grey or colour, which the fast decoders may take. It is 0 for
            palettes, transparency, CMYK and all other formats.
        bits: Bits in a sample of a PNG or JPEG.
        lossless: The file is a lossless JPEG, which cannot be decoded at a reduced size.
        height_at: Where a JPEG holds a stand-in for its height, if the real one follows the pixels. Otherwise 0.
    """

    height: int
    width: int
    orientation: int = 1
    oblong: bool = False
    channels: int = 0
    bits: int = 0
    lossless: bool = False
    height_at: int = 0

    @property
    def size(self) -> Size:
        return self.height, self.width

    def checked(self) -> "Header":
        """The same header, unless its size is impossible or over the limit."""
        within_limit("MAX_PIXELS", self.height * self.width, "pixels")
        if min(self.size) < 1:
            raise ImageError(f"the header gives a size of {self.width}x{self.height}")
        return self


class Request(NamedTuple):
    """What is wanted of a file. Sizes are as displayed.

    Attributes:
        size: The page's size in the index.
        orientation: The one to take, or 0 for the file's own.
        least: A decoder may shrink the page, as far as this size.
        version: The key under which the file's pages may be remembered.
        may_hold_gil: Whether a decoder may be used that keeps other threads waiting.
        out: An array of the stored shape, into which the page may or may not be decoded.
    """

    page: int
    size: Size
    orientation: int
    least: Size
    options: PixelOptions
    version: Version = None
    may_hold_gil: bool = False
    out: Array | None = None


class Decoded(NamedTuple):
    """What a decoder gives, and the EXIF orientation that is still to be applied.

    A decoder that shrinks an image rounds its size up. `extent` is then the picture's exact (height, width).
    """

    pixels: Array
    orientation: int = 1
    extent: tuple[float, float] | None = None


class Format:
    """One format. A subclass gives `header` and `decode`, and is listed in `registry.py`.

    Attributes:
        signature: A pattern for the first 32 bytes of a file.
        suffixes: The endings that its files have, the usual one first.
        holds_numbers: Whether it holds arrays whose values can pass through as they are.
    """

    name: str
    signature: bytes
    suffixes: tuple[str, ...]
    holds_numbers = False

    def header(self, file: IO[bytes], start: bytes) -> Header:
        """The header of a file whose first bytes are `start`. A file that is cut short may raise `struct.error`."""
        raise NotImplementedError

    def decode(self, file: IO[bytes], header: Header, request: Request) -> Decoded:
        """Grey or RGB of 8 or 16 bits, with straight alpha if there is any, before the orientation."""
        raise NotImplementedError

    def values(self, file: IO[bytes], header: Header) -> Array:
        """The numbers that the file stores, with a channel axis. Those of a palette image are its indices."""
        raise ImageError(f"a {self.name} file holds no plain values. Save it as PNG")

    def headers(self, file: IO[bytes], start: bytes, dpi: float) -> list[Header]:
        """The header of each page. An animation has one, its first frame."""
        try:
            return [self.header(file, start).checked()]
        except struct.error:
            raise ImageError(f"the {self.name} file is cut short") from None

    def page(self, file: IO[bytes], start: bytes, number: int, version: Version = None) -> tuple[IO[bytes], Header]:
        """A view of the file in which this page is the first, and the page's header."""
        if number:
            raise no_such_page(number)
        return file, self.headers(file, start, 72)[0]

    def read(self, file: IO[bytes], start: bytes, request: Request) -> Decoded:
        """Decode a page, once its header agrees with the index."""
        file, header = self.page(file, start, request.page, request.version)
        orientation = request.orientation or header.orientation
        height, width = oriented_size(header.size, orientation)
        if (height, width) != request.size:
            raise ImageChangedError(f"is {width}x{height}, but the index says {request.size[1]}x{request.size[0]}")
        header = header if orientation == header.orientation else header._replace(orientation=orientation)
        pixels, _, extent = self.decode(file, header, request)
        if extent is None and pixels.shape[:2] != header.size:
            raise ImageError(f"it decodes to {pixels.shape[1]}x{pixels.shape[0]}, against its own header")
        return Decoded(pixels, orientation, extent)


def no_such_page(number: int) -> ImageChangedError:
    return ImageChangedError(f"has no page {number} (pages count from 0)")


def all_bytes(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


class NotAnImageError(ImageError):
    """The content is of no image format that the package reads."""


class RawPhotoError(NotAnImageError):
    """The file is a camera's raw data in a TIFF wrapper."""


def is_oblong(across: float, down: float) -> bool:
    """Whether two resolutions differ enough to distort a page. A ratio over 8 is taken for a broken tag."""
    return across != down and 1.1 * min(across, down) < max(across, down) <= 8 * min(across, down)


def read_at(file: IO[bytes], position: int, length: int) -> bytes:
    """Some bytes of metadata, and never more than `METADATA_BYTES`."""
    file.seek(position)
    return file.read(length if length < METADATA_BYTES else METADATA_BYTES)


def xmp_orientation(data: bytes) -> int:
    """The orientation in an XMP block, or 0."""
    match = _XMP_ORIENTATION.search(data)
    return int(match[1]) if match else 0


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
