"""What a file says about one page, and the pieces that the parsers of several formats share."""

import re
from typing import IO, NamedTuple

from keras_buckets.errors import ImageError

METADATA_BYTES = 2**20
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([1-8])')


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
