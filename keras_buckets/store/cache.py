"""A row's pixels from a cache, a pack or the file; and the cache, in which images that come first stay for good.

Shuffled epochs visit every image once, so evicting can only lose: a cache of 30% of the data gets 30% hits.
Workers offer what they decode, and the parent alone writes, so there is no lock between processes.
"""

import io
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from keras_buckets.arrays import Array
from keras_buckets.pixels.decode import Decoder, as_image_error
from keras_buckets.pixels.image_ref import FILE, WANTED, ImageRef
from keras_buckets.shared_memory import Arena, Handle, attach
from keras_buckets.store import codec

Offer = tuple[int, int, bytes]  # A row, and its image's codec and bytes, for the cache.
_REFUSALS = 64


class Store(Protocol):
    """Decoded images in a cache or pack."""

    def read(self, ref: ImageRef, out: Array) -> None:
        """Fill the contiguous `out` with the image."""


class ImageReader:
    """Serves one task, and collects `offers` for the cache. `given` holds the files that a client has sent."""

    def __init__(self, decoder: Decoder, store: Store | None = None, given: Mapping[str, bytes] | None = None) -> None:
        self.decoder, self._store, self.given = decoder, store, given or {}
        self.offers: list[Offer] = []

    def image(self, ref: ImageRef, out: Array | None = None) -> Array:
        """The image at its stored size. It may or may not be written to `out`, which must be contiguous."""
        if ref.codec > FILE and self._store is not None:
            if out is None:
                options = self.decoder.options
                out = np.empty((ref.out_height, ref.out_width, options.channels), options.dtype)
            self._store.read(ref, out)
            return out
        if ref.name in self.given:
            with as_image_error(ref.name):
                return self.decoder.finished(self.decoder.decode(io.BytesIO(self.given[ref.name]), ref, out=out), ref)
        pixels = self.decoder.read(ref, out)
        if ref.codec == WANTED:
            self.offers.append((ref.row, *codec.encode(pixels)))
        return pixels


class CacheReader:
    """The workers' side."""

    def __init__(self, handle: Handle, view: memoryview | None = None) -> None:
        self._handle = handle
        self.data = np.frombuffer(attach(handle) if view is None else view, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheReader, (self._handle,)

    def read(self, ref: ImageRef, out: Array) -> None:
        codec.decode(ref.codec, self.data[ref.offset : ref.offset + ref.length], out)


class Cache:
    """The parent's side. `stored` holds each image's codec, offset and length."""

    def __init__(self, budget: int, images: int, raw_bytes: int) -> None:
        self.arena = Arena()
        self.reader = CacheReader(*self.arena.allocate(min(budget, raw_bytes)))
        self.stored = np.zeros((images, 3), np.int64)
        self.stored[:, 0] = WANTED
        self.used = self.held = self._refused = 0

    def offer(self, image: int, kind: int, data: bytes) -> None:
        """Store an image if there is room. After several have not fitted, the workers are told to offer no more."""
        if self.stored[image, 0] != WANTED:
            return
        if self.used + len(data) <= len(self.reader.data):
            # In this order, Ctrl-C between two lines wastes some room but never lets two images share it.
            start, self.used, self._refused = self.used, self.used + len(data), 0
            self.reader.data[start : self.used] = np.frombuffer(data, np.uint8)
            self.stored[image] = kind, start, len(data)
            self.held += 1
            return
        self.stored[image, 0] = FILE
        self._refused += 1
        if self._refused >= _REFUSALS:
            self.stored[self.stored[:, 0] == WANTED, 0] = FILE
