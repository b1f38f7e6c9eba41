"""The format, size and orientation of an image, without decoding it.

PNG, JPEG and TIFF have parsers of their own, which are several times faster than Pillow. Pillow would also decode
a whole PNG to find its orientation.
"""

import re
import struct
from typing import IO

from keras_buckets.checks import limit, within_limit
from keras_buckets.errors import ImageError
from keras_buckets.formats import jpeg, npy, pdf, pillow, png, tiff
from keras_buckets.formats.header import Header, NotAnImageError

_SIGNATURES = re.compile(
    rb"(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<JPEG>\xff\xd8\xff)|(?P<TIFF>II[*+]\0|MM\0[*+])|(?P<PDF>\s*%PDF-)"
    rb"|(?P<GIF>GIF8[79]a)|(?P<BMP>BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0)|(?P<WEBP>RIFF....WEBP)"
    rb"|(?P<JPEG2000>\0\0\0\x0cjP  |\xff\x4f\xff\x51)|(?P<AVIF>....ftyp(?:....){0,5}?avi[fs])"
    rb"|(?P<HEIF>....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1))|(?P<PPM>P[1-6]\s+[#\d])|(?P<NPY>\x93NUMPY)",
    re.DOTALL,
)
# PDF viewers allow up to a kilobyte before the header. A zip or tar archive that holds a PDF is not one itself,
# and nor is a text that mentions the header: a real one is followed by an object or a comment.
_LATE_PDF = re.compile(rb"(?!PK\x03\x04|.{257}ustar).{1,1024}?%PDF-\d\.\d\s+(?:%|\d+ \d+ obj)", re.DOTALL)
START_BYTES = 1088  # Enough to identify any file.


def identify(start: bytes) -> str:
    """The format, told by a file's first `START_BYTES`."""
    match = _SIGNATURES.match(start, 0, 32)
    if match is not None:
        return match.lastgroup or ""
    if _LATE_PDF.match(start, 0, START_BYTES):
        return "PDF"
    raise NotAnImageError("not an image in a known format" if start else "the file is empty")


class HeaderReader:
    """Reads headers, and checks them against the pixel limit that held when it was made."""

    def __init__(self) -> None:
        self._most_pixels = limit("MAX_PIXELS")

    def pages(self, file: IO[bytes], *, dpi: float) -> list[Header]:
        """Each page of a file just opened. Only TIFF and PDF have several; an animation is its first frame."""
        start = file.read(START_BYTES)
        kind = identify(start)
        if kind == "PDF":
            return [self.checked(Header(*size)) for size in pdf.page_sizes(file, dpi=dpi)]
        if kind == "TIFF":
            return [self.checked(page.header) for page in tiff.pages(file)]
        return [self.single(file, start, kind)]

    def single(self, file: IO[bytes], start: bytes, kind: str) -> Header:
        """Read the header of a format with one page. `start` holds the first bytes, and only further ones are read."""
        try:
            if kind == "PNG":
                return self.checked(png.header(file, start))
            if kind == "JPEG":
                return self.checked(jpeg.header(file, start))
            if kind == "NPY":
                return self.checked(npy.header(file))
        except struct.error:
            raise ImageError(f"the {kind} file is cut short") from None
        with pillow.opened(file, kind) as image:
            return self.checked(pillow.header(image, kind))

    def checked(self, header: Header) -> Header:
        """The same header, unless its size is impossible or over the limit."""
        if not 0 < header[0] * header[1] <= self._most_pixels or header[0] < 0:
            within_limit("MAX_PIXELS", header.height * header.width, "pixels")
            if min(header[:2]) < 1:
                raise ImageError(f"the header gives a size of {header.width}x{header.height}")
        return header
