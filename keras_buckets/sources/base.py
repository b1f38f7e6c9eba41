"""What every source of files offers, and the one for files that the operating system opens."""

import glob
import io
import os
from typing import IO, Protocol, cast

from keras_buckets import files
from keras_buckets.errors import ImageError, InputError

# Operating systems, network drives, and the writers of Parquet data sets leave these behind.
_SYSTEM_FILES = {*"thumbs.db desktop.ini __macosx $recycle.bin lost+found".split(), "system volume information"}
_SYSTEM_FILES |= {*"@eadir #recycle #snapshot @recycle @recently-snapshot @__thumb".split()}
_SYSTEM_FILES |= {*"_metadata _common_metadata _success _temporary".split()}
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class Source(Protocol):
    """Reads the files of one kind of storage. Names are absolute, and a missing file is a `FileNotFoundError`.
    A source is cheap to make and can be pickled. Several threads may use it at once."""

    def stat(self, name: str, opened: IO[bytes] | None = None) -> tuple[int, float]:
        """The byte count, and the time of the last change or 0. A file that is `opened` may save a request."""

    def read(self, name: str, *, size: int = -1) -> bytes:
        """The whole file. `size` is a hint that need not be right."""

    def open(self, name: str) -> IO[bytes]:
        """The file, for reading small parts here and there."""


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


class LocalSource(Storage):
    def is_folder(self, name: str) -> bool:
        return os.path.isdir(name)

    def names(self, folder: str) -> list[str]:
        """Links are followed, except into a folder that the walk is already inside."""
        names: list[str] = []
        _collect(folder, "", frozenset(), names)
        return names

    def entries(self, folder: str) -> list[str]:
        return os.listdir(folder)

    def glob(self, pattern: str) -> list[str]:
        """The folders at the start of the pattern that exist are taken as they are, even with brackets in them."""
        root = os.path.dirname(pattern)
        while not os.path.isdir(root) and root != os.path.dirname(root):
            root = os.path.dirname(root)
        found = glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
        return [path for name in found if os.path.isfile(path := os.path.join(root, name))]

    def stat(self, name: str, opened: IO[bytes] | None = None) -> tuple[int, float]:
        status = os.stat(name) if opened is None else os.fstat(opened.fileno())
        return status.st_size, status.st_mtime

    def read(self, name: str, *, size: int = -1) -> bytes:
        """Read the whole file. If the hint `size` is right, that takes half as many system calls."""
        if size >= 0:
            descriptor = os.open(name, _READ_FLAGS)
            try:
                data = os.read(descriptor, size + 1)
            finally:
                os.close(descriptor)
            if len(data) == size:
                return data
        with open(name, "rb", buffering=0) as file:
            return file.readall()

    def read_part(self, name: str, offset: int, length: int) -> bytes:
        descriptor = os.open(name, _READ_FLAGS)
        try:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, length)
        finally:
            os.close(descriptor)

    def open(self, name: str) -> IO[bytes]:
        return cast(IO[bytes], io.FileIO(name))

    def write(self, name: str, data: bytes) -> None:
        files.write_bytes(name, data)


def _collect(folder: str, prefix: str, inside: frozenset[str], names: list[str]) -> None:
    real = os.path.realpath(folder)
    if any(os.path.join(outer, "").startswith(os.path.join(real, "")) for outer in inside):
        return
    try:
        entries = [entry for entry in os.scandir(folder) if not is_hidden_or_system_file(entry.name)]
    except OSError as error:
        raise InputError(f"The folder {folder} cannot be listed: {files.reason(error)}.") from error
    for entry in entries:
        try:
            is_folder, is_file = entry.is_dir(), entry.is_file()
        except OSError:  # The entry is a link that leads to itself.
            is_folder = is_file = False
        if is_folder:
            _collect(entry.path, f"{prefix}{entry.name}/", inside | {real}, names)
        elif is_file or entry.is_symlink():  # A broken link is reported; a pipe would block.
            names.append(prefix + entry.name)
