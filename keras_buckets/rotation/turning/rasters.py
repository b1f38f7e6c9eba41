"""PNG, WebP, GIF, BMP, PNM and NumPy files."""

import io
import logging
import re
import struct
import zlib
from collections.abc import Iterator

import imagecodecs
import numpy as np
from PIL import GifImagePlugin, Image

from keras_buckets.errors import ImageError
from keras_buckets.formats import pillow
from keras_buckets.rotation.turning.turn import ANIMATION, MADE_LOSSLESS, Turn, Turned, packed

_PNG_PALETTE, _PNG_LEVEL, _BMP_UNCOMPRESSED = 3, 5, (0, 3, 6)
_GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"
_PNM = re.compile(rb"P(?:(?P<bits>[14])|[2356])%b(\d+)(%b)(\d+)(?(bits)|%b(\d+))\s" % (_GAP, _GAP, _GAP))
# libpng gives this advice for every interlaced file, which it decodes rightly all the same.
logging.getLogger("imagecodecs").addFilter(lambda record: "Interlace handling" not in record.getMessage())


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
    with pillow.opened(io.BytesIO(data), "GIF") as image:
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
