"""Decoded images in shared memory: first come, kept for good.

Shuffled epochs visit every image once, so evicting can only lose: a cache of 30% of the data gets 30% hits.
Workers offer what they decode, and the parent alone writes, so there is no lock between processes.
"""

import re
from typing import Any

import numpy as np

from keras_buckets.checks import whole_number
from keras_buckets.errors import InputError
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.image_ref import FILE, WANTED, ImageRef
from keras_buckets.shared_memory import Arena, Handle, attach
from keras_buckets.store import codec

_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)b?|b)\s*", re.IGNORECASE)
_REFUSALS = 64


def parse_budget(cache: int | str) -> int:
    """A size in bytes.

    >>> parse_budget("2GB"), parse_budget("1.5 KiB"), parse_budget(1000)
    (2000000000, 1536, 1000)
    """
    if not isinstance(cache, str | bool):
        return whole_number("cache", cache)
    match = _SIZE.fullmatch(str(cache))
    if match is None:
        raise InputError(f'cache must be a size such as "2GB" or "512MiB", or a number of bytes, not {cache!r}.')
    power = " kmgt".index((match[2] or " ").lower())
    return whole_number("cache", int(float(match[1]) * (1024 if match[3] else 1000) ** power))


class CacheReader:
    """The workers' side."""

    def __init__(self, handle: Handle, view: memoryview | None = None) -> None:
        self._handle = handle
        self.data = np.frombuffer(attach(handle) if view is None else view, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheReader, (self._handle,)

    def read(self, ref: ImageRef, out: Pixels) -> None:
        codec.decode(ref.codec, self.data[ref.offset : ref.offset + ref.length], out)


class Cache:
    """The parent's side. `places` holds each image's codec, offset and length."""

    def __init__(self, budget: int, images: int, raw_bytes: int) -> None:
        self.arena = Arena()
        self.reader = CacheReader(*self.arena.allocate(min(budget, raw_bytes)))
        self.places = np.zeros((images, 3), np.int64)
        self.places[:, 0] = WANTED
        self.used = self.held = self._refused = 0

    def offer(self, image: int, kind: int, data: bytes) -> None:
        """Store an image if there is room. After several have not fitted, the workers are told to offer no more."""
        if self.places[image, 0] != WANTED:
            return
        if self.used + len(data) <= len(self.reader.data):
            # In this order, Ctrl-C between two lines wastes some room but never lets two images share it.
            start, self.used, self._refused = self.used, self.used + len(data), 0
            self.reader.data[start : self.used] = np.frombuffer(data, np.uint8)
            self.places[image] = kind, start, len(data)
            self.held += 1
            return
        self.places[image, 0] = FILE
        self._refused += 1
        if self._refused >= _REFUSALS:
            self.places[self.places[:, 0] == WANTED, 0] = FILE
