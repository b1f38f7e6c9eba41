"""The size and orientation of an image, without decoding it.

PNG, JPEG and TIFF are parsed here, several times faster than Pillow opens them. Pillow's own way to a
PNG's orientation decodes the whole image.
"""

import re
import struct
import zlib
from typing import IO, NamedTuple

from keras_buckets.checks import within_limit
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


def identify(file: IO[bytes]) -> str:
    """The format, told by content."""
    file.seek(0)
    start = file.read(32)
    match = _SIGNATURES.match(start)
    if match is None:
        raise NotAnImageError("not an image in a known format" if start else "the file is empty")
    return str(match.lastgroup)


def read_pages(file: IO[bytes], *, dpi: float) -> list[Header]:
    """The header of each page. Only TIFF and PDF have several; an animation counts as its first frame."""
    kind = identify(file)
    if kind == "PDF":
        return [_checked(Header(*size)) for size in pdf.page_sizes(file, dpi=dpi)]
    if kind == "TIFF":
        return [_checked(Header(page.height, page.width, page.orientation)) for page in tiff.pages(file)]
    return [read_header(file, kind)]


def read_header(file: IO[bytes], kind: str) -> Header:
    """The header of a file of a single-page format."""
    try:
        if kind == "PNG":
            return _checked(_png(file))
        if kind == "JPEG":
            return _checked(_jpeg(file))
    except struct.error:
        raise ImageError(f"the {kind} file is cut short") from None
    with pillow.opened(file, kind) as image:
        return _checked(Header(image.height, image.width, pillow.orientation(image)))


def _checked(header: Header) -> Header:
    if header.height < 1 or header.width < 1:
        raise ImageError(f"the header gives a size of {header.width}x{header.height}")
    within_limit("MAX_PIXELS", header.height * header.width, "pixels")
    return header


def _xmp_orientation(data: bytes) -> int:
    match = _XMP_ORIENTATION.search(data)
    return int(match[1]) if match else 0


def _jpeg(file: IO[bytes]) -> Header:
    position, exif, xmp = 2, 0, 0
    frame: tuple[int, ...] | None = None
    while True:
        file.seek(position)
        lead, marker, length = struct.unpack(">BBH", file.read(4))
        if lead != 0xFF or marker in (0x00, 0x01, 0xFF) or 0xD0 <= marker <= 0xD8:
            position += 1  # Fill bytes, stray bytes and markers without a length.
            continue
        if marker in (0xDA, 0xD9):
            break
        if marker in _FRAME_MARKERS:
            frame = struct.unpack(">BHHB", file.read(6))
        elif marker == 0xE1 and length > 8:
            data = file.read(length - 2)
            if data.startswith(b"Exif\0"):
                exif = exif or tiff.exif_orientation(data[6:])
            else:
                xmp = xmp or _xmp_orientation(data)
        position += 2 + length
    if frame is None:
        raise ImageError("the JPEG file has no frame header")
    bits, height, width, channels = frame
    return Header(height, width, exif or xmp or 1, channels if channels in (1, 3) else 0, bits)


def _png(file: IO[bytes]) -> Header:
    file.seek(8)
    length, name, width, height, bits, colour = struct.unpack(">I4sIIBB", file.read(18))
    if name != b"IHDR":
        raise ImageError("the PNG file does not begin with its header chunk")
    channels = {0: 1, 2: 3}.get(colour, 0)
    position, exif, xmp, in_pixels = 20 + length, 0, 0, False
    while name != b"IEND":
        file.seek(position)
        start = file.read(8)
        if len(start) < 8 and in_pixels:
            break  # Whether the pixels are whole is for the decoder to say.
        length, name = _CHUNK.unpack(start)
        if name == b"IDAT" and not in_pixels:
            in_pixels = True
            position = _last_like_it(file, position, start, length + 12)
        elif name in (b"tRNS", b"acTL"):
            channels = 0
        elif name == b"eXIf":
            exif = tiff.exif_orientation(file.read(min(length, _METADATA_BYTES)).removeprefix(b"Exif\0\0"))
        elif name in (b"iTXt", b"tEXt", b"zTXt"):
            keyword, _, text = file.read(min(length, _METADATA_BYTES)).partition(b"\0")
            if keyword == b"XML:com.adobe.xmp":
                xmp = _xmp_orientation(text)
            elif keyword == b"Raw profile type exif":
                exif = exif or _raw_profile_orientation(text, compressed=name == b"zTXt")
        position += length + 12
    return Header(height, width, exif or xmp or 1, channels, bits)


def _last_like_it(file: IO[bytes], position: int, start: bytes, stride: int) -> int:
    """Leap over a run of equal pixel chunks: metadata may follow them, and they can number thousands."""
    most = (file.seek(0, 2) - position) // stride - 1
    for count in range(most, max(most - 4, 0), -1):
        file.seek(position + count * stride)
        if file.read(8) == start:
            return position + count * stride
    return position


def _raw_profile_orientation(text: bytes, *, compressed: bool) -> int:
    """EXIF as ImageMagick writes it into a text chunk: three lines of preamble, then hexadecimal."""
    try:
        if compressed:
            text = zlib.decompressobj().decompress(text[1:], _METADATA_BYTES)
        data = bytes.fromhex(b"".join(text.split(b"\n")[3:]).decode("ascii"))
    except (ValueError, zlib.error):
        return 0
    return tiff.exif_orientation(data.removeprefix(b"Exif\0\0"))
