"""PNG chunks: the header, and copies of a file that suit a decoder."""

import struct
import zlib
from typing import IO

from keras_buckets.errors import ImageError
from keras_buckets.formats import tiff
from keras_buckets.formats.header import METADATA_BYTES, Header, is_oblong, read_at, xmp_orientation

_IHDR, _CHUNK = struct.Struct(">I4sIIBB"), struct.Struct(">I4s")
_SIGNATURE_BYTES = 8
_BARE_CHUNK = 12  # Its length, name and checksum.
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")


def header(file: IO[bytes], block: bytes) -> Header:
    """The header of a file whose first bytes are `block`."""
    length, name, width, height, bits, colour = _IHDR.unpack_from(block, _SIGNATURE_BYTES)
    if name != b"IHDR":
        raise ImageError("the PNG file does not begin with its header chunk")
    channels = {0: 1, 2: 3}.get(colour, 0)
    position, exif, xmp, oblong, in_pixels = 20 + length, 0, 0, False, False
    end = file.seek(0, 2) - _BARE_CHUNK  # It is left to the decoder to notice missing pixels.
    while name != b"IEND" and (position < end or not in_pixels):
        start = block[position : position + 8] if position + 8 <= len(block) else read_at(file, position, 8)
        length, name = _CHUNK.unpack(start)
        if name == b"IDAT":
            if not in_pixels and position + 2 * (length + _BARE_CHUNK) <= end:
                places = range(position, end - length - _BARE_CHUNK + 1, length + _BARE_CHUNK)
                position = _last_like_it(file, start, places)
            in_pixels = True
        elif name in (b"tRNS", b"acTL"):
            channels = 0
        elif name == b"pHYs":
            data = (
                block[position + 8 : position + 16] if position + 16 <= len(block) else read_at(file, position + 8, 8)
            )
            oblong = is_oblong(int.from_bytes(data[:4]), int.from_bytes(data[4:]))
        elif name == b"eXIf":
            exif = tiff.exif_orientation(read_at(file, position + 8, length))
        elif name in (b"iTXt", b"tEXt", b"zTXt"):
            keyword, _, text = read_at(file, position + 8, length).partition(b"\0")
            if keyword == b"XML:com.adobe.xmp":
                xmp = xmp_orientation(text)
            elif keyword == b"Raw profile type exif":
                exif = exif or _raw_profile_orientation(text, compressed=name == b"zTXt")
        position += length + _BARE_CHUNK
    return Header(height, width, exif or xmp or 1, oblong, channels, bits)


def _last_like_it(file: IO[bytes], start: bytes, places: range) -> int:
    """Skip to the last of a run of equally long pixel chunks. There can be thousands, and metadata may follow."""
    for place in places[:-5:-1]:
        if read_at(file, place, 8) == start:
            return place
    return places[0]


def _raw_profile_orientation(text: bytes, *, compressed: bool) -> int:
    """EXIF as ImageMagick writes it into a text chunk: three lines of preamble, then hexadecimal."""
    try:
        if compressed:
            text = zlib.decompressobj().decompress(text[1:], METADATA_BYTES)
        data = bytes.fromhex(b"".join(text.split(b"\n")[3:]).decode("ascii"))
    except (ValueError, zlib.error):
        return 0
    return tiff.exif_orientation(data)


def without_metadata(data: bytes) -> bytes:
    """The file with only the chunks that decide its pixels, so that a fault in another chunk does no harm."""
    view = memoryview(data)
    parts, position, name = [view[:_SIGNATURE_BYTES]], _SIGNATURE_BYTES, b""
    while name != b"IEND" and position + _CHUNK.size <= len(data):
        length, name = _CHUNK.unpack_from(data, position)
        if name in _PIXEL_CHUNKS:
            parts.append(view[position : position + length + _BARE_CHUNK])
        position += length + _BARE_CHUNK
    return b"".join(parts)


def as_packed_rows(data: bytes) -> bytes | None:
    """A 1-bit grey file relabelled as 8-bit, at an eighth of the width. It decodes to its rows of packed bits.

    PNG filters work on whole bytes, so both files hold the same stream. That is not so if they are interlaced, and
    then the result is `None`.
    """
    if data[28]:
        return None
    fields = b"IHDR" + struct.pack(">I", -(-int.from_bytes(data[16:20]) // 8)) + data[20:24] + b"\x08" + data[25:29]
    return b"".join((data[:12], fields, struct.pack(">I", zlib.crc32(fields)), memoryview(data)[33:]))
