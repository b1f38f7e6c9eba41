"""Where a value lies in a Parquet file. pyarrow gives values but not their places, so the pages are walked here.

An image is looked for as it is in the unpacked pages, which needs no knowledge of their encodings.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_buckets.errors import ImageError
from keras_buckets.index.containers.base import Container, check_size
from keras_buckets.sources.places import Packing
from keras_buckets.sources.unpacking import BLOCK_CODECS

_CODECS = {"SNAPPY": "snappy", "GZIP": "gzip", "ZSTD": "zstd", "BROTLI": "brotli", "LZ4": "lz4", "LZ4_RAW": "lz4"}
_DICTIONARY_PAGE = 2
_HEADER_BYTES = (2**14, 2**25)  # A header may hold the least and the greatest value of its page.
_DEEPEST = 8
_SNAPPY_BLOCK = 2**16


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            return value, at
    raise ImageError("a number in the header of a page does not end")


def _struct(data: bytes, at: int, depth: int = 0) -> tuple[dict[int, Any], int]:
    """The fields of a struct in Thrift's compact protocol, of the types that a page's header has, and its end."""
    fields: dict[int, Any] = {}
    number = 0
    while data[at]:
        step, kind, at = data[at] >> 4, data[at] & 15, at + 1
        number += step
        if not step or number > 64 or depth > _DEEPEST or kind not in (1, 2, 4, 5, 6, 8, 12):
            raise ImageError("the header of a page is damaged")
        if kind in (1, 2):
            fields[number] = kind == 1
        elif kind == 12:
            fields[number], at = _struct(data, at, depth + 1)
        else:
            value, at = _varint(data, at)
            fields[number], at = (None, at + value) if kind == 8 else (value >> 1 ^ -(value & 1), at)
    return fields, at + 1


class _Page(NamedTuple):
    """The part of a page that holds values. `codec` is empty if it is not compressed."""

    offset: int
    stored: int
    unpacked: int
    codec: str
    is_dictionary: bool


def pages_of(container: Container, start: int, end: int, codec: str) -> Iterator[_Page]:
    """The pages of the column chunk that lies between `start` and `end`."""
    if not 0 <= start <= end <= container.size:
        raise ImageError("its footer points outside the file")
    while start < end:
        header, length = _header(container, start)
        second = header.get(8) if isinstance(header.get(8), dict) else {}  # Version 2 leaves its levels uncompressed.
        sizes = [header.get(2), header.get(3), second.get(5, 0), second.get(6, 0)]  # type: ignore[union-attr]
        if any(type(size) is not int or size < 0 for size in sizes) or start + length + header[3] > container.size:
            raise ImageError(f"the header of the page at byte {start:,} is damaged")
        check_size(max(header[2], header[3]), f"the page at byte {start:,}")
        levels = min(sum(sizes[2:]), header[2], header[3])  # type: ignore[arg-type]
        own = codec if second.get(7, True) else ""  # type: ignore[union-attr]
        yield _Page(
            start + length + levels, header[3] - levels, header[2] - levels, own, header.get(1) == _DICTIONARY_PAGE
        )
        start += length + header[3]


def _header(container: Container, offset: int) -> tuple[dict[int, Any], int]:
    for length in _HEADER_BYTES:
        try:
            return _struct(container.read_part(offset, length), 0)
        except IndexError:
            continue
    raise ImageError(f"the header of the page at byte {offset:,} does not end")


def snappy_blocks(data: bytes) -> list[int]:
    """Where each 64 KB of a Snappy stream's output begins in `data`, and then its end; or nothing, if they do not
    begin with an element. Compressors make such blocks independent, so one image needs only its own few."""
    size, at = _varint(data, 0)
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
    """A page with its bytes."""

    def __init__(self, container: Container, page: _Page) -> None:
        self._page, self._cursor, self._blocks = page, 0, list[int]()
        self._data = stored = container.read_part(page.offset, page.stored)
        if page.codec == "snappy":
            size, at = _varint(stored, 0)
            if size != page.unpacked:
                raise ImageError(f"the page at byte {page.offset:,} is damaged")
            self._page = page._replace(offset=page.offset + at, stored=page.stored - at)
            self._data = bytes(BLOCK_CODECS["snappy"](stored[at:], size))
            self._blocks = self._independent([start - at for start in snappy_blocks(stored)], stored[at:])
        elif page.codec:
            self._data = BLOCK_CODECS[page.codec](stored, page.unpacked)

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
        offset, stored, unpacked, codec, _ = self._page
        if not codec:
            return offset + at, None
        if not self._blocks:
            return offset, Packing(codec, stored, unpacked, at)
        first, after = at // _SNAPPY_BLOCK, -(-self._cursor // _SNAPPY_BLOCK)
        start, size = self._blocks[first], min(after * _SNAPPY_BLOCK, unpacked) - first * _SNAPPY_BLOCK
        return offset + start, Packing(codec, self._blocks[after] - start, size, at % _SNAPPY_BLOCK)


class ChunkPlaces:
    """Finds the values of one column of one row group, which must be asked for in their order."""

    def __init__(self, container: Container, chunk: Any) -> None:
        start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
        codec = _CODECS.get(chunk.compression, "")
        # All headers are checked now, before pyarrow trusts the sizes in them.
        pages = list(pages_of(container, start, start + chunk.total_compressed_size, codec))
        whole = "DELTA_BYTE_ARRAY" not in chunk.encodings and (codec or chunk.compression == "UNCOMPRESSED")
        self._pages = (_Unpacked(container, page) for page in pages if whole and not page.is_dictionary)
        self._dictionary = _Unpacked(container, pages[0]) if whole and pages and pages[0].is_dictionary else None
        self._page: _Unpacked | None = None
        self._known: dict[tuple[int, int], tuple[int, Packing | None]] = {}

    def find(self, value: bytes) -> tuple[int, Packing | None] | None:
        """`None` if no page holds the value in one piece."""
        found = self._known.get(key := (hash(value), len(value))) or (self._page and self._page.find(value))
        if not found and self._dictionary and (found := self._dictionary.find(value, anywhere=True)):
            self._known[key] = found
        while not found and (page := next(self._pages, None)) is not None:
            self._page, found = page, page.find(value)
        return found or None
