"""JPEG files. simplejpeg decodes the plain ones; the others go to Pillow or imagecodecs."""

import io
import re
import struct
from collections.abc import Iterator
from typing import IO

import numpy as np

from keras_buckets.arrays import Array, oriented_size, with_channels
from keras_buckets.errors import ImageError
from keras_buckets.formats import others
from keras_buckets.formats.base import Decoded, Header, Request, all_bytes, read_at, stretched, xmp_orientation
from keras_buckets.formats.exif import exif_orientation
from keras_buckets.formats.others import PillowFormat, from_pillow

_SCAN, _END, _JFIF, _EXIF, _ADOBE = 0xDA, 0xD9, 0xE0, 0xE1, 0xEE
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_LOSSLESS, PROGRESSIVE = (0xC3, 0xCB), (0xC2, 0xCA)
_UNREAD_FRAMES = frozenset({0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE, 0xF7})
_BARE_MARKERS = frozenset({0x00, 0x01, 0xFF, *range(0xD0, 0xD9)})  # Fill bytes, and markers without a length.
_METADATA = frozenset({*range(0xE0, 0xF0), 0xFE}) - {_JFIF, _ADOBE}  # These two segments state the colour space.
_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">BHHB")
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_LINE_COUNT = re.compile(rb"\xff\xdc\x00\x04(..)", re.DOTALL)  # The DNL segment.
_BLOCK = 1024
# libjpeg only warns of these, and fills the rest of the page with grey. Lesser faults, such as stray bytes, do no harm.
_LOST_PIXELS = ("premature end", "bad huffman", "instead of rst")
_ROUGH_COLOUR_FROM = 1.4  # At this ratio of shrinking, it does not show if colour samples are repeated.


class Jpeg(PillowFormat):
    name, signature, suffixes = "JPEG", rb"\xff\xd8\xff", (".jpg", ".jpeg", ".jfif", ".jpe", ".mpo")
    lossy = signature

    def header(self, file: IO[bytes], start: bytes) -> Header:
        return _header(file, start)

    def decode(self, file: IO[bytes], header: Header, request: Request) -> Decoded:
        """A colour file that is wanted in grey gives its Y plane. The decoder itself can shrink by 2, 4 or 8."""
        data, options = with_height(all_bytes(file), header), request.options
        least = oriented_size(request.least, header.orientation)
        if header.lossless or header.bits != 8:
            return Decoded(_unusual(repaired(data), header))
        ratio = 1 if options.filter == "nearest" else min(header.height // least[0], header.width // least[1])
        ratio //= 4 if options.filter == "box" else 1  # It takes whole pixels, so it needs several for each.
        reduction, as_it_is = min(1 << (max(ratio, 1).bit_length() - 1), 8), least == header.size
        grey = options.channels == 1 or (header.channels == 1 and (options.channels == 4 or not as_it_is))
        rough = options.filter == "fast" and header.width >= _ROUGH_COLOUR_FROM * least[1]
        how = header, grey, reduction, rough, request.out if as_it_is and header.orientation == 1 else None
        try:
            pixels = _plain(data, *how)
        except ValueError:
            data = repaired(data)
            try:
                pixels = _plain(data, *how)
            except ValueError as error:
                if any(fault in str(error).lower() for fault in _LOST_PIXELS):
                    raise ImageError(f"the JPEG file is truncated or damaged ({error})") from None
                pixels = _through_pillow(data, header, grey, reduction)
        return Decoded(pixels, 1, (header.height / reduction, header.width / reduction) if reduction > 1 else None)


def _header(file: IO[bytes], block: bytes) -> Header:
    base, at, exif, xmp = 0, 2, 0, 0  # `block` begins at `base` in the file; `at` is a place in it.
    frame: tuple[int, ...] | None = None
    while True:
        if at + 16 > len(block):
            base, at = base + at, 0
            block = read_at(file, base, _BLOCK)
        lead, marker, length = _SEGMENT.unpack_from(block, at)
        if lead != 0xFF or marker in _BARE_MARKERS:
            at += 1
            continue
        if marker in (_SCAN, _END):
            break
        if marker in _UNREAD_FRAMES:
            raise ImageError("hierarchical JPEG and JPEG-LS are not read. Convert the file to PNG or plain JPEG")
        if marker in _FRAMES:
            frame, kind, frame_at = _FRAME.unpack_from(block, at + 4), marker, base + at
        elif marker == _EXIF and length > 8:
            data = read_at(file, base + at + 4, length - 2)
            if data.startswith(b"Exif\0"):
                exif = exif or exif_orientation(data[6:])
            else:
                xmp = xmp or xmp_orientation(data)
        at += 2 + length
    if frame is None:
        raise ImageError("the JPEG file has no frame header")
    bits, height, width, channels = frame
    height_at = 0
    if height in (0, 0xFFFF):  # A sheet feeder learns the length of a page only at its end.
        file.seek(base + at)
        if stated := _LINE_COUNT.search(file.read()):
            height, height_at = int.from_bytes(stated[1]), frame_at + 5
    plain_channels = channels if channels in (1, 3) else 0
    return Header(height, width, exif or xmp or 1, 1, plain_channels, bits, kind in _LOSSLESS, height_at)


def with_height(data: bytes, header: Header) -> bytes:
    at = header.height_at
    return data[:at] + header.height.to_bytes(2) + data[at + 2 :] if at else data


def segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment, up to the end marker. The coded pixels lie between segments."""
    end = 2
    while found := _MARKER.search(data, end):
        marker, start = data[found.end() - 1], found.start()
        end = start + 2 + (0 if marker == _END else int.from_bytes(data[start + 2 : start + 4]))
        yield marker, start, end
        if marker == _END:
            return


def repaired(data: bytes) -> bytes:
    """The file without optional metadata, and with an end marker if it has all of its scans but lacks one."""
    parts: list[bytes] = []
    unfinished: set[tuple[int, int]] = set()  # The (component, coefficient) pairs that no scan has completed.
    kept_from, progressive = 0, False
    for marker, start, end in segments(data):
        body = data[start + 4 : end]
        if marker == _END:
            return b"".join([*parts, data[kept_from:end]])
        if end > len(data):
            break
        if marker in _METADATA:
            parts.append(data[kept_from:start])
            kept_from = end
        elif marker in _FRAMES:
            unfinished = {(component, number) for component in body[6::3] for number in range(64)}
            progressive = marker in PROGRESSIVE
        elif marker == _SCAN and len(body) >= 6:
            first, last, precision = body[-3:] if progressive else (0, 63, 0)
            if not precision & 15:
                unfinished -= {(component, number) for component in body[1:-3:2] for number in range(first, last + 1)}
    if unfinished:
        raise ImageError("the JPEG file is truncated")
    return b"".join([*parts, data[kept_from:], b"\xff\xd9"])


def _plain(data: bytes, header: Header, grey: bool, reduction: int, rough_colour: bool, out: Array | None) -> Array:
    import simplejpeg

    size = {"min_height": -(-header.height // reduction), "min_width": -(-header.width // reduction)}
    if not header.channels:
        # This decodes the file only to check that it is whole, which Pillow does not do.
        simplejpeg.decode_jpeg(data, "CMYK", **size)
        return _through_pillow(repaired(data), header, grey, reduction)
    if out is not None and out.dtype == np.uint8 and out.shape[2] == (1 if grey else 3):
        simplejpeg.decode_jpeg(data, "GRAY" if grey else "RGB", buffer=out)
        return out
    return np.asarray(simplejpeg.decode_jpeg(data, "GRAY" if grey else "RGB", fastupsample=rough_colour, **size))


def _through_pillow(data: bytes, header: Header, grey: bool, reduction: int) -> Array:
    with others.opened(io.BytesIO(data), "JPEG") as image:
        image.draft("L" if grey else None, (max(header.width // reduction, 1), max(header.height // reduction, 1)))
        return from_pillow(image)


def _unusual(data: bytes, header: Header) -> Array:
    """Lossless JPEG, and JPEG of 12 bits."""
    import imagecodecs

    kind = f"{header.bits}-bit {'lossless ' * header.lossless}JPEG"
    if not header.channels:
        raise ImageError(f"{kind} is read only in grey or RGB. Convert it to PNG")
    try:
        pixels = with_channels(imagecodecs.jpeg8_decode(data))
    except imagecodecs.Jpeg8Error as error:
        raise ImageError(f"this variant of {kind} is not read ({error}). Convert it to PNG") from error
    return stretched(pixels, header.bits)
