"""The formats that are made of boxes: HEIF and AVIF, which state their rotation, and JPEG 2000."""

import struct
from typing import NamedTuple

import imagecodecs

from keras_buckets.errors import ImageError
from keras_buckets.rotation.turning.turn import ANIMATION, MADE_LOSSLESS, Turn, Turned

_COMMENT, _FIRST_TILE = 0xFF64, 0xFF90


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
