"""TIFF directories: the pages of a TIFF file, and the orientation in an EXIF block."""

import io
import struct
from typing import IO, Any, NamedTuple, cast

from keras_buckets.checks import limit, within_limit
from keras_buckets.errors import ImageError

_SUBFILE_TYPE, _WIDTH, _HEIGHT, _ORIENTATION = 254, 256, 257, 274
_THUMBNAIL_OR_MASK = 0b101
_INTEGER_TYPES = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i", 16: "Q"}


class Page(NamedTuple):
    """A page's stored size, its orientation, and where its directory lies in the file."""

    height: int
    width: int
    orientation: int
    offset: int


class _Directories:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = file.seek(0, 2)
        file.seek(0)
        start = file.read(16)
        self._order = "<" if start.startswith(b"II") else ">"
        big = b"+" in start[2:4]
        self._count = struct.Struct(self._order + ("Q" if big else "H"))
        self._entry = struct.Struct(self._order + ("HHQ8s" if big else "HHI4s"))
        self.pointer = struct.Struct(self._order + ("Q" if big else "I"))
        self.first: int = self.pointer.unpack_from(start, self.pointer.size)[0]

    def read(self, offset: int) -> tuple[dict[int, int], int]:
        """The integer tags up to the orientation, and the offset of the next directory."""
        self._file.seek(min(offset, self._size))
        (count,) = self._count.unpack(self._file.read(self._count.size))
        entries = self._file.read(min(count, 0xFFFF) * self._entry.size)
        tags = {
            tag: struct.unpack_from(self._order + _INTEGER_TYPES[kind], value)[0]
            for tag, kind, _, value in self._entry.iter_unpack(entries)
            if tag <= _ORIENTATION and kind in _INTEGER_TYPES
        }
        following = self._file.read(self.pointer.size)
        return tags, self.pointer.unpack(following)[0] if len(following) == self.pointer.size else 0


def _orientation(tags: dict[int, int]) -> int:
    value = tags.get(_ORIENTATION, 0)
    return value if 1 <= value <= 8 else 0


def exif_orientation(block: bytes) -> int:
    """The orientation in an EXIF block, or 0. A damaged block has none, as in every viewer."""
    try:
        directories = _Directories(io.BytesIO(block))
        return _orientation(directories.read(directories.first)[0])
    except struct.error:
        return 0


def pages(file: IO[bytes], *, most: int | None = None) -> list[Page]:
    """The pages of a TIFF file, or the first `most`. Thumbnails and masks are not pages."""
    found: list[Page] = []
    lesser: list[Page] = []
    seen = {0}
    try:
        directories = _Directories(file)
        offset, allowed = directories.first, limit("MAX_PAGES")
        while offset not in seen and len(found) != most:
            if len(seen) > allowed:
                within_limit("MAX_PAGES", len(seen), "pages or more")
            seen.add(offset)
            tags, following = directories.read(offset)
            page = Page(tags.get(_HEIGHT, 0), tags.get(_WIDTH, 0), _orientation(tags) or 1, offset)
            (lesser if tags.get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK else found).append(page)
            offset = following
    except struct.error:
        raise ImageError("the TIFF file is cut short or damaged") from None
    if not found and not lesser:
        raise ImageError("the TIFF file has no page")
    return found or lesser[:1]


def from_page(file: IO[bytes], page: Page) -> IO[bytes]:
    """The file, seeming to begin at `page`. Pillow's `seek` would parse every page before it."""
    directories = _Directories(file)
    if directories.first == page.offset:
        return file
    file.seek(0)
    start = file.read(directories.pointer.size) + directories.pointer.pack(page.offset)
    return cast(IO[bytes], _WithStart(file, start))


class _WithStart(io.RawIOBase):
    def __init__(self, file: IO[bytes], start: bytes) -> None:
        self._file, self._start = file, start

    def readinto(self, buffer: Any) -> int:
        position = self._file.tell()
        data = self._file.read(len(buffer))
        patch = self._start[position : position + len(data)]
        buffer[: len(data)] = data
        buffer[: len(patch)] = patch
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def fileno(self) -> int:
        return self._file.fileno()  # libtiff then reads the one page, not the whole file.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
