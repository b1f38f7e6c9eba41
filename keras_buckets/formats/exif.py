"""The directories of tags in a TIFF file, which an EXIF block has too."""

import contextlib
import io
import struct
from typing import IO

SUBFILE_TYPE, WIDTH, HEIGHT, PHOTOMETRIC, ORIENTATION = 254, 256, 257, 262, 274
_X_RESOLUTION, _Y_RESOLUTION, SUB_DIRECTORIES = 282, 283, 330
_WANTED = {SUBFILE_TYPE, WIDTH, HEIGHT, PHOTOMETRIC, ORIENTATION, _X_RESOLUTION, _Y_RESOLUTION, SUB_DIRECTORIES}
EXIF, THUMBNAIL, THUMBNAIL_LENGTH = 34665, 513, 514
_COMPRESSION = 259
_WANTED |= {_COMPRESSION, EXIF, THUMBNAIL, THUMBNAIL_LENGTH}
_RATIONAL = 5
_INTEGER_TYPES = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i", 13: "I", 16: "Q", 18: "Q"}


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

    def read(self, offset: int) -> tuple[dict[int, int], float, int]:
        """The integer tags that matter here, the aspect of a pixel, and the offset of the next directory.
        Resolutions are often wrong, so they count only in a fax, and only if they differ by a factor of 1.1 to 8."""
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
        is_fax = tags.get(_COMPRESSION) in (2, 3, 4) or any(195 < each < 210 for each in (across, down))
        ratio = across / down if min(across, down) > 0 else 1
        return tags, ratio if is_fax and 1.1 < max(ratio, 1 / ratio) <= 8 else 1, next_offset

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


def orientation_in(tags: dict[int, int]) -> int:
    value = tags.get(ORIENTATION, 0)
    return value if 1 <= value <= 8 else 0


def exif_orientation(block: bytes) -> int:
    """The orientation in an EXIF block, or 0. A damaged block has none, as in every viewer."""
    try:
        directories = Directories(io.BytesIO(block.removeprefix(b"Exif\0\0")))
        return orientation_in(directories.read(directories.first)[0])
    except struct.error:
        return 0
