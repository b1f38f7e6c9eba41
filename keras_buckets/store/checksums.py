"""Checksums of image files, by which a pack recognises them."""

import functools
import os

import xxhash


def file_checksum(name: str) -> int:
    """The checksum of a local file's bytes."""
    status = os.stat(name)
    return _file_checksum(name, (status.st_size, status.st_mtime))


@functools.lru_cache(maxsize=8)  # The pages of one file come in a row.
def _file_checksum(name: str, version: tuple[int, float]) -> int:
    digest = xxhash.xxh3_64()
    with open(name, "rb", buffering=0) as file:
        while block := file.read(2**20):
            digest.update(block)
    return int.from_bytes(digest.digest(), "big", signed=True)
