"""The formats of one picture other than JPEG: PNG, WebP, GIF, BMP, PNM, NumPy, HEIF, AVIF and JPEG 2000."""

import io
import logging
import re
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import imagecodecs
import numpy as np
from PIL import GifImagePlugin, Image

from keras_buckets.errors import ImageError
from keras_buckets.formats import others
from keras_buckets.rotation.turning.turn import ANIMATION, MADE_LOSSLESS, Turn, Turned, packed

_PNG_PALETTE, _PNG_LEVEL, _BMP_UNCOMPRESSED = 3, 5, (0, 3, 6)
_GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"
_PNM = re.compile(rb"P(?:(?P<bits>[14])|[2356])%b(\d+)(%b)(\d+)(?(bits)|%b(\d+))\s" % (_GAP, _GAP, _GAP))
# libpng gives this advice for every interlaced file, which it decodes rightly all the same.
logging.getLogger("imagecodecs").addFilter(lambda record: "Interlace handling" not in record.getMessage())
_COMMENT, _FIRST_TILE = 0xFF64, 0xFF90


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at, name = 8, b""
    while name != b"IEND" and at + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        yield name, data[at + 8 : at + 8 + length]
        at += length + 12


def _png_file(chunks: list[tuple[bytes, bytes]]) -> bytes:
    framed = (len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4) for name, body in chunks)
    return b"".join([b"\x89PNG\r\n\x1a\n", *framed])


def _png_pixels(header: bytes, stream: bytes, turn: Turn) -> bytes:
    """A palette's indices are read as grey, and rows of small samples are written as rows of bytes."""
    bits, as_grey = header[8], header[:9] + b"\0" + header[10:] if header[9] == _PNG_PALETTE else header
    samples = turn.pixels(imagecodecs.png_decode(_png_file([(b"IHDR", as_grey), (b"IDAT", stream), (b"IEND", b"")])))
    rows = packed(samples if bits == 1 else samples >> 8 - bits, bits) if bits < 8 else samples
    unfiltered = {"filter": imagecodecs.PNG.FILTER.NONE} if bits < 8 or as_grey != header else {}
    new = imagecodecs.png_encode(np.ascontiguousarray(rows), _PNG_LEVEL, **unfiltered)
    return b"".join(body for name, body in _png_chunks(bytes(new)) if name == b"IDAT")


def png(data: bytes, turn: Turn) -> Turned:
    chunks, result = list(_png_chunks(data)), list[tuple[bytes, bytes]]()
    stream = b"".join(body for name, body in chunks if name == b"IDAT")
    for name, body in chunks:
        if name == b"acTL":
            raise ImageError(ANIMATION)
        if name == b"IDAT" and turn.angle:
            body, stream = stream and _png_pixels(chunks[0][1], stream, turn), b""
        elif name in (b"IHDR", b"pHYs") and turn.angle:  # The new pixels are not interlaced.
            body = b"".join(turn.pair(body[:4], body[4:8])) + (body[8:12] + b"\0" if name == b"IHDR" else body[8:])
        elif name == b"eXIf" or body.startswith(b"XML:com.adobe.xmp\0"):
            body = turn.exif(body) if name == b"eXIf" else turn.xmp(body)
        if (body or name != b"IDAT") and not (name == b"iDOT" and turn.angle):  # Apple's iDOT points into the pixels.
            result.append((name, body))
    return _png_file(result) + data[8 + sum(12 + len(body) for _, body in chunks) :], turn.note


def webp(data: bytes, turn: Turn) -> Turned:
    at, end, parts, note = 12, 8 + int.from_bytes(data[4:8], "little"), [b"WEBP"], turn.note
    while at + 8 <= end:
        name, length = struct.unpack_from("<4sI", data, at)
        body, at = bytearray(data[at + 8 : at + 8 + length]), at + 8 + length + length % 2
        if name == b"ANIM":
            raise ImageError(ANIMATION)
        if name in (b"VP8 ", b"VP8L", b"ALPH") and turn.angle:
            if name != b"ALPH":  # The lossless picture holds its own opacity.
                parts.append(imagecodecs.webp_encode(turn.pixels(imagecodecs.webp_decode(data)), lossless=True)[12:])
                note = "" if name == b"VP8L" else MADE_LOSSLESS
            continue
        if name == b"VP8X":
            turn.swap(body, 4, 3)
        new = turn.exif(bytes(body)) if name == b"EXIF" else turn.xmp(bytes(body)) if name == b"XMP " else body
        parts.append(struct.pack("<4sI", name, len(new)) + new + bytes(len(new) % 2))
    return b"".join([b"RIFF", struct.pack("<I", sum(map(len, parts))), *parts, data[end:]]), note


def gif(data: bytes, turn: Turn) -> Turned:
    with others.opened(io.BytesIO(data), "GIF") as image:
        start = end = image.tile[0].offset  # type: ignore[attr-defined]
        descriptor = data.rfind(b",\0\0\0\0" + data[6:10], 0, start)
        if getattr(image, "is_animated", False) or descriptor < 0:
            raise ImageError(ANIMATION)
        indices = Image.fromarray(turn.pixels(np.asarray(image)))
    while data[end]:
        end += data[end] + 1
    head = bytearray(data[: start - 1])
    for at in (6, descriptor + 5):
        turn.swap(head, at, 2)
    head[descriptor + 9] &= ~0x40  # It is not interlaced.
    return b"".join([head, b"".join(GifImagePlugin.getdata(indices))[10:], data[end + 1 :]]), ""


def _turned_rows(rows: np.ndarray, width: int, bits: int, turn: Turn) -> np.ndarray:
    """Turn rows of bytes whose pixels have `bits` each."""
    units, size = (rows, bits // 8) if bits >= 8 else (np.unpackbits(rows, axis=1), bits)
    result = turn.pixels(np.ascontiguousarray(units[:, : width * size]).reshape(len(rows), width, size))
    return result.reshape(len(result), -1) if bits >= 8 else packed(result, 1)


def bmp(data: bytes, turn: Turn) -> Turned:
    start, size, width, height, _, bits, compression = struct.unpack_from("<IIiiHHI", data, 10)
    if size < 40 or compression not in _BMP_UNCOMPRESSED:
        raise ImageError("a compressed or OS/2 BMP file cannot be written in its own form")
    stride, head, upwards = (width * bits + 31) // 32 * 4, bytearray(data[:start]), 1 if height > 0 else -1
    rows = np.frombuffer(data, np.uint8, stride * abs(height), start).reshape(-1, stride)
    new = _turned_rows(rows[::-upwards], width, bits, turn)[::-upwards]
    new = np.pad(new, ((0, 0), (0, -new.shape[1] % 4)))
    struct.pack_into("<I", head, 2, len(data) + new.size - rows.size)
    new_width = turn.pair(width, abs(height))[0]
    struct.pack_into("<iiHHII", head, 18, new_width, upwards * len(new), 1, bits, compression, new.size)
    turn.swap(head, 38, 4)
    if size >= 124 and (profile := struct.unpack_from("<I", head, 126)[0]) >= start:  # It lies behind the pixels.
        struct.pack_into("<I", head, 126, profile + new.size - rows.size)
    return b"".join([head, new.tobytes(), data[start + rows.size :]]), ""


def pnm(data: bytes, turn: Turn) -> Turned:
    if (header := _PNM.match(data)) is None:
        raise ImageError("its header is damaged")
    width, height, samples, rest = int(header[2]), int(header[4]), 3 if data[1] in b"36" else 1, data[header.end() :]
    sides = header[3].join(turn.pair(header[2], header[4]))
    head = data[: header.start(2)] + sides + data[header.end(4) : header.end()]
    if data[1] in b"123":  # The samples are written as text.
        words = np.array(re.findall(rb"\d" if header["bits"] else rb"\d+", re.sub(rb"#.*", b"", rest)))
        return head + b"\n".join(turn.pixels(words.reshape(height, width, samples)).ravel()) + b"\n", ""
    bits = 1 if header["bits"] else samples * (8 if int(header[5]) < 256 else 16)
    rows = np.frombuffer(rest, np.uint8, height * -(-width * bits // 8)).reshape(height, -1)
    return head + _turned_rows(rows, width, bits, turn).tobytes() + rest[rows.size :], ""


def npy(data: bytes, turn: Turn) -> Turned:
    np.save(file := io.BytesIO(), turn.pixels(np.load(io.BytesIO(data))))
    return file.getvalue(), ""


class _Box(NamedTuple):
    name: bytes
    start: int
    body: int
    end: int


def _boxes(data: bytes | bytearray, at: int, end: int) -> list[_Box]:
    found = []
    while at + 8 <= end:
        size, name = struct.unpack_from(">I4s", data, at)
        body, size = (at + 16, int.from_bytes(data[at + 8 : at + 16])) if size == 1 else (at + 8, size or end - at)
        found.append(_Box(name, at, body, at := at + max(size, 8)))
    return found


def _inside(data: bytes | bytearray, box: _Box | None = None, skip: int = 0) -> dict[bytes, _Box]:
    return {each.name: each for each in _boxes(data, *((box.body + skip, box.end) if box else (0, len(data))))}


def _add(data: bytearray, at: int, size: int, amount: int) -> None:
    data[at : at + size] = (int.from_bytes(data[at : at + size]) + amount).to_bytes(size)


def _move_items(data: bytearray, locations: _Box, amount: int) -> None:
    """Correct the places of the items' data, which lie behind a header that has grown by `amount`."""
    version, at = data[locations.body], locations.body + 6
    (offset, length), (base, index) = (divmod(each, 16) for each in data[at - 2 : at])
    number, index = 4 if version == 2 else 2, index if version else 0
    at += number
    while at < locations.end:
        in_file = not version or not data[at + number + 1] & 15
        at += number + (4 if version else 2) + base + 2
        by_base = any(data[at - 2 - base : at - 2]) or not offset
        _add(data, at - 2 - base, base, amount * (in_file and by_base))
        for _ in range(int.from_bytes(data[at - 2 : at])):
            _add(data, at + index, offset, amount * (in_file and not by_base))
            at += index + offset + length


def heif(original: bytes, turn: Turn) -> Turned:
    """Change the rotation that the file states, or add one for the picture, its opacity and its thumbnails."""
    data, top = bytearray(original), _inside(original)
    if b"moov" in top:
        raise ImageError(ANIMATION)
    meta = _inside(data, top[b"meta"], 4)
    listed, links = map(_inside(data, meta[b"iprp"]).__getitem__, (b"ipco", b"ipma"))
    properties = _boxes(data, listed.body, listed.end)
    mirrors = [number for number, each in enumerate(properties, 1) if each.name == b"imir"]
    quarters = turn.angle // 90 * (1 if mirrors else -1) % 4  # It counts anticlockwise, and comes before a mirror.
    if rotations := [each.body for each in properties if each.name == b"irot"]:
        for at in rotations:
            data[at] = (data[at] + quarters) % 4
        return bytes(data), ""
    items = {int.from_bytes(data[meta[b"pitm"].body + 4 : meta[b"pitm"].end])}
    if references := meta.get(b"iref"):
        size, each_one = 4 if data[references.body] else 2, _boxes(data, references.body + 4, references.end)
        starts = (body for name, _, body, _ in each_one if name in (b"auxl", b"thmb"))
        items |= {int.from_bytes(data[body : body + size]) for body in starts}
    insertions = [(listed.end, struct.pack(">I4sB", 9, b"irot", quarters), listed)]
    number, size, at = 4 if data[links.body] else 2, 1 + data[links.body + 3] % 2, links.body + 8
    while at < links.end:
        item, count = int.from_bytes(data[at : at + number]), at + number
        at = count + 1 + size * data[count]
        if item in items:
            data[count] += 1
            link = (1 << 8 * size - 1 | len(properties) + 1).to_bytes(size)
            insertions.append((at - size * (data[at - 1] % 128 in mirrors), link, links))
    if any(box.name == b"mdat" and box.start > top[b"meta"].start for box in top.values()):
        _move_items(data, meta[b"iloc"], sum(len(new) for _, new, _ in insertions))
    for _, new, box in insertions:
        for each in (box, meta[b"iprp"], top[b"meta"]):
            _add(data, each.start, 4, len(new))
    for at, new, _ in sorted(insertions, reverse=True):
        data[at:at] = new
    return bytes(data), ""


def _main_header(stream: bytes) -> list[tuple[int, bytes]]:
    segments, at = [], 2
    while (marker := int.from_bytes(stream[at : at + 2])) not in (_FIRST_TILE, 0):
        segments.append((marker, stream[at : (at := at + 2 + int.from_bytes(stream[at + 2 : at + 4]))]))
    return segments


def _turned_codestream(stream: bytes, turn: Turn) -> Turned:
    samples, old = turn.pixels(imagecodecs.jpeg2k_decode(stream)), _main_header(stream)
    settings = {"codecformat": "j2k", "bitspersample": stream[42] % 128 + 1, "reversible": True, "planar": False}
    new = bytes(imagecodecs.jpeg2k_encode(samples, **settings))
    at = 2 + sum(len(segment) for _, segment in _main_header(new))
    comments = b"".join(segment for marker, segment in old if marker == _COMMENT)
    return new[:at] + comments + new[at:], MADE_LOSSLESS if len(new) > 1.25 * len(stream) else ""


def jpeg_2000(original: bytes, turn: Turn) -> Turned:
    if not original.startswith(b"\0"):
        return _turned_codestream(original, turn)
    data, top = bytearray(original), _inside(original)
    header, stream = _inside(data, top[b"jp2h"]), top[b"jp2c"]
    turn.swap(data, header[b"ihdr"].body, 4)
    for resolution in _inside(data, header[b"res "]).values() if b"res " in header else ():
        turn.swap(data, resolution.body, 4)
        turn.swap(data, resolution.body + 8, 1)
    new, note = _turned_codestream(original[stream.body : stream.end], turn)
    data[stream.start : stream.end] = struct.pack(">I4s", len(new) + 8, b"jp2c") + new
    return bytes(data), note
