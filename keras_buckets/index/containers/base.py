"""What every reader of a container works with."""

import io
import re
from typing import IO, Any

from keras_buckets import files
from keras_buckets.errors import within_limit
from keras_buckets.formats.registry import START_BYTES, suffix_for
from keras_buckets.index.scan import Scanner, ScanOptions, Scans
from keras_buckets.sources import storage_for
from keras_buckets.sources.locations import Location, Packing, checksum

Row = dict[str, Any]  # An image's name under `filename`, and what the container says about it.
_BUFFER, _REMOTE_BUFFER = 2**16, 2**22


class Container:
    """One container while it is being indexed.

    Attributes:
        x_col: The user's name for the column, feature or ending that holds the images, or `None`.
        scanned: What the header of each image says, under the image's name.
        declared: For some columns, the classes that the container declares.
        sidecars: The names of its text files, which may be annotations.
        notes: Warnings, each as its text and an item. Those of all containers are given together.
    """

    def __init__(self, name: str, x_col: str | None, options: ScanOptions) -> None:
        self.name, self.x_col, self._storage = name, x_col, storage_for(name, options.storage_options)
        self.options, self.size, self._mtime = options, 0, 0.0
        self.rows, self.declared, self.sidecars = list[Row](), dict[str, list[Any]](), list[str]()
        self.scanned: Scans = {}
        self.notes: list[tuple[str, str]] = []
        self._scanner = Scanner(options, {})

    def open(self) -> IO[bytes]:
        self.size, self._mtime = self._storage.stat(self.name)
        buffer = _REMOTE_BUFFER if files.is_url(self.name) else _BUFFER
        return io.BufferedReader(files.PartsFile(self.read_part, self.size), buffer)

    def read_part(self, offset: int, length: int) -> bytes:
        length = min(length, self.size - offset)
        return self._storage.read_part(self.name, offset, length) if offset < self.size else b""

    def name_for(self, member: str, data: bytes, offset: int, packing: Packing | None) -> str:
        return Location(self.name, self.size, offset, len(data), checksum(data), packing).name(member)

    def add(self, member: str, data: bytes, offset: int, packing: Packing | None = None) -> str:
        """Read the header of an image that lies at this place, and give it its name."""
        member = plain_path(member)
        if (usual := suffix_for(data[:START_BYTES])) == ".npy" or not files.suffix(member):
            member = member.removesuffix(usual) + usual
        name = self.name_for(member, data, offset, packing)
        self.scanned[name] = self._scanner.scan_bytes(name, data, self._mtime)
        return name

    def add_fault(self, where: str, error: Exception) -> str:
        """Make up a name for a missing image, so that its row is reported like that of an unreadable file."""
        name = f"{self.name}, {where}"
        self.scanned[name] = error
        return name


def plain_path(member: str) -> str:
    """A member's path with forward slashes. It can neither lead out of the container nor be taken for a URL."""
    parts = re.split(r"[/\\]", member.replace("::", "_"))
    return "/".join(part for part in parts if part not in ("", ".", "..")) or "unnamed"


def check_size(size: int, what: str) -> None:
    within_limit("MAX_MEMBER_BYTES", size, f"bytes in {what}")
