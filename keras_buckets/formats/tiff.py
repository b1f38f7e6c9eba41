"""TIFF directories: the pages of a TIFF file, and the orientation in an EXIF block."""

import contextlib
import io
import struct
from typing import IO, Any, NamedTuple, cast

from keras_buckets.checks import limit, within_limit
from keras_buckets.errors import ImageError
from keras_buckets.formats.header import Header, RawPhotoError, is_oblong

_SUBFILE_TYPE, _WIDTH, _HEIGHT, _PHOTOMETRIC, ORIENTATION = 254, 256, 257, 262, 274
_X_RESOLUTION, _Y_RESOLUTION, _SUB_DIRECTORIES = 282, 283, 330
_WANTED = {_SUBFILE_TYPE, _WIDTH, _HEIGHT, _PHOTOMETRIC, ORIENTATION, _X_RESOLUTION, _Y_RESOLUTION, _SUB_DIRECTORIES}
EXIF, THUMBNAIL, THUMBNAIL_LENGTH = 34665, 513, 514
_WANTED |= {EXIF, THUMBNAIL, THUMBNAIL_LENGTH}
_SENSOR_DATA = (32803, 34892)  # Values of the photometric tag.
_RATIONAL = 5
_RAW = "a camera's raw file, which holds no picture but a preview. Export it as TIFF, PNG or JPEG"
_THUMBNAIL_OR_MASK = 0b101
_INTEGER_TYPES = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i", 13: "I", 16: "Q", 18: "Q"}


class Page(NamedTuple):
    """A page's header, and where its directory lies in the file."""

    header: Header
    offset: int


class Directories:
    def __init__(self, file: IO[bytes], *, resolutions: bool = False) -> None:
        self._file, self._resolutions = file, resolutions
        self._size = file.seek(0, 2)
        file.seek(0)
        start = file.read(16)
        self._order = "<" if start.startswith(b"II") else ">"
        self.is_canon_raw = start[8:11] == b"CR\x02"
        big = b"+" in start[2:4]
        self._count = struct.Struct(self._order + ("Q" if big else "H"))
        self._entry = struct.Struct(self._order + ("HHQ8s" if big else "HHI4s"))
        self.pointer = struct.Struct(self._order + ("Q" if big else "I"))
        self.first: int = self.pointer.unpack_from(start, self.pointer.size)[0]

    def read(self, offset: int) -> tuple[dict[int, int], bool, int]:
        """The integer tags that matter here, whether the pixels are oblong, and the offset of the next directory."""
        self._file.seek(min(offset, self._size))
        (count,) = self._count.unpack(self._file.read(self._count.size))
        entries = self._file.read(min(count, 0xFFFF) * self._entry.size)
        following = self._file.read(self.pointer.size)
        tags, fractions = {}, {}
        for tag, kind, _, value in self._entry.iter_unpack(entries):
            if tag in _WANTED and kind in _INTEGER_TYPES:
                with contextlib.suppress(struct.error):  # The value's type is too wide for its field.
                    tags[tag] = struct.unpack_from(self._order + _INTEGER_TYPES[kind], value)[0]
            elif tag in _WANTED and kind == _RATIONAL and self._resolutions:
                fractions[tag] = self._fraction(value)
        across, down = ((tags | fractions).get(tag, 0) for tag in (_X_RESOLUTION, _Y_RESOLUTION))
        next_offset = self.pointer.unpack(following)[0] if len(following) == self.pointer.size else 0
        return tags, is_oblong(across, down), next_offset

    def entries(self, offset: int) -> dict[int, tuple[int, int, bytes]]:
        """The type, the count and the value or its place, for each tag of a directory."""
        self._file.seek(min(offset, self._size))
        entries = self._file.read(self._count.unpack(self._file.read(self._count.size))[0] % 2**16 * self._entry.size)
        return {tag: (kind, count, value) for tag, kind, count, value in self._entry.iter_unpack(entries)}

    def put(self, offset: int, changes: dict[int, tuple[int, int, bytes] | int]) -> None:
        """Replace entries of a directory, by other entries or by numbers."""
        entries = self.entries(offset)
        for tag, new in changes.items():
            kind = entries[tag][0]
            entry = (kind, 1, struct.pack(self._order + _INTEGER_TYPES[kind], new)) if isinstance(new, int) else new
            self._file.seek(offset + self._count.size + list(entries).index(tag) * self._entry.size)
            self._file.write(self._entry.pack(tag, *entry))

    def _fraction(self, value: bytes) -> float:
        """A rational, which BigTIFF holds in the entry and TIFF elsewhere. A broken one is 0."""
        if len(value) < 8:
            self._file.seek(min(self.pointer.unpack(value)[0], self._size))
            value = self._file.read(8).ljust(8, b"\0")
        numerator, denominator = struct.unpack(self._order + "II", value)
        return float(numerator / denominator) if denominator else 0


def _orientation(tags: dict[int, int]) -> int:
    value = tags.get(ORIENTATION, 0)
    return value if 1 <= value <= 8 else 0


def exif_orientation(block: bytes) -> int:
    """The orientation in an EXIF block, or 0. A damaged block has none, as in every viewer."""
    try:
        directories = Directories(io.BytesIO(block.removeprefix(b"Exif\0\0")))
        return _orientation(directories.read(directories.first)[0])
    except struct.error:
        return 0


def pages(file: IO[bytes], *, most: int | None = None) -> list[Page]:
    """The pages of a TIFF file, or the first `most`. Thumbnails and masks are not pages."""
    found: list[Page] = []
    lesser: list[Page] = []
    seen = {0}
    hidden = False  # Whether there are images in sub-directories.
    try:
        directories = Directories(file, resolutions=True)
        offset, allowed = directories.first, limit("MAX_PAGES")
        while offset not in seen and len(found) != most:
            if len(seen) > allowed:
                within_limit("MAX_PAGES", len(seen), "pages or more")
            seen.add(offset)
            tags, oblong, following = directories.read(offset)
            if directories.is_canon_raw or tags.get(_PHOTOMETRIC) in _SENSOR_DATA:
                raise RawPhotoError(_RAW)
            hidden |= _SUB_DIRECTORIES in tags
            page = Page(Header(tags.get(_HEIGHT, 0), tags.get(_WIDTH, 0), _orientation(tags) or 1, oblong), offset)
            (lesser if tags.get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK else found).append(page)
            offset = following
    except struct.error:
        raise ImageError("the TIFF file is cut short or damaged") from None
    if not found and not lesser:
        raise ImageError("the TIFF file has no page")
    if not found and hidden:
        raise RawPhotoError(_RAW)
    return found or lesser[:1]


def from_page(file: IO[bytes], page: Page) -> IO[bytes]:
    """Return a view of the file in which `page` is the first. A reader would otherwise parse all pages before it."""
    directories = Directories(file)
    if directories.first == page.offset:
        return file
    file.seek(0)
    start = file.read(directories.pointer.size) + directories.pointer.pack(page.offset)
    return cast(IO[bytes], _WithStart(file, start))


class _WithStart(io.RawIOBase):
    def __init__(self, file: IO[bytes], start: bytes) -> None:
        self._file, self._start = file, start

    def readinto(self, buffer: Any) -> int:
        buffer, position = memoryview(buffer).cast("B"), self._file.tell()
        data = self._file.read(len(buffer))
        patch = self._start[position : position + len(data)]
        buffer[: len(data)] = data
        buffer[: len(patch)] = patch
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def fileno(self) -> int:
        return self._file.fileno()  # Pillow then reads the one page, and not the whole file.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
