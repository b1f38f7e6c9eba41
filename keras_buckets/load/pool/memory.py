"""Memory that worker processes can write into.

On Linux it is one anonymous file that workers inherit: it needs no /dev/shm, only the pages in use count, and
the kernel frees it however the processes end. Elsewhere it is `multiprocessing.shared_memory`.
"""

import contextlib
import mmap
import os
import sys
import weakref
from multiprocessing import shared_memory
from typing import Any, NamedTuple


class Handle(NamedTuple):
    """Where a block is: in an inherited file descriptor, or under a name."""

    place: int | str
    offset: int
    size: int


class _Named(shared_memory.SharedMemory):
    def __del__(self) -> None:
        """The mapping may live on in a batch that someone holds; it ends with that batch."""
        if getattr(self, "_fd", -1) >= 0:
            os.close(self._fd)  # type: ignore[attr-defined]


def _release(owner: int, descriptors: list[int], named: dict[Handle, _Named]) -> None:
    while descriptors:
        os.close(descriptors.pop())
    while named:
        block = named.popitem()[1]
        if os.getpid() == owner:
            with contextlib.suppress(FileNotFoundError):
                block.unlink()


class Arena:
    """Hands out shared blocks. Views of them stay valid after `close`."""

    def __init__(self) -> None:
        self.descriptors: list[int] = []
        self._named: dict[Handle, _Named] = {}
        self._end = 0
        if sys.platform == "linux":
            with contextlib.suppress(AttributeError, OSError):  # An old C library, or a sandbox.
                self.descriptors.append(os.memfd_create("keras_buckets"))
        self.close = weakref.finalize(self, _release, os.getpid(), self.descriptors, self._named)

    def allocate(self, size: int) -> tuple[Handle, memoryview]:
        """A new block of `size` bytes."""
        if not self.descriptors:
            block = _Named(create=True, size=size)
            handle = Handle(block.name, 0, size)
            self._named[handle] = block
            return handle, _view(block, size)
        handle = Handle(self.descriptors[0], self._end, size)
        self._end += -(-size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        os.ftruncate(self.descriptors[0], self._end)
        return handle, attach(handle)

    def free(self, handle: Handle, view: Any) -> None:
        """Give back a block that nobody uses any more."""
        if handle in self._named:
            self._named.pop(handle).unlink()
        elif sys.platform == "linux":
            view.obj.madvise(mmap.MADV_REMOVE)


def attach(handle: Handle) -> memoryview:
    """A block, from a worker."""
    if isinstance(handle.place, int):
        return memoryview(mmap.mmap(handle.place, handle.size, offset=handle.offset))
    return _view(_Named(handle.place), handle.size)


def _view(block: Any, size: int) -> memoryview:
    view: memoryview = block.buf[:size]
    return view
