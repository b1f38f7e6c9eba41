"""What every image format offers, and how stored numbers become shades or values."""

import math
import re
import struct
from collections.abc import Callable, Hashable
from typing import IO, Any, NamedTuple

import numpy as np

from keras_buckets.arrays import Array, Size, oriented_size
from keras_buckets.errors import ImageChangedError, ImageError, counted, within_limit
from keras_buckets.options import PixelOptions

Version = Callable[[], Hashable] | None  # Gives a key that changes whenever the file does.
METADATA_BYTES = 2**20
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([1-8])')
# A table of the eight pixels of each byte, as one 64-bit number. OpenCV only copies it, so it may be a float.
_EIGHT_GREYS = (np.unpackbits(np.arange(256, dtype=np.uint8)) * np.uint8(255)).view(np.float64)


class Header(NamedTuple):
    """One page as it is stored, before its EXIF `orientation` (1 to 8) is applied."""

    height: int
    width: int
    orientation: int = 1
    aspect: float = 1  # How many times as high as wide a pixel is shown, as in a fax.
    # 1 or 3 for a PNG or JPEG in plain grey or colour, which the fast decoders may take. It is 0 for palettes,
    # transparency, CMYK and all other formats.
    channels: int = 0
    bits: int = 0  # Bits in a sample, if it is not a TIFF or DICOM file.
    lossless: bool = False  # The file is a lossless JPEG, which cannot be decoded at a reduced size.
    height_at: int = 0  # Where a JPEG holds a stand-in for its height, if the real one follows the pixels. Otherwise 0.
    frame: int = 0  # Its number in a DICOM file.

    @property
    def size(self) -> Size:
        return self.height, self.width

    @property
    def shown_size(self) -> Size:
        height, width, _, aspect = self[:4]
        return (height, width) if aspect == 1 else (round(height * max(aspect, 1)), round(width / min(aspect, 1)))

    def checked(self) -> "Header":
        within_limit("MAX_PIXELS", math.prod(self.shown_size), "pixels")
        if self.height < 1 or self.width < 1:
            raise ImageError(f"the header gives a size of {self.width}x{self.height}")
        return self


class Samples(NamedTuple):
    channels: int
    dtype: np.dtype[Any]
    is_picture: bool = True  # Whether they are colours, so that the `color_mode` "rgb" or "grayscale" applies to them.
    has_values: bool = False  # Whether they can pass through as they are.
    may_have_alpha: bool = False  # Whether the file leaves open if its last band is opacity.

    @classmethod
    def of_array(cls, channels: int, dtype: np.dtype[Any]) -> "Samples":
        is_picture = dtype in (np.uint8, np.bool_) and channels in (1, 3, 4)
        return cls(channels, dtype, is_picture, True, is_picture and channels == 4)


class Request(NamedTuple):
    """What is wanted of a file. Sizes are as displayed."""

    page: int
    size: Size  # The page's size in the index.
    orientation: int  # The one to take, or 0 for the file's own.
    least: Size  # A decoder may shrink the page, as far as this size.
    options: PixelOptions
    version: Version = None  # The key under which the file's pages may be remembered.
    may_hold_gil: bool = False  # Whether a decoder may be used that keeps other threads waiting.
    out: Array | None = None  # An array of the stored shape, into which the page may or may not be decoded.


class Decoded(NamedTuple):
    """Pixels, the EXIF orientation that they still need, and their exact `extent` if the decoder rounded it up."""

    pixels: Array
    orientation: int = 1
    extent: tuple[float, float] | None = None


class Format:
    """One format. A subclass gives `header` and `decode`, and is listed in `registry.py`."""

    name: str
    signature: bytes  # A pattern for the first 132 bytes of a file.
    suffixes: tuple[str, ...]  # The endings that its files have, the usual one first.
    holds_numbers = False  # Whether it holds arrays whose values can pass through as they are.

    def header(self, file: IO[bytes], start: bytes) -> Header:
        """The header of a file whose first bytes are `start`. A file that is cut short may raise `struct.error`."""
        raise NotImplementedError

    def decode(self, file: IO[bytes], header: Header, request: Request) -> Decoded:
        """Grey or RGB of 8 or 16 bits, with straight alpha if there is any, before the orientation."""
        raise NotImplementedError

    def values(self, file: IO[bytes], header: Header) -> Array:
        """The numbers that the file stores, with a channel axis. Those of a palette image are its indices."""
        raise ImageError(f"a {self.name} file holds no plain values. Save it as PNG")

    def samples(self, file: IO[bytes], header: Header) -> Samples:
        return Samples(3, np.dtype(np.uint16 if header.bits > 8 else np.uint8))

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
        file, header = self.page(file, start, request.page, request.version)
        orientation = request.orientation or header.orientation
        height, width = oriented_size(header.shown_size, orientation)
        if request.size not in ((height, width), oriented_size(header.size, orientation)):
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


def read_at(file: IO[bytes], position: int, length: int) -> bytes:
    """Some bytes of metadata, and never more than `METADATA_BYTES`."""
    file.seek(position)
    return file.read(length if length < METADATA_BYTES else METADATA_BYTES)


def xmp_orientation(data: bytes) -> int:
    """The orientation in an XMP block, or 0."""
    match = _XMP_ORIENTATION.search(data)
    return int(match[1]) if match else 0


class NumbersFormat(Format):
    """A format that holds arrays, which need not be pictures. A subclass gives `samples` and `values`."""

    holds_numbers = True

    def decode(self, file: IO[bytes], header: Header, request: Request) -> Decoded:
        values, options = self.values(file, header), request.options
        if options.keeps_values:
            return passed_through(values, options)
        samples = Samples.of_array(values.shape[2], values.dtype)
        if not (samples.is_picture or (values.dtype == options.dtype == "uint16" and samples.channels in (1, 3))):
            raise among_pictures(samples.channels, samples.dtype)
        values = values * np.uint8(255) if values.dtype == np.bool_ else values
        if samples.may_have_alpha and options.channels != 4 and values[:, :, 3].min() < 255:
            way_out = 'Pass color_mode=4 for bands, or "rgba" for opacity'
            raise ImageError(f"its fourth band may be opacity or not. {way_out}")
        return Decoded(values)


def among_pictures(channels: int, dtype: Any) -> ImageError:
    way_out = f"Give all rows one kind, or keep the values with color_mode={channels} and dtype={str(dtype)!r}"
    return ImageError(f"it holds {counted(channels, 'band')} of {dtype}, among pictures. {way_out}")


def passed_through(values: Array, options: PixelOptions) -> Decoded:
    """The values are only ever converted to a wider type, so none of them changes."""
    found = f"it is an array of {values.dtype} with {values.shape[2]} channels"
    if values.shape[2] != options.channels:
        raise ImageError(f"{found}, where the batches have {options.channels}. Channels are the last axis")
    if not np.can_cast(values.dtype, options.dtype):
        wider = np.result_type(values.dtype, options.dtype).name
        raise ImageError(f"{found}, whose values do not fit the batches' {options.dtype}. Pass dtype={wider!r}")
    return Decoded(values.astype(options.dtype, copy=False))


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
