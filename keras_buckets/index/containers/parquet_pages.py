"""Where a value lies in a Parquet file. pyarrow gives values but not their places, so the pages are walked here.

An image is looked for as it is in the unpacked pages, which needs no knowledge of their encodings.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_buckets.errors import ImageError
from keras_buckets.index.containers.base import Container, check_size
from keras_buckets.sources.locations import Packing
from keras_buckets.sources.members import BLOCK_CODECS

_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _STRUCT = 1, 2, 3, 7, 8, 12
_INTEGERS, _LISTS = (4, 5, 6), (9, 10)
_DEEPEST = 16
_CODECS = {0: "", 1: "snappy", 2: "gzip", 4: "brotli", 6: "zstd", 7: "lz4"}
_DICTIONARY_PAGE = 2
_SHARED_PREFIXES = 7  # The encoding DELTA_BYTE_ARRAY, under which a value does not lie in one piece.
_HEADER_BYTES = (2**14, 2**25)  # A header may hold the least and the greatest value of its page.
_SNAPPY_BLOCK = 2**16


def varint(data: bytes, at: int) -> tuple[int, int]:
    """A number of seven bits a byte, and its end."""
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            return value, at
    raise ImageError("a number in its metadata does not end")


def struct(data: bytes, at: int = 0, depth: int = 0) -> tuple[dict[int, Any], int]:
    """The fields by their numbers, and the end. Strings, bytes and floats are passed over, and given as `None`."""
    fields: dict[int, Any] = {}
    number = 0
    while data[at]:
        step, kind, at = data[at] >> 4, data[at] & 15, at + 1
        number, at = (number + step, at) if step else _value(data, at, _INTEGERS[0], depth)
        fields[number], at = (kind == _TRUE, at) if kind in (_TRUE, _FALSE) else _value(data, at, kind, depth)
    return fields, at + 1


def _value(data: bytes, at: int, kind: int, depth: int) -> tuple[Any, int]:
    if kind in _INTEGERS or kind == _BINARY:
        value, at = varint(data, at)
        return (None, at + value) if kind == _BINARY else (value >> 1 ^ -(value & 1), at)
    if kind in (_TRUE, _FALSE, _BYTE, _DOUBLE):
        return None, at + (8 if kind == _DOUBLE else 1)
    if depth > _DEEPEST or kind not in (_STRUCT, *_LISTS):
        raise ImageError("its metadata is damaged")
    if kind == _STRUCT:
        return struct(data, at, depth + 1)
    count, kind, at = data[at] >> 4, data[at] & 15, at + 1
    if count == 15:
        count, at = varint(data, at)
    if count > len(data) - at:
        raise IndexError("a list is longer than the data")
    items = []
    for _ in range(count):
        item, at = _value(data, at, kind, depth + 1)
        items.append(item)
    return items, at


class Chunk(NamedTuple):
    """One column of one row group. `codec` is empty if it is not compressed, and `None` if only pyarrow can read it."""

    start: int
    end: int
    codec: str | None


def chunks_of(container: Container) -> list[list[Chunk]]:
    """For each row group, its columns. pyarrow tells these too, but it aborts the process if they are damaged."""
    length = int.from_bytes(container.read_part(container.size - 8, 4), "little")
    check_size(length, "its footer")

    def chunk(fields: dict[int, Any]) -> Chunk:
        start = min(filter(None, (fields.get(11), fields[9])), default=0)
        return Chunk(start, start + fields[7], None if _SHARED_PREFIXES in fields[2] else _CODECS.get(fields[4]))

    try:
        footer = struct(container.read_part(max(container.size - 8 - length, 0), length))[0]
        return [[chunk(column[3]) for column in group[1]] for group in footer[4]]
    except (LookupError, TypeError, AttributeError):
        raise ImageError("its footer is damaged") from None


class _Page(NamedTuple):
    """The part of a page that holds values."""

    offset: int
    stored: int
    unpacked: int
    is_compressed: bool
    is_dictionary: bool


def pages_of(container: Container, start: int, end: int) -> Iterator[_Page]:
    if not 0 <= start <= end <= container.size:
        raise ImageError("its footer points outside the file")
    while start < end:
        header, length = _header(container, start)
        # Only a page of version 2 has this header.
        second: dict[int, Any] = header[8] if isinstance(header.get(8), dict) else {}
        sizes: list[Any] = [header.get(2), header.get(3), second.get(5, 0), second.get(6, 0)]
        if any(type(size) is not int or size < 0 for size in sizes) or start + length + sizes[1] > container.size:
            raise ImageError(f"the header of the page at byte {start:,} is damaged")
        unpacked, stored, levels = sizes[0], sizes[1], min(sum(sizes[2:]), *sizes[:2])  # Its levels are not compressed.
        check_size(max(unpacked, stored), f"the page at byte {start:,}")
        kinds = second.get(7, True), header.get(1) == _DICTIONARY_PAGE
        yield _Page(start + length + levels, stored - levels, unpacked - levels, *kinds)
        start += length + stored


def _header(container: Container, offset: int) -> tuple[dict[int, Any], int]:
    for length in _HEADER_BYTES:
        with contextlib.suppress(IndexError):
            return struct(container.read_part(offset, length))
    raise ImageError(f"the header of the page at byte {offset:,} does not end")


def snappy_blocks(data: bytes) -> list[int]:
    """Where each 64 KB of a Snappy stream's output begins in `data`, and then its end; or nothing, if they do not
    begin with an element. Compressors make such blocks independent, so one image needs only its own few."""
    size, at = varint(data, 0)
    starts, out = [at], 0
    while out < size:
        end = min(out + _SNAPPY_BLOCK, size)
        while out < end:
            tag = data[at]
            kind, length = tag & 3, (tag >> 2) + 1
            if kind:
                out, at = out + (4 + (tag >> 2 & 7) if kind == 1 else length), at + (0, 2, 3, 5)[kind]
                continue
            more = max(length - 60, 0)
            length = int.from_bytes(data[at + 1 : at + 1 + more], "little") + 1 if more else length
            out, at = out + length, at + 1 + more + length
        if out != end:
            return []
        starts.append(at)
    return starts


class _Unpacked:
    """A page with its bytes. `codec` is that of its column, and is empty if there is none."""

    def __init__(self, container: Container, page: _Page, codec: str) -> None:
        self._codec = codec = codec if page.is_compressed else ""
        self._page, self._cursor, self._blocks = page, 0, list[int]()
        self._data = stored = container.read_part(page.offset, page.stored)
        if codec == "snappy":
            size, at = varint(stored, 0)
            if size != page.unpacked:
                raise ImageError(f"the page at byte {page.offset:,} is damaged")
            self._page = page._replace(offset=page.offset + at, stored=page.stored - at)
            self._data = bytes(BLOCK_CODECS["snappy"](stored[at:], size))
            self._blocks = self._independent([start - at for start in snappy_blocks(stored)], stored[at:])
        elif codec:
            self._data = BLOCK_CODECS[codec](stored, page.unpacked)

    def _independent(self, starts: list[int], stored: bytes) -> list[int]:
        for number in range(1, len(starts) - 1):
            length = min(_SNAPPY_BLOCK, len(self._data) - number * _SNAPPY_BLOCK)
            try:
                BLOCK_CODECS["snappy"](stored[starts[number] : starts[number + 1]], length)
            except Exception:  # It refers to an earlier block.
                return []
        return starts

    def find(self, value: bytes, *, anywhere: bool = False) -> tuple[int, Packing | None] | None:
        """The place of the next copy of `value`."""
        at = self._data.find(value, self._cursor)
        if at < 0 and (not anywhere or (at := self._data.find(value)) < 0):
            return None
        self._cursor = at + len(value)
        (offset, stored, unpacked, *_), codec = self._page, self._codec
        if not codec:
            return offset + at, None
        if not self._blocks:
            return offset, Packing(codec, stored, unpacked, at)
        first, after = at // _SNAPPY_BLOCK, -(-self._cursor // _SNAPPY_BLOCK)
        start, size = self._blocks[first], min(after * _SNAPPY_BLOCK, unpacked) - first * _SNAPPY_BLOCK
        return offset + start, Packing(codec, self._blocks[after] - start, size, at % _SNAPPY_BLOCK)


class ChunkPlaces:
    """Finds the values of one column of one row group, which must be asked for in their order.
    Make it before pyarrow reads the column, since it checks the sizes that pyarrow would trust."""

    def __init__(self, container: Container, chunk: Chunk) -> None:
        pages, codec = list(pages_of(container, chunk.start, chunk.end)), chunk.codec
        self._remaining = (_Unpacked(container, page, codec) for page in pages if codec is not None)
        self._dictionary = next(self._remaining, None) if pages and pages[0].is_dictionary else None
        self._page: _Unpacked | None = None
        self._known: dict[tuple[int, int], tuple[int, Packing | None]] = {}

    def find(self, value: bytes) -> tuple[int, Packing | None] | None:
        """`None` if no page holds the value in one piece."""
        found = self._known.get(key := (hash(value), len(value))) or (self._page and self._page.find(value))
        if not found and self._dictionary and (found := self._dictionary.find(value, anywhere=True)):
            self._known[key] = found
        while not found and (page := next(self._remaining, None)) is not None:
            self._page, found = page, page.find(value)
        return found or None
