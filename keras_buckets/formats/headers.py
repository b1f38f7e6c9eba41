"""The size and orientation of an image, without decoding it.

PNG, JPEG and TIFF are parsed here, several times faster than Pillow opens them. Pillow's own way to a
PNG's orientation decodes the whole image.
"""

import re
import struct
import zlib
from typing import IO, NamedTuple

from keras_buckets.checks import limit, within_limit
from keras_buckets.errors import ImageError
from keras_buckets.formats import pdf, pillow, tiff

_SIGNATURES = re.compile(
    rb"(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<JPEG>\xff\xd8\xff)|(?P<TIFF>II[*+]\0|MM\0[*+])|(?P<PDF>\s*%PDF-)"
    rb"|(?P<GIF>GIF8[79]a)|(?P<BMP>BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0)|(?P<WEBP>RIFF....WEBP)"
    rb"|(?P<JPEG2000>\0\0\0\x0cjP  |\xff\x4f\xff\x51)|(?P<AVIF>....ftyp(?:....){0,5}?avi[fs])"
    rb"|(?P<HEIF>....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1))|(?P<PPM>P[1-6]\s+[#\d])",
    re.DOTALL,
)
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([1-8])')
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_BARE_MARKERS = frozenset({0x00, 0x01, 0xFF, *range(0xD0, 0xD9)})  # Fill bytes, and markers without a length.
_SEGMENT, _FRAME, _IHDR = struct.Struct(">BBH"), struct.Struct(">BHHB"), struct.Struct(">I4sIIBB")
_BARE_CHUNK = 12
_BLOCK = 1024
_CHUNK = struct.Struct(">I4s")
_METADATA_BYTES = 2**20


class Header(NamedTuple):
    """One page as it is stored, before its EXIF `orientation` (1 to 8) is applied.

    `channels` is 1 or 3 for plain grey or colour, of `bits` per sample, which the fast decoders may take.
    It is 0 for all else: palettes, transparency, CMYK, and formats that have no fast decoder.
    """

    height: int
    width: int
    orientation: int = 1
    channels: int = 0
    bits: int = 0


class NotAnImageError(ImageError):
    """The content is of no known image format."""


def identify(start: bytes) -> str:
    """The format, told by a file's first bytes."""
    match = _SIGNATURES.match(start, 0, 32)
    if match is None:
        raise NotAnImageError("not an image in a known format" if start else "the file is empty")
    return match.lastgroup or ""


class HeaderReader:
    """Reads headers under the pixel limit as it is at construction."""

    def __init__(self) -> None:
        self._most_pixels = limit("MAX_PIXELS")

    def pages(self, file: IO[bytes], *, dpi: float) -> list[Header]:
        """Each page of a file just opened. Only TIFF and PDF have several; an animation is its first frame."""
        start = file.read(_BLOCK)
        kind = identify(start)
        if kind == "PDF":
            return [self._checked(Header(*size)) for size in pdf.page_sizes(file, dpi=dpi)]
        if kind == "TIFF":
            return [self._checked(Header(*page[:3])) for page in tiff.pages(file)]
        return [self.single(file, start, kind)]

    def single(self, file: IO[bytes], start: bytes, kind: str) -> Header:
        """The header of a single-page format. The file is read only where `start`, its first bytes, ends."""
        try:
            if kind == "PNG":
                return self._checked(_png(file, start))
            if kind == "JPEG":
                return self._checked(_jpeg(file, start))
        except struct.error:
            raise ImageError(f"the {kind} file is cut short") from None
        with pillow.opened(file, kind) as image:
            return self._checked(Header(image.height, image.width, pillow.orientation(image)))

    def _checked(self, header: Header) -> Header:
        if not 0 < header[0] * header[1] <= self._most_pixels or header[0] < 0:
            within_limit("MAX_PIXELS", header.height * header.width, "pixels")
            if min(header[:2]) < 1:
                raise ImageError(f"the header gives a size of {header.width}x{header.height}")
        return header


def _read(file: IO[bytes], position: int, length: int) -> bytes:
    file.seek(position)
    return file.read(length if length < _METADATA_BYTES else _METADATA_BYTES)


def _xmp_orientation(data: bytes) -> int:
    match = _XMP_ORIENTATION.search(data)
    return int(match[1]) if match else 0


def _jpeg(file: IO[bytes], block: bytes) -> Header:
    base, at, exif, xmp = 0, 2, 0, 0  # `block` begins at `base` in the file, and `at` is a place in it.
    frame: tuple[int, ...] | None = None
    while True:
        if at + 10 > len(block):
            base, at = base + at, 0
            block = _read(file, base, _BLOCK)
        lead, marker, length = _SEGMENT.unpack_from(block, at)
        if lead != 0xFF or marker in _BARE_MARKERS:
            at += 1
            continue
        if marker == 0xDA or marker == 0xD9:
            break
        if marker in _FRAME_MARKERS:
            frame = _FRAME.unpack_from(block, at + 4)
        elif marker == 0xE1 and length > 8:
            data = _read(file, base + at + 4, length - 2)
            if data.startswith(b"Exif\0"):
                exif = exif or tiff.exif_orientation(data[6:])
            else:
                xmp = xmp or _xmp_orientation(data)
        at += 2 + length
    if frame is None:
        raise ImageError("the JPEG file has no frame header")
    bits, height, width, channels = frame
    return Header(height, width, exif or xmp or 1, channels if channels in (1, 3) else 0, bits)


def _png(file: IO[bytes], block: bytes) -> Header:
    length, name, width, height, bits, colour = _IHDR.unpack_from(block, 8)
    if name != b"IHDR":
        raise ImageError("the PNG file does not begin with its header chunk")
    channels = {0: 1, 2: 3}.get(colour, 0)
    position, exif, xmp, in_pixels = 20 + length, 0, 0, False
    end = file.seek(0, 2) - _BARE_CHUNK  # Whether the pixels are whole is for the decoder to say.
    while name != b"IEND" and (position < end or not in_pixels):
        start = block[position : position + 8] if position + 8 <= len(block) else _read(file, position, 8)
        length, name = _CHUNK.unpack(start)
        if name == b"IDAT":
            if not in_pixels and position + 2 * (length + _BARE_CHUNK) <= end:
                position = _last_like_it(
                    file, start, range(position, end - length - _BARE_CHUNK + 1, length + _BARE_CHUNK)
                )
            in_pixels = True
        elif name in (b"tRNS", b"acTL"):
            channels = 0
        elif name == b"eXIf":
            exif = tiff.exif_orientation(_read(file, position + 8, length).removeprefix(b"Exif\0\0"))
        elif name in (b"iTXt", b"tEXt", b"zTXt"):
            keyword, _, text = _read(file, position + 8, length).partition(b"\0")
            if keyword == b"XML:com.adobe.xmp":
                xmp = _xmp_orientation(text)
            elif keyword == b"Raw profile type exif":
                exif = exif or _raw_profile_orientation(text, compressed=name == b"zTXt")
        position += length + _BARE_CHUNK
    return Header(height, width, exif or xmp or 1, channels, bits)


def _last_like_it(file: IO[bytes], start: bytes, places: range) -> int:
    """Leap over a run of equal pixel chunks: metadata may follow them, and they can number thousands."""
    for place in places[:-5:-1]:
        if _read(file, place, 8) == start:
            return place
    return places[0]


def _raw_profile_orientation(text: bytes, *, compressed: bool) -> int:
    """EXIF as ImageMagick writes it into a text chunk: three lines of preamble, then hexadecimal."""
    try:
        if compressed:
            text = zlib.decompressobj().decompress(text[1:], _METADATA_BYTES)
        data = bytes.fromhex(b"".join(text.split(b"\n")[3:]).decode("ascii"))
    except (ValueError, zlib.error):
        return 0
    return tiff.exif_orientation(data.removeprefix(b"Exif\0\0"))
