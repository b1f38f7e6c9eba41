"""Images inside containers, read from the places that their names state, and unpacked in bounded memory.

| codec | the place's `offset` | `skip` |
| --- | --- | --- |
| a key of `BLOCK_CODECS` | where a block of `stored` bytes begins | where the image begins in the unpacked block |
| `targz`, `tarbz2`, `tarxz` | where the image begins in the unpacked file | |
| `zip` | the number of the member | |
| `rows` | the number of a Parquet row group; `stored` is that of the column | the row within the group |
"""

import bisect
import bz2
import collections
import contextlib
import functools
import io
import lzma
import os
import threading
import zipfile
import zlib
from collections.abc import Callable, Hashable
from typing import IO, Any, NamedTuple, Protocol

import cramjam
from cachetools import LRUCache, cached

from keras_buckets import files
from keras_buckets.errors import ImageChangedError, optional_module, within_limit
from keras_buckets.files import is_remote
from keras_buckets.sources.base import Source, read_exactly
from keras_buckets.sources.locations import Location, Packing, checksum, location_of

_Reader = Callable[[int, int], bytes]
_GZIP = 16 + zlib.MAX_WBITS
_MOST_POINTS = 1024  # Each remembered state takes about 50 KB.
_READ, _FED, _SKIPPED = 2**18, 2**13, 2**18
_CACHE_BYTES = 64 * 2**20
_OPEN_FILES = 8
_ROWS_AT_ONCE = 16
_PIECE = 2**20
ZIP_STEP = 4096  # `zipfile` unpacks all of the LZMA that it reads, so it is asked for little at a time.
_STREAM_READERS = {"tarbz2": bz2.BZ2File, "tarxz": lzma.LZMAFile}
_SMALL = 2**20  # A member below this size is not checked against the limit, which takes time to look up.
_remote_stats: dict[tuple[str, int], tuple[int, float]] = {}
_checked: set[tuple[Location, float]] = set()


class _Point(NamedTuple):
    """A state of the decompressor, and how many bytes have come out of it and gone into it."""

    unpacked: int
    stored: int
    state: Any


class GzipStreams:
    """Remembers a state after every `spacing` unpacked bytes. When there are too many, it drops every second one."""

    def __init__(self) -> None:
        self._points: dict[Hashable, list[_Point]] = {}
        self._count, self._spacing = 0, _SKIPPED
        # Where the latest reads ended, so that reading in order costs no more than unpacking once.
        self._latest: collections.deque[tuple[Hashable, _Point]] = collections.deque(maxlen=32)
        self._lock = threading.Lock()

    def read(self, key: Hashable, read_part: _Reader, start: int, length: int, bare_at: int = 0) -> bytes:
        """`length` unpacked bytes from `start`. `key` names the stream, and `read_part` gives its file's bytes.
        The member of a zip file is a stream without a header, which begins at the offset `bare_at`."""
        first = _Point(0, bare_at, zlib.decompressobj(-zlib.MAX_WBITS if bare_at else _GZIP))
        unpacked, stored, state = self._nearest(key, start, first)
        parts, waiting = [], memoryview(b"")
        while unpacked < start + length:
            waiting = waiting or memoryview(read_part(stored, _READ))
            fed = waiting[:_FED]
            most = min(start - unpacked, _SKIPPED) if unpacked < start else start + length - unpacked
            out = state.decompress(fed, most)
            used = len(fed) - len(state.unused_data if state.eof else state.unconsumed_tail)
            if not out and not used:
                raise EOFError("the gzip file is cut short")
            if state.eof:  # Several gzip files may follow one another.
                state = zlib.decompressobj(_GZIP)
            if unpacked >= start:
                parts.append(out)
            unpacked, stored, waiting = unpacked + len(out), stored + used, waiting[used:]
            self._remember(key, _Point(unpacked, stored, state))
        with self._lock:
            self._latest.append((key, _Point(unpacked, stored, state)))
        return b"".join(parts)

    def _nearest(self, key: Hashable, start: int, first: _Point) -> _Point:
        with self._lock:
            points = self._points.get(key, [])
            before = points[: bisect.bisect_right(points, start, key=lambda point: point.unpacked)][-1:]
            before += [point for name, point in self._latest if name == key and point.unpacked <= start]
            best = max(before, key=lambda point: point.unpacked, default=first)
            return best._replace(state=best.state.copy())

    def _remember(self, key: Hashable, point: _Point) -> None:
        with self._lock:
            points = self._points.setdefault(key, [])
            if point.unpacked < (points[-1].unpacked if points else 0) + self._spacing:
                return
            points.append(point._replace(state=point.state.copy()))
            self._count += 1
            if self._count > _MOST_POINTS:
                self._points = {name: each[1::2] for name, each in self._points.items()}
                self._count, self._spacing = sum(map(len, self._points.values())), 2 * self._spacing


class Holder(Protocol):
    """What holds containers. See `Storage`."""

    def stat(self, name: str) -> tuple[int, float]: ...

    def read_part(self, name: str, offset: int, length: int) -> bytes: ...


def _into(decompress_into: Callable[[Any, Any], int]) -> Callable[[bytes, int], Any]:
    """A decoder that writes into a buffer of the declared size, so that it cannot give more."""

    def decompress(data: bytes, size: int) -> Any:
        out = bytearray(size)
        del out[decompress_into(data, out) :]
        return out

    return decompress


def _snappy_blocks(data: bytes, size: int) -> Any:
    """Blocks from the middle of a Snappy stream. They lack the size with which a stream begins."""
    digits = [size >> shift & 127 | 128 for shift in range(0, max(size.bit_length(), 1), 7)]
    digits[-1] &= 127
    return cramjam.snappy.decompress_raw(bytes(digits) + data)


# Each takes the stored bytes and the size that they unpack to.
BLOCK_CODECS: dict[str, Callable[[bytes, int], Any]] = {
    "deflate": lambda data, size: zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, size or 1),
    "bzip2": lambda data, size: bz2.BZ2Decompressor().decompress(data, size),
    "snappy": _snappy_blocks,
    "gzip": _into(cramjam.gzip.decompress_into),
    "zstd": _into(cramjam.zstd.decompress_into),
    "brotli": _into(cramjam.brotli.decompress_into),
    "lz4": _into(lambda data, out: cramjam.lz4.decompress_block_into(data, out, output_len=len(out))),
}
_FAULTS = (cramjam.DecompressionError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, EOFError, IndexError, KeyError)


def name_in_zip(entry: zipfile.ZipInfo, encoding: str | None = None) -> str:
    """A member's name. Many programs write UTF-8 without its flag, or put it into the field Unicode Path."""
    if entry.flag_bits & 0x800:
        return entry.filename
    stored = entry.orig_filename.encode("cp437")
    if (at := entry.extra.find(b"\1" + zlib.crc32(stored).to_bytes(4, "little"))) >= 4:
        return entry.extra[at + 5 : at + int.from_bytes(entry.extra[at - 2 : at], "little")].decode()
    with contextlib.suppress(UnicodeDecodeError):
        return stored.decode()
    return stored.decode(encoding or "cp437")


class _Kept:
    """What one process keeps between reads: the latest blocks, a few open readers, and places in gzip files."""

    def __init__(self) -> None:
        self.gzip = GzipStreams()
        self.reading = threading.Lock()  # For the open readers, which have a position.
        # Both take a key, and a function that makes the value if it is not kept. A huge block is kept alone.
        self.block = _remembering(LRUCache(_CACHE_BYTES, lambda block: min(len(block), _CACHE_BYTES)))
        self.reader = _remembering(LRUCache(_OPEN_FILES))


def _remembering(cache: "LRUCache[Hashable, Any]") -> Callable[[Hashable, Callable[[], Any]], Any]:
    return cached(cache, lambda key, make: key, threading.Lock())(lambda key, make: make())


@functools.lru_cache(maxsize=1)
def _kept(process: int) -> _Kept:
    return _Kept()


def _unpacked(holder: Holder, location: Location, packing: Packing, version: Hashable) -> bytes:
    kept, (codec, stored, unpacked, skip) = _kept(os.getpid()), packing
    read_part = functools.partial(holder.read_part, location.container)
    if codec == "deflate" and location.length < unpacked:
        return kept.gzip.read((version, location.offset), read_part, skip, location.length, location.offset)
    if codec in BLOCK_CODECS:

        def unpack() -> Any:
            return BLOCK_CODECS[codec](read_part(location.offset, stored), unpacked)

        block = kept.block((version, location.offset, stored), unpack) if location.is_slow() else unpack()
        return bytes(memoryview(block)[skip : skip + location.length])
    if codec == "targz":
        return kept.gzip.read(version, read_part, location.offset, location.length)

    def file() -> IO[bytes]:
        return io.BufferedReader(files.PartsFile(read_part, location.container_size), 2**18)

    def piece(start: int) -> Any:
        with kept.reading:
            stream = kept.reader(version, lambda: _STREAM_READERS[codec](file()))
            stream.seek(start)
            return stream.read(_PIECE)

    if codec in _STREAM_READERS:  # They can only go back by starting again, so the latest pieces are kept.
        first, skip = divmod(location.offset, _PIECE)
        starts = range(first * _PIECE, location.offset + location.length, _PIECE)
        pieces = [kept.block((version, start), functools.partial(piece, start)) for start in starts]
        return b"".join(pieces)[skip : skip + location.length]
    with kept.reading:
        if codec == "zip":
            archive = kept.reader(version, lambda: zipfile.ZipFile(file()))
            return read_exactly(archive.open(archive.infolist()[location.offset]), location.length, ZIP_STEP)
        rows = kept.reader((version, location.offset, stored), lambda: _ParquetRows(file(), location.offset, stored))
        return bytes(rows.value(skip))


class _ParquetRows:
    """One column of one row group, read forwards by pyarrow. It serves values that no page holds whole."""

    def __init__(self, file: IO[bytes], group: int, column: int) -> None:
        self._file = optional_module("pyarrow.parquet", extra="parquet").ParquetFile(file, buffer_size=2**20)
        self._group, self._path = group, self._file.schema.column(column).path
        self._rewind()

    def _rewind(self) -> None:
        self._batches = self._file.iter_batches(_ROWS_AT_ONCE, [self._group], [self._path], use_threads=False)
        self._first, self._values = 0, list[Any]()

    def value(self, row: int) -> Any:
        if row < self._first:
            self._rewind()
        while row >= self._first + len(self._values):
            if (batch := next(self._batches, None)) is None:
                raise EOFError("the row group has too few rows")
            self._first, self._values = self._first + len(self._values), batch.column(0).to_pylist()
        cell = self._values[row - self._first]
        return (cell["bytes"] if isinstance(cell, dict) else cell) or b""


class MemberSource(Source):
    """A member has its own size, and the time of its container, which `holder` reads. Every read checks
    the container's size and the image's checksum, so a changed container cannot give a wrong image."""

    def __init__(self, holder: Holder) -> None:
        self._holder = holder

    def stat(self, name: str, opened: IO[bytes] | None = None) -> tuple[int, float]:
        location = location_of(name)
        return location.length, self._container_time(location)

    def read(self, name: str, *, size: int = -1) -> bytes:
        location = location_of(name)
        changed = 0 if is_remote(name) else self._container_time(location)  # The checksum spares that request.
        largest = location.length if location.packing is None else max(location.length, *location.packing[1:3])
        if largest > _SMALL:
            within_limit("MAX_MEMBER_BYTES", largest, "bytes in one part of a container")
        if checksum(data := self._bytes_at(location, changed)) != location.checksum:
            raise ImageChangedError("is no longer at the place in its container that the index says")
        return data

    def open(self, name: str) -> IO[bytes]:
        """A long file is checked once in each process. From then on, a page costs only the parts that it needs."""
        location = location_of(name)
        if (version := (location, self._container_time(location))) in _checked:
            return io.BufferedReader(files.PartsFile(functools.partial(self._read_part, location), location.length))
        data = self.read(name)
        if len(data) > _SMALL and (location.packing or Packing("")).codec not in ("zip", "rows"):
            _checked.add(version)
        return io.BytesIO(data)

    def _read_part(self, whole: Location, offset: int, length: int) -> bytes:
        part = whole._replace(length=length)
        if part.packing and part.packing.codec in BLOCK_CODECS:
            part, offset = part._replace(packing=part.packing._replace(skip=part.packing.skip + offset)), 0
        return self._bytes_at(part._replace(offset=part.offset + offset), self._container_time(part))

    def _bytes_at(self, location: Location, changed: float) -> bytes:
        if location.packing is None:
            return self._holder.read_part(location.container, location.offset, location.length)
        try:  # With the time in the version, nothing is kept from an earlier container.
            return _unpacked(self._holder, location, location.packing, (*location[:2], changed))
        except _FAULTS as error:
            raise ImageChangedError(f"can no longer be unpacked from its container ({error})") from None

    def _container_time(self, location: Location) -> float:
        """A remote container is asked once, and not for each of its images."""
        size, changed = _remote_stats.get(location[:2]) or self._holder.stat(location.container)
        if size != (stated := location.container_size):
            raise ImageChangedError(f"lies in a container of {size:,} bytes, but the index says {stated:,}")
        if is_remote(location.container):
            _remote_stats[location[:2]] = size, changed
        return changed


def forget_remote_containers() -> None:
    """Forget the sizes and times of remote containers, so that they are asked for again."""
    _remote_stats.clear()
    _kept.cache_clear()
