"""How a cache or a pack stores one image. It uses LZ4 if that saves enough, and otherwise the bare pixels."""

import contextlib
import functools
import hashlib
import os
from typing import Any

import cramjam
import numpy as np
import xxhash

from keras_buckets.arrays import Array
from keras_buckets.pixels.decode import LZ4, RAW

_WORTHWHILE = 0.85
_ACCELERATION = 8  # This gives fewer and longer matches. Scans then take 7% more bytes, and a fifth less time to read.


def checksum(data: Any) -> int:
    """XXH3, as a signed 64-bit integer."""
    return int.from_bytes(xxhash.xxh3_64_digest(data), "big", signed=True)


def encode(pixels: Array) -> tuple[int, bytes]:
    raw = np.ascontiguousarray(pixels).reshape(-1).view(np.uint8)
    if raw.size < 2**30:  # An LZ4 block holds under 2 GB.
        packed = cramjam.lz4.compress_block(raw, mode="fast", acceleration=_ACCELERATION, store_size=False)
        if len(packed) < _WORTHWHILE * raw.size:
            return LZ4, bytes(packed)
    return RAW, raw.tobytes()


def decode(codec: int, data: Any, out: Array) -> None:
    """Fill the contiguous `out`. Raises `ValueError` unless the data fills it exactly."""
    flat = out.reshape(-1).view(np.uint8)
    if codec == RAW and len(data) == flat.size:
        flat[:] = data
        return
    with contextlib.suppress(cramjam.DecompressionError):
        if codec == LZ4 and cramjam.lz4.decompress_block_into(data, flat, output_len=flat.size) == flat.size:
            return
    raise ValueError("the stored bytes do not decode to the image's size")


def file_checksum(name: str) -> int:
    status = os.stat(name)
    return _file_checksum(name, (status.st_size, status.st_mtime))


@functools.lru_cache(maxsize=8)  # The pages of one file come in a row.
def _file_checksum(name: str, version: tuple[int, float]) -> int:
    with open(name, "rb", buffering=0) as file:
        return int.from_bytes(hashlib.file_digest(file, xxhash.xxh3_64).digest(), "big", signed=True)
