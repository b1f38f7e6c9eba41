"""The name of an image inside a container, which says where its bytes lie.

It reads like a path through the container: `shards/000.tar!215040.1536.3934.9f3ab2c1/cats/a.png`. So an index stores
it, moves it and takes it apart as it does any other path.
"""

import re
from typing import Any, NamedTuple

import xxhash

from keras_buckets import files
from keras_buckets.errors import listing, warn

_LOCATION = re.compile(r"!(\d+)\.(\d+)\.(\d+)\.([0-9a-f]{8})(?:\.([a-z0-9]+)\.(\d+)\.(\d+)\.(\d+))?[/\\]", re.ASCII)
# The codecs under which an image cannot be reached without unpacking much of what comes before it.
STREAMS = ("targz", "tarbz2", "tarxz", "rows")
_SAMPLE = 200
_LARGE_BLOCK, _WASTEFUL = 2**20, 8


class Packing(NamedTuple):
    """How an image is compressed: `stored` bytes unpack to `unpacked` bytes, and the image begins `skip` into those."""

    codec: str
    stored: int = 0
    unpacked: int = 0
    skip: int = 0


class Location(NamedTuple):
    """An image of `length` bytes at `offset` in a container. For a `packing`, see `members.py`."""

    container: str
    container_size: int
    offset: int
    length: int
    checksum: str
    packing: Packing | None = None

    def name(self, member: str) -> str:
        """The image's name, which ends in `member`, its path within the container."""
        before, inner, after = files.split_chain(self.container)
        numbers = ".".join(map(str, (*self[1:5], *(self.packing or ()))))
        return f"{before}{inner}!{numbers}/{member}{after}"

    def is_slow(self) -> bool:
        """Whether reading the image alone unpacks far more than the image."""
        codec, _, unpacked, _ = self.packing or Packing("")
        return codec in STREAMS or unpacked > max(_LARGE_BLOCK, _WASTEFUL * self.length)


def checksum(data: bytes | memoryview) -> str:
    """Eight hexadecimal digits, by which an image is recognised when it is read.
    XXH3 is faster, but it uses AVX-512, after which some Intel processors take a third longer to decode the image."""
    return xxhash.xxh64_hexdigest(data)[:8]


def is_member(name: str) -> bool:
    return "!" in name and _LOCATION.search(name) is not None


def location_of(name: str) -> Location:
    """The place that a member's name states."""
    found = _found(name)
    size, offset, length, digits, codec, stored, unpacked, skip = found.groups()
    packing = Packing(codec, int(stored), int(unpacked), int(skip)) if codec else None
    container = name[: found.start()] + files.split_chain(name)[2]
    return Location(container, int(size), int(offset), int(length), digits, packing)


def warn_if_slow(names: Any) -> None:
    """Warn if many of an array of names are those of images that cannot be read cheaply. A sample of them decides."""
    sample = [name for name in names[:: len(names) // _SAMPLE + 1] if is_member(name)]
    slow = [location.container for location in map(location_of, sample) if location.is_slow()]
    if len(slow) * 10 > min(len(names), _SAMPLE):
        warn(
            f"These containers are compressed in large pieces, so reading their images in random order is slow:"
            f"{listing(list(dict.fromkeys(slow)))}\nA pack is the cure: run keras-buckets pack or build_pack once, and "
            "pass the result as pack=."
        )


def member_of(name: str) -> str:
    path = files.own_path(name)
    return path[_found(path).end() :]


def _found(name: str) -> re.Match[str]:
    found = _LOCATION.search(name)
    if found is None:
        raise FileNotFoundError(name)
    return found
