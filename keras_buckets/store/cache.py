"""A row's pixels from a cache, a pack or the file; and the cache, in which images that come first stay for good.

Shuffled epochs visit every image once, so evicting can only lose: a cache of 30% of the data gets 30% hits.
The parent gives each image a place, and the worker that decodes it writes there, so processes need no lock.
"""

import io
import mmap
import os
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_buckets import files
from keras_buckets.arrays import Array, IntArray
from keras_buckets.machine import address_limit, free_memory
from keras_buckets.pixels.decode import FILE, RAW, WANTED, Decoder, ImageRef, as_image_error
from keras_buckets.shared_memory import Arena, Handle, attach
from keras_buckets.sources.locations import is_member, location_of
from keras_buckets.store import codec
from keras_buckets.store.pack import Pack

Kept = tuple[int, int, int, int]  # A row, and its image's codec, length and stamp in the cache.
_SHARE, _MOST_SHRINKING, _SECONDS_BETWEEN_LOOKS = 0.25, 8, 0.1
_automatic: "weakref.WeakSet[Cache]" = weakref.WeakSet()


class ImageReader:
    """Serves one task, and lists what it has `kept` in the cache. `given` holds the files that a client has sent."""

    def __init__(
        self, decoder: Decoder, store: "Store | None" = None, given: Mapping[str, bytes] | None = None
    ) -> None:
        self.decoder, self._store, self.given, self.kept = decoder, store, given or {}, list[Kept]()

    def image(self, ref: ImageRef, out: Array | None = None) -> Array:
        """The image at its stored size. It may or may not be written to `out`, which must be contiguous."""
        store, options = self._store, self.decoder.options
        cache = store if isinstance(store, CacheMemory) and ref.codec != FILE else None
        stamp = ref.checksum if cache is None else cache.stamp(ref)
        if ref.codec > FILE and store is not None and stamp == ref.checksum:
            shape = ref.out_height, ref.out_width, options.channels
            if cache is not None and ref.codec == RAW:
                return np.ndarray(shape, options.dtype, cache.data, ref.offset)
            store.read(ref, out := np.empty(shape, options.dtype) if out is None else out)
            return out
        if ref.name in self.given:
            with as_image_error(ref.name):
                return self.decoder.finished(self.decoder.decode(io.BytesIO(self.given[ref.name]), ref, out=out), ref)
        pixels = self.decoder.read(ref, out)
        if cache is not None and ref.codec == WANTED:
            self.kept.append((ref.row, *cache.write(ref, pixels), stamp))
        return pixels


@dataclass
class CacheMemory:
    """The workers' side of a cache. One that the user asked for still serves a file that has been deleted."""

    handle: Handle
    compresses: bool
    is_automatic: bool

    def __post_init__(self) -> None:
        self.open(is_private=False)

    def open(self, *, is_private: bool) -> None:
        """Threads need no shared memory, and private memory is quicker to get, since it comes in huge pages."""
        self._writable = np.empty(self.handle.size, np.uint8) if is_private else np.asarray(attach(self.handle))
        self.data, self.is_private = self._writable.data.toreadonly(), is_private

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheMemory, (self.handle, self.compresses, self.is_automatic)

    def stamp(self, ref: ImageRef) -> int:
        """A number that changes with a local file. Asking a server would take as long as reading the file."""
        if files.is_url(ref.name):
            return 0
        try:
            status = os.stat(location_of(ref.name).container if is_member(ref.name) else ref.name)
        except OSError:
            return 0 if self.is_automatic else ref.checksum
        return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    def read(self, ref: ImageRef, out: Array) -> None:
        codec.decode(ref.codec, self.data[ref.offset : ref.offset + ref.length], out)

    def write(self, ref: ImageRef, pixels: Array) -> tuple[int, int]:
        """Return the codec and the length. Writing to the file spares the faults and the zeroing of new pages."""
        kind, data = codec.encode(pixels) if self.compresses else (RAW, np.ascontiguousarray(pixels).data.cast("B"))
        file = None if self.is_private else self.handle.place
        if not isinstance(file, int) or os.pwrite(file, data, ref.offset) < len(data):
            self._writable[ref.offset : ref.offset + len(data)] = np.frombuffer(data, np.uint8)
        return kind, len(data)


Store = CacheMemory | Pack


class Cache:
    """The parent's side. Without a `budget`, the caches of all `ranks` of the machine share a part of its free memory.
    Each image's place has the length of its pixels, its `sizes`, but pages that compression leaves out cost nothing."""

    def __init__(self, sizes: IntArray, budget: int | None, ranks: int) -> None:
        self._sizes, self._budget, self._ranks = sizes, budget, int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        self.stored, self.arena = np.zeros((len(sizes), 4), np.int64), Arena()  # Codec, offset, length and stamp.
        self.used = self.held = self._end = self._taken = 0
        self._room, total = self.room(), int(sizes.sum())
        size = min(total, self._room * (_MOST_SHRINKING if self.arena.descriptors and not address_limit() else 1))
        self.fits, self._looked = total <= self._room, time.monotonic()
        self.memory = CacheMemory(self.arena.allocate(max(size, 1))[0], bool(budget) or not self.fits, not budget)
        _automatic.update([] if budget else [self])

    def room(self) -> int:
        """The bytes that it may still take. They are negative if others have left too little."""
        if self._budget is not None:
            return self._budget - self._taken
        taken = sum(cache._taken for cache in _automatic)
        return int(_SHARE * (free_memory() / self._ranks + taken)) - taken

    def is_crowded(self) -> bool:
        """Whether the program has come to need this memory. The system is asked a few times a second."""
        if time.monotonic() > self._looked + _SECONDS_BETWEEN_LOOKS:
            self._room, self._looked = self.room(), time.monotonic()
        return self._taken > 0 and self._room < -sum(cache._taken for cache in _automatic) / 2

    def make_room_for(self, images: IntArray) -> None:
        """Have the workers keep those of these images that fit."""
        for image in np.unique(new).tolist() if len(new := images[self.stored[images, 0] == FILE]) else ():
            if (size := self._sizes.item(image)) <= min(self._room, self.memory.handle.size - self._end):
                # In this order, Ctrl-C between two lines wastes some room but never lets two images share it.
                start, self._end = self._end, self._end + size
                self._taken, self._room = self._taken + size, self._room - size
                self.stored[image] = WANTED, start, 0, 0

    def note(self, image: int, kind: int, length: int, stamp: int) -> None:
        if self.stored.item(image, 0) == WANTED:
            spared = max(self._sizes.item(image) - length - mmap.PAGESIZE, 0)
            self._taken, self._room = self._taken - spared, self._room + spared
            self.stored[image] = kind, self.stored[image, 1], length, stamp
            self.used, self.held = self.used + length, self.held + 1
