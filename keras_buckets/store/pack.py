"""The pack file: its layout (see docs/limits-and-formats.md), and reading it."""

import io
import json
import mmap
import os
import posixpath
import struct
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_buckets import files
from keras_buckets.arrays import Array
from keras_buckets.errors import InputError, PackError, within_limit
from keras_buckets.options import PixelOptions
from keras_buckets.pixels.decode import LZ4, RAW, ImageRef
from keras_buckets.store import codec

MAGIC = b"KBPACK\r\n"
VERSION = 2  # Version 1 is the same without size rules and arrays.
# Magic, version, number of images, offset of the directory, size of the file, checksum of the directory.
HEADER = struct.Struct("<8sqqqqq")
_INTEGERS = "codec offset length checksum height width out_height out_width orientation page file_size file_checksum"
ENTRY = np.dtype([*((name, "<i8") for name in _INTEGERS.split()), ("file_mtime", "<f8")])
REBUILD = "Build it again: keras-buckets pack"


class Directory(NamedTuple):
    """What a pack holds. `folder` and `place` are its `folder_digests`, if it has them."""

    entries: NDArray[np.void]
    names: list[str]
    options: PixelOptions
    folder: int | None
    place: int | None

    def to_bytes(self) -> bytes:
        """The end of a pack: the entries, then the rest as JSON."""
        described = {"options": stored_options(self.options), "names": self.names, "folder": self.folder}
        return self.entries.tobytes() + json.dumps(described | {"place": self.place}).encode()


def stored_options(options: PixelOptions) -> dict[str, Any]:
    common = {"color_mode": options.color_mode, "max_side": options.max_side, "interpolation": options.filter}
    return common | {"dtype": options.dtype} | options.measures() | ({"round_down": True} if options.round_down else {})


def folder_digests(folder: str, pack: str) -> list[int]:
    """Of the folder that a pack's names are relative to, and of the way there from the pack. They show no path."""
    way = posixpath.relpath("/" + folder, "/" + files.own_path(os.path.dirname(pack)))
    return [codec.checksum(each.encode("utf-8", "surrogatepass")) for each in (folder, way)]


def local_pack_path(path: files.PathLike) -> str:
    name = files.absolute(path)
    if files.is_url(name):
        raise InputError(f"A pack is read in many small parts, so it must be a local file, not {name}.")
    return name


class Pack:
    """An open pack. Its directory is checked here, and each image whenever it is read.

    If a mapped file is cut short, the process dies without a message. So only worker processes map the pack, which
    saves a copy of each image, and their parent calls `check_unchanged` when one dies.
    """

    def __init__(self, path: str, expected_checksum: int | None = None) -> None:
        self.path = path
        self._map: memoryview | None = None
        self._seeking = threading.Lock()
        try:
            self._file = io.FileIO(path)
            weakref.finalize(self, self._file.close)
            start, self._size = self._file.read(HEADER.size), os.fstat(self._file.fileno()).st_size
            self._count, self._directory, self._checksum = self._check_header(start, self._size)
        except FileNotFoundError:
            if os.path.exists(path + ".partial"):
                raise PackError(f"The pack {path} is unfinished. Run keras-buckets pack again; it resumes.") from None
            raise PackError(f"There is no pack {path}. Build it: keras-buckets pack") from None
        except OSError as error:
            raise PackError(f"The pack {path} cannot be opened: {error.strerror}.") from error
        if expected_checksum not in (None, self._checksum):
            raise PackError(f"The pack {path} was replaced while in use. Make the sequence again.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Pack, (self.path, self._checksum)

    def map(self) -> None:
        """Read through a memory mapping from now on."""
        self.check_unchanged()
        self._map = memoryview(mmap.mmap(self._file.fileno(), self._size, access=mmap.ACCESS_READ))

    def check_unchanged(self) -> None:
        start = self._filled(np.empty(HEADER.size, np.uint8), 0).tobytes()
        if self._check_header(start, os.fstat(self._file.fileno()).st_size)[2] != self._checksum:
            raise self._damaged("it was overwritten while in use")

    def _damaged(self, how: str) -> PackError:
        return PackError(f"The pack {self.path} is damaged: {how}. {REBUILD}")

    def _check_header(self, start: bytes, size: int) -> tuple[int, int, int]:
        if not start.startswith(MAGIC):
            raise PackError(f"{self.path} is not a pack, or its start is damaged. {REBUILD}")
        if len(start) < HEADER.size:
            raise self._damaged("it is cut short")
        _, version, count, directory, declared, checksum = HEADER.unpack(start)
        if version not in (1, VERSION):
            problem = f"The pack {self.path} has format version {version}, but this keras_buckets reads 1 and 2."
            raise PackError(f"{problem} Upgrade the package, or build the pack again.")
        if not declared:
            raise PackError(f"The pack {self.path} is unfinished. Run keras-buckets pack again; it resumes.")
        if declared != size:
            raise self._damaged(f"it has {size:,} bytes of {declared:,}")
        if count < 1 or directory < HEADER.size or directory + count * ENTRY.itemsize > size:
            raise self._damaged("its header points outside the file")
        return count, directory, checksum

    def directory(self) -> Directory:
        data = self._filled(np.empty(self._size - self._directory, np.uint8), self._directory)
        if codec.checksum(data) != self._checksum:
            raise self._damaged("the checksum of its directory is wrong")
        entries = np.frombuffer(data, ENTRY, self._count)
        try:
            described = json.loads(data[entries.nbytes :].tobytes())
            options, names = PixelOptions(**described["options"]), described["names"]
            if not isinstance(names, list) or len(names) != len(entries) or set(map(type, names)) != {str}:
                raise ValueError("wrong names")
        except (ValueError, KeyError, TypeError, RecursionError):
            raise self._damaged("its description cannot be read") from None
        ends = entries["offset"].astype(np.float64) + entries["length"]
        inside = (entries["offset"] >= HEADER.size) & (entries["length"] > 0) & (ends <= self._directory)
        if not (inside & np.isin(entries["codec"], (RAW, LZ4))).all():
            raise self._damaged("an entry points outside the file, or has an unknown codec")
        pixels = (entries["out_height"].astype(np.float64) * entries["out_width"]).max()
        try:
            within_limit("MAX_PIXELS", int(pixels), f"pixels in an image of the pack {self.path}")
        except InputError as error:
            raise PackError(str(error)) from None
        return Directory(entries, names, options, described.get("folder"), described.get("place"))

    def _filled(self, buffer: Array, offset: int) -> Array:
        done = 0
        while done < len(buffer):
            if hasattr(os, "preadv"):
                count = os.preadv(self._file.fileno(), [buffer.data[done:]], offset + done)
            else:
                with self._seeking:
                    self._file.seek(offset + done)
                    count = self._file.readinto(buffer.data[done:]) or 0
            if not count:
                raise self._damaged("it was cut short or overwritten while in use")
            done += count
        return buffer

    def read(self, ref: ImageRef, out: Array) -> None:
        bare = ref.codec == RAW and ref.length == out.nbytes
        data: Any
        if bare:
            data = self._filled(out.reshape(-1).view(np.uint8), ref.offset)
        elif self._map is not None:
            data = self._map[ref.offset : ref.offset + ref.length]
        else:
            data = self._filled(np.empty(ref.length, np.uint8), ref.offset)
        if codec.checksum(data) != ref.checksum:
            raise self._damaged(f"the checksum of {ref} is wrong")
        if bare:
            return
        try:
            codec.decode(ref.codec, data, out)
        except ValueError as error:
            raise self._damaged(f"{ref}: {error}") from None
