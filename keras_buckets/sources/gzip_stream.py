"""Reading from the middle of gzip files, by going on from remembered states of the decompressor."""

import bisect
import collections
import threading
import zlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

_Reader = Callable[[int, int], bytes]
_GZIP = 16 + zlib.MAX_WBITS
_MOST_POINTS = 1024  # Each remembered state takes about 50 KB.
_READ, _FED, _SKIPPED = 2**18, 2**13, 2**18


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
