"""Memory that is shared with worker processes.

On Linux it is one anonymous file that workers inherit: it needs no /dev/shm, only the pages in use count, and
the kernel frees it however the processes end. Elsewhere it is `multiprocessing.shared_memory`.
"""

import contextlib
import ctypes
import mmap
import os
import sys
import weakref
from multiprocessing import shared_memory
from typing import Any, NamedTuple, cast

from keras_buckets.errors import WorkerError

_CLOSE_ON_EXEC = 1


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


def _anonymous_file() -> int | None:
    """`None` on other systems, with an old C library, or in a sandbox that forbids it."""
    if sys.platform != "linux":
        return None
    with contextlib.suppress(AttributeError, OSError):
        if hasattr(os, "memfd_create"):
            return os.memfd_create("keras_buckets")
        # Pythons that were built for old systems, as conda's and uv's are, lack the function; the C library has it.
        descriptor: int = ctypes.CDLL(None).memfd_create(b"keras_buckets", _CLOSE_ON_EXEC)
        return descriptor if descriptor >= 0 else None
    return None


class Arena:
    """Hands out shared blocks. Views of them stay valid after `close`."""

    def __init__(self) -> None:
        self.descriptors: list[int] = []
        self._named: dict[Handle, _Named] = {}
        self._end = 0
        if (descriptor := _anonymous_file()) is not None:
            self.descriptors.append(descriptor)
        self.close = weakref.finalize(self, _release, os.getpid(), self.descriptors, self._named)

    def allocate(self, size: int) -> tuple[Handle, memoryview]:
        try:
            return self._allocate(size)
        except OSError as error:
            raise WorkerError(
                f"The system refused {size / 1e6:,.1f} MB of shared memory: {error.strerror}. It counts against the "
                "limits on file size (ulimit -f) and address space (ulimit -v). Raise those, lower max_queue_size or "
                "cache, or pass use_multiprocessing=False."
            ) from error

    def _allocate(self, size: int) -> tuple[Handle, memoryview]:
        if not self.descriptors:
            block = _Named(create=True, size=size)
            handle = Handle(block.name, 0, size)
            self._named[handle] = block
            return handle, cast(memoryview, block.buf)[:size]
        handle = Handle(self.descriptors[0], self._end, size)
        self._end += -(-size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        os.ftruncate(self.descriptors[0], self._end)
        return handle, attach(handle)

    def free(self, handle: Handle, view: Any) -> None:
        """Give back a block that nobody uses any more."""
        if handle in self._named:
            self.abandon(handle)
        elif sys.platform == "linux":
            with contextlib.suppress(OSError):  # gVisor lacks this; the pages then stay until the arena closes.
                view.obj.madvise(mmap.MADV_REMOVE)

    def abandon(self, handle: Handle) -> None:
        """Give up a block that another process may still read. Its contents stay as they are."""
        if handle in self._named:
            self._named.pop(handle).unlink()


def attach(handle: Handle) -> memoryview:
    if isinstance(handle.place, int):
        return memoryview(mmap.mmap(handle.place, handle.size, offset=handle.offset))
    return cast(memoryview, _Named(handle.place).buf)[: handle.size]
