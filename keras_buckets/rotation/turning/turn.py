"""One page's turn, and what it changes in pixels and in metadata."""

import contextlib
import io
import re
import struct
from typing import Any, NamedTuple

import cv2
import imagecodecs
import numpy as np

from keras_buckets.formats.exif import EXIF, ORIENTATION, THUMBNAIL, THUMBNAIL_LENGTH, Directories
from keras_buckets.pixels.geometry import orient

Turned = tuple[bytes, str]  # A file, and what the report must say of it.
ENCODED_AGAIN = "encoded again with its own JPEG tables"
MADE_LOSSLESS = "stored without loss, and so larger, since its own settings cannot be known"
RETAGGED = "only its orientation tag was changed"
ANIMATION = "it is an animation"
_CLOCKWISE = (1, 6, 3, 8), (2, 7, 4, 5)  # Each EXIF orientation is a quarter turn further than the one before it.
_ACROSS_AND_DOWN = (256, 257), (282, 283), (286, 287), (40962, 40963), (41486, 41487)  # Tags of sizes and resolutions.
_XMP_PAIRS = b"ImageWidth ImageLength XResolution YResolution PixelXDimension PixelYDimension".split()
_XMP_PARTNERS = {name: _XMP_PAIRS[place ^ 1] for place, name in enumerate(_XMP_PAIRS)}


class Turn(NamedTuple):
    """Either the pixels are turned clockwise by `angle`, or the page gets a new `orientation` tag."""

    angle: int
    orientation: int = 0

    @classmethod
    def of(cls, orientation: int, angle: int, *, by_tag: bool = False) -> "Turn":
        """A page that already relies on its tag is turned by that, which cannot cost anything."""
        if not angle or (orientation == 1 and not by_tag):
            return cls(angle)
        cycle = _CLOCKWISE[orientation not in _CLOCKWISE[0]]
        return cls(0, cycle[(cycle.index(orientation) + angle // 90) % 4])

    @property
    def note(self) -> str:
        return RETAGGED if self.orientation else ""

    def pair(self, across: Any, down: Any) -> tuple[Any, Any]:
        return (down, across) if self.angle % 180 else (across, down)

    def swap(self, data: bytearray, at: int, size: int) -> None:
        """Exchange two neighbouring fields of `size` bytes, if the turn is a quarter."""
        data[at : at + 2 * size] = b"".join(self.pair(data[at : at + size], data[at + size : at + 2 * size]))

    def pixels(self, values: np.ndarray) -> np.ndarray:
        """Turn an array of (height, width) or of (height, width, channels)."""
        numbers = np.atleast_3d(values.view(np.uint8) if values.dtype == bool else values)
        result = orient(numbers, _CLOCKWISE[0][self.angle // 90])
        return result.view(values.dtype).reshape(*result.shape[:2], *values.shape[2:])

    def xmp(self, text: bytes) -> bytes:
        if self.orientation:
            return re.sub(rb"""(tiff:Orientation(?:=["']|>))\d""", rb"\g<1>%d" % self.orientation, text)
        names = rb"(?<=tiff:|exif:)(%b)" % b"|".join(_XMP_PAIRS)
        return re.sub(names, lambda name: self.pair(name[0], _XMP_PARTNERS[name[0]])[0], text)

    def directory(self, directories: Directories, offset: int) -> None:
        """Change a directory of a TIFF file or of an EXIF block in place, and the EXIF directory under it."""
        for each in (offset, *filter(None, [directories.read(offset)[0].get(EXIF)])):
            entries = directories.entries(each)
            for across, down in _ACROSS_AND_DOWN if self.angle % 180 else ():
                if across in entries and down in entries:
                    directories.put(each, {across: entries[down], down: entries[across]})
            if self.orientation and ORIENTATION in entries:
                directories.put(each, {ORIENTATION: self.orientation})

    def exif(self, block: bytes) -> bytes:
        """An EXIF block, with its thumbnail turned too. Whatever is damaged in it stays as it is."""
        file = io.BytesIO(body := block.removeprefix(b"Exif\0\0"))
        with contextlib.suppress(struct.error, KeyError, cv2.error, AttributeError):
            self.directory(directories := Directories(file), directories.first)
            if second := directories.read(directories.first)[2]:
                self.directory(directories, second)
                start, length = map(directories.read(second)[0].__getitem__, (THUMBNAIL, THUMBNAIL_LENGTH))
                if self.angle:
                    small: Any = cv2.imdecode(np.frombuffer(body[start : start + length], np.uint8), cv2.IMREAD_COLOR)
                    data = cv2.imencode(".jpg", self.pixels(small), [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
                    start = start if len(data) <= length or start + length >= len(body) else len(body)
                    directories.put(second, {THUMBNAIL: start, THUMBNAIL_LENGTH: len(data)})
                    file.seek(start)
                    file.write(data)
        return block[: len(block) - len(body)] + file.getvalue()


def packed(samples: np.ndarray, bits: int) -> np.ndarray:
    """Rows of samples that have only so many `bits`, as rows of bytes."""
    rows = np.ascontiguousarray(samples).reshape(len(samples), -1)
    if bits == 1:
        return np.packbits(rows, axis=1)
    return np.frombuffer(imagecodecs.packints_encode(rows, bits, runlen=rows.shape[1]), np.uint8).reshape(len(rows), -1)
