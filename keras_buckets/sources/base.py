"""What every source of files offers."""

from collections.abc import Callable
from typing import IO, Protocol, TypeVar

from keras_buckets.errors import ImageError

_T = TypeVar("_T")
# Operating systems, network drives, and the writers of Parquet data sets leave these behind.
_SYSTEM_FILES = {*"thumbs.db desktop.ini __macosx $recycle.bin lost+found".split(), "system volume information"}
_SYSTEM_FILES |= {*"@eadir #recycle #snapshot @recycle @recently-snapshot @__thumb".split()}
_SYSTEM_FILES |= {*"_metadata _common_metadata _success _temporary".split()}


class Source(Protocol):
    """Reads the files of one kind of storage. Names are absolute, and a missing file is a `FileNotFoundError`.
    A source is cheap to make and can be pickled. Several threads may use it at once."""

    def stat(self, name: str, opened: IO[bytes] | None = None) -> tuple[int, float]:
        """The byte count, and the time of the last change or 0. A file that is `opened` may save a request."""

    def read(self, name: str, *, size: int = -1) -> bytes:
        """The whole file. `size` is a hint that need not be right."""

    def open(self, name: str) -> IO[bytes]:
        """The file, for reading small parts here and there."""

    def retrying(self, action: Callable[[], _T]) -> _T:
        """Run `action`, which reads from a file that `open` gave. If it fails for a temporary reason, run it again."""
        return action()


class Storage(Source, Protocol):
    """A source that has folders, and that can be written to. It opens any connection once in each process."""

    def is_folder(self, name: str) -> bool:
        """Whether `name` is a folder, or a prefix in an object store."""

    def names(self, folder: str) -> list[str]:
        """List the files under `folder` as relative names with forward slashes, without hidden and system files."""

    def entries(self, folder: str) -> list[str]:
        """The names of the files and folders that lie directly in `folder`."""

    def glob(self, pattern: str) -> list[str]:
        """The absolute names of the files that match, in any order."""

    def read_part(self, name: str, offset: int, length: int) -> bytes:
        """Some bytes of a file. There are fewer if the file ends before them."""

    def write(self, name: str, data: bytes) -> None:
        """Write a file that appears only once it is whole."""


def is_hidden_or_system_file(part: str) -> bool:
    """Whether a file or folder of this name is hidden, or holds nothing of the user's."""
    return part.startswith(".") or part.lower() in _SYSTEM_FILES


def read_exactly(file: IO[bytes], length: int, block: int = 16 * 2**20) -> bytes:
    """The next `length` bytes. They are read in blocks, so a length that the file does not have allocates little."""
    parts: list[bytes] = []
    while length > 0:
        if not (part := file.read(min(length, block))):
            raise ImageError("it is cut short")
        parts.append(part)
        length -= len(part)
    return b"".join(parts)
