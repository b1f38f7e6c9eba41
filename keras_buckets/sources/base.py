"""What every source of files offers."""

from collections.abc import Callable
from typing import IO, Protocol, TypeVar

from keras_buckets.files import StorageOptions

_T = TypeVar("_T")
_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"})


class Source(Protocol):
    """One kind of storage. Names are absolute, and a missing file is a `FileNotFoundError`.

    A source is cheap to make and can be pickled. It opens any connection once in each process.
    """

    def __init__(self, options: StorageOptions) -> None: ...

    @staticmethod
    def serves(name: str) -> bool:
        """Whether this kind of source opens `name`."""

    def is_folder(self, name: str) -> bool:
        """Whether `name` is a folder, or a prefix in an object store."""

    def names(self, folder: str) -> list[str]:
        """The files under `folder`, except litter, as relative names with forward slashes, in any order."""

    def stat(self, name: str, opened: IO[bytes] | None = None) -> tuple[int, float]:
        """The byte count and the time of the last change in seconds, which is 0 where no time is kept.

        If the caller has `opened` the file, that may save a request.
        """

    def read(self, name: str, *, size: int = -1) -> bytes:
        """The whole file. `size` is a hint that need not be right."""

    def open(self, name: str) -> IO[bytes]:
        """The file, for reading small parts here and there."""

    def write(self, name: str, data: bytes) -> None:
        """Write a file that appears only once it is whole."""

    def retrying(self, action: Callable[[], _T]) -> _T:
        """Run `action`, which reads from `open`. Run it again after a fault that may be temporary."""


def is_litter(part: str) -> bool:
    """Whether a file or folder of this name is hidden, or was left by an operating system."""
    return part.startswith(".") or part.lower() in _LITTER
