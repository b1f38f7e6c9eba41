"""PNG files. Plain grey and colour take a fast decoder, and all others Pillow; they give the same bytes.

The header is parsed here, since Pillow would decode the whole file to find its orientation.
"""

import contextlib
import io
import struct
import zlib
from typing import IO

import numpy as np

from keras_buckets.arrays import Array, with_channels
from keras_buckets.errors import ImageError
from keras_buckets.formats import base, others
from keras_buckets.formats.base import Decoded, Header, Request, all_bytes, from_bits, read_at, xmp_orientation
from keras_buckets.formats.exif import exif_orientation
from keras_buckets.formats.others import PillowFormat, from_pillow

_IHDR, _CHUNK = struct.Struct(">I4sIIBB"), struct.Struct(">I4s")
_SIGNATURE_BYTES = 8
_BARE_CHUNK = 12  # Its length, name and checksum.
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")


class Png(PillowFormat):
    name, signature, suffixes = "PNG", rb"\x89PNG\r\n\x1a\n", (".png",)

    def header(self, file: IO[bytes], start: bytes) -> Header:
        return _header(file, start)

    def decode(self, file: IO[bytes], header: Header, request: Request) -> Decoded:
        data = all_bytes(file)
        found = _plain(data, header, request.may_hold_gil) if header.channels and header.bits <= 8 else None
        return Decoded(_general(without_metadata(data), header, request.options.dtype) if found is None else found)

    def values(self, file: IO[bytes], header: Header) -> Array:
        values = super().values(file, header)
        return _deep_colour(all_bytes(file)) if header.bits == 16 and values.dtype == np.uint8 else values


def _header(file: IO[bytes], block: bytes) -> Header:
    length, name, width, height, bits, colour = _IHDR.unpack_from(block, _SIGNATURE_BYTES)
    if name != b"IHDR":
        raise ImageError("the PNG file does not begin with its header chunk")
    channels = {0: 1, 2: 3}.get(colour, 0)
    position, exif, xmp, in_pixels = 20 + length, 0, 0, False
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
        elif name == b"eXIf":
            exif = exif_orientation(read_at(file, position + 8, length))
        elif name in (b"iTXt", b"tEXt", b"zTXt"):
            keyword, _, text = read_at(file, position + 8, length).partition(b"\0")
            if keyword == b"XML:com.adobe.xmp":
                xmp = xmp_orientation(text)
            elif keyword == b"Raw profile type exif":
                exif = exif or _raw_profile_orientation(text, compressed=name == b"zTXt")
        position += length + _BARE_CHUNK
    return Header(height, width, exif or xmp or 1, 1, channels, bits)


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
            text = zlib.decompressobj().decompress(text[1:], base.METADATA_BYTES)
        data = bytes.fromhex(b"".join(text.split(b"\n")[3:]).decode("ascii"))
    except (ValueError, zlib.error):
        return 0
    return exif_orientation(data)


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


def _plain(data: bytes, header: Header, may_hold_gil: bool) -> Array | None:
    """`None` if the fast decoder refuses the file."""
    if header.bits == 1 and (packed := as_packed_rows(data)):
        rows = _plain(packed, header._replace(width=-(-header.width // 8), bits=8), may_hold_gil)
        return None if rows is None else from_bits(rows[:, :, 0], header.width)
    if header.bits == 8 and may_hold_gil:
        import kornia_rs

        with contextlib.suppress(Exception):  # It raises a bare Exception.
            mode = "mono" if header.channels == 1 else "rgb"
            return np.asarray(kornia_rs.io.decode_image_png_u8(data, header.size, mode))
        return None
    import cv2

    flags = cv2.IMREAD_GRAYSCALE if header.channels == 1 else cv2.IMREAD_COLOR_RGB
    with contextlib.suppress(cv2.error):
        found = cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
        return None if found is None else with_channels(found)
    return None


def _general(data: bytes, header: Header, dtype: str) -> Array:
    with others.opened(io.BytesIO(data), "PNG") as image:
        key = image.info.get("transparency")
        if header.bits == 16 and image.mode in ("RGB", "RGBA") and (dtype == "uint16" or key is not None):
            return _deep_colour(data)
        if image.mode.startswith(("L", "I")) and isinstance(key, int):
            # Pillow stretches grey of 2 or 4 bits to 8, but not the value that marks transparency.
            grey = from_pillow(image, transparency=False)
            white = np.iinfo(grey.dtype).max
            clear = grey == key * (white // (2**header.bits - 1))
            return np.dstack([grey, np.where(clear, 0, white).astype(grey.dtype)])
        return from_pillow(image)


def _deep_colour(data: bytes) -> Array:
    """Colour of 16 bits, of which Pillow would keep only the upper 8."""
    import cv2

    deep = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if deep is None:
        raise ImageError("the PNG file is truncated or damaged")
    return np.ascontiguousarray(deep[:, :, [2, 1, 0, 3][: deep.shape[2]]])
