"""Files that the operating system opens."""

import glob
import io
import os
from typing import IO, cast

from keras_buckets import files
from keras_buckets.errors import InputError
from keras_buckets.sources.base import Storage, is_hidden_or_system_file

_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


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
