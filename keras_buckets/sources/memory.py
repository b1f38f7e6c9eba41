"""Images in memory. Those of one table lie end to end in a block, which serves as their container.

Their names keep the block alive, so it lasts as long as any table that lists one of them. A large block is shared
memory, which worker processes map when they start.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from keras_buckets import files
from keras_buckets.shared_memory import Arena, Handle, attach
from keras_buckets.sources.locations import Location, checksum

_SHARED_FROM = 2**20  # A smaller block is copied to each worker, and needs no file descriptor.
_blocks: "weakref.WeakValueDictionary[str, Block]" = weakref.WeakValueDictionary()
_pickling = threading.local()


class Block:
    """Bytes that never change. `name` is derived from them, so equal blocks are stored only once."""

    def __init__(self, name: str, view: memoryview, handle: Handle | None = None, arena: Arena | None = None) -> None:
        self.name, self.view, self._handle, self.arena = name, view, handle, arena
        _blocks[name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.arena is not None and getattr(_pickling, "for_workers", False):
            return _attached, (self.name, self._handle)
        return _block_of, (self.name, [bytes(self.view)])


def _attached(name: str, handle: Handle) -> Block:
    return _blocks.get(name) or Block(name, attach(handle))


def _block_of(name: str, parts: Sequence[Any]) -> Block:
    if (known := _blocks.get(name)) is not None:
        return known
    size = sum(map(len, parts))
    if size < _SHARED_FROM:
        return Block(name, memoryview(b"".join(parts)))
    arena, end = Arena(), 0
    handle, view = arena.allocate(size)
    for part in parts:
        view[end : end + len(part)] = part
        end += len(part)
    return Block(name, view, handle, arena)


class HeldName(str):
    """The name of an image in a block. Its pickle includes the block, unless it is for a worker, which has that."""

    __slots__ = ("block",)
    block: Block

    def __reduce__(self) -> tuple[Any, ...]:
        for_workers = getattr(_pickling, "for_workers", False)
        return (str, (str(self),)) if for_workers else (_held_name, (str(self), self.block))

    def __deepcopy__(self, memo: Any) -> "HeldName":
        return self


def _held_name(name: str, block: Block) -> HeldName:
    held = HeldName(name)
    held.block = block
    return held


def hold(images: Sequence[tuple[str, Sequence[Any]]]) -> list[HeldName]:
    """Copy images into one block, and name them. Each comes as its own name and the parts of its bytes."""
    places, end, digest = [], 0, xxhash.xxh3_128()
    for _, parts in images:
        data = b"".join(parts)
        places.append((end, len(data), checksum(data)))
        digest.update(data)
        end += len(data)
    block = _block_of(files.HELD + digest.hexdigest()[:24], [part for _, parts in images for part in parts])
    pairs = zip(images, places, strict=True)
    names = (Location(block.name, end, *location).name(member) for (member, _), location in pairs)
    return [_held_name(name, block) for name in names]


def living_blocks() -> list[Block]:
    return list(_blocks.values())


@contextlib.contextmanager
def pickling_for_workers() -> Iterator[None]:
    """Within this, pickles are for processes that inherit the descriptors of `living_blocks`."""
    _pickling.for_workers = True
    try:
        yield
    finally:
        _pickling.for_workers = False


class Blocks:
    """The `Holder` of all blocks."""

    def stat(self, name: str) -> tuple[int, float]:
        return len(self._view(name)), 0.0

    def read_part(self, name: str, offset: int, length: int) -> bytes:
        return bytes(self._view(name)[offset : offset + length])

    def _view(self, name: str) -> memoryview:
        if (block := _blocks.get(name)) is None:
            raise OSError("it was held in memory, and is gone. Keep the table that build_index gave for it")
        return block.view
