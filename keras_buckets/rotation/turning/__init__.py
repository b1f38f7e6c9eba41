"""Turning the pages of a file, and nothing else in it. Only the pixels and what describes their layout are replaced."""

import io
import itertools
from collections.abc import Iterator

import cv2
import numpy as np

from keras_buckets.arrays import oriented_size
from keras_buckets.errors import ImageError
from keras_buckets.formats.base import Request
from keras_buckets.formats.registry import START_BYTES, identify, read_headers
from keras_buckets.options import PixelOptions
from keras_buckets.pixels.geometry import orient
from keras_buckets.rotation.turning import documents, jpeg, rasters
from keras_buckets.rotation.turning.turn import ENCODED_AGAIN, Turn

_ONE_PAGE = {"JPEG": jpeg.turned, "JPEG2000": rasters.jpeg_2000, "HEIF": rasters.heif, "AVIF": rasters.heif}
_ONE_PAGE |= {"PNG": rasters.png, "WEBP": rasters.webp, "GIF": rasters.gif, "BMP": rasters.bmp, "PPM": rasters.pnm}
_ONE_PAGE |= {"NPY": rasters.npy}
_COMPARED_DPI, _COMPARED_SIDE = 50, 400


def turned(data: bytes, angles: list[int]) -> tuple[bytes, list[str]]:
    """The file with each page turned clockwise by its angle, and what the report must say of each page."""
    kind = identify(data[:START_BYTES]).name
    if kind == "PDF":
        return documents.pdf(data, angles)
    headers = read_headers(io.BytesIO(data), dpi=_COMPARED_DPI)
    turns = [Turn.of(header.orientation, angle) for header, angle in zip(headers, angles, strict=True)]
    if kind == "TIFF":
        return documents.tiff(data, turns)
    data, note = _ONE_PAGE[kind](data, Turn(angles[0]) if kind in ("HEIF", "AVIF") else turns[0])
    return data, [note]


def _pages(data: bytes) -> Iterator[np.ndarray]:
    """Each page as the package reads it, in its own channels and depth."""
    kind, version = identify(data[:START_BYTES]), lambda: (len(data), hash(data))
    for number, header in enumerate(read_headers(file := io.BytesIO(data), dpi=_COMPARED_DPI)):
        size, options = oriented_size(header.size, header.orientation), PixelOptions(color_mode="rgba", dtype="uint16")
        request = Request(number, size, 0, size, options, version)
        pixels = kind.values(file, header) if kind.name == "NPY" else kind.read(file, data, request).pixels
        yield orient(pixels, header.orientation)


def _nearly_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two pictures differ, once they are shrunk, by much less than the first varies."""
    size = [-(-side // max(max(first.shape) // _COMPARED_SIDE, 2)) for side in first.shape[1::-1]]
    one, other = (cv2.resize(each, size, interpolation=cv2.INTER_AREA).astype(np.float32) for each in (first, second))
    return bool(np.abs(one - other).mean() <= 0.3 * np.abs(one - one.mean((0, 1))).mean() + 1)


def compare(original: bytes, copy: bytes, angles: list[int], notes: list[str]) -> None:
    """Raise unless `copy` shows the turned `original`. JPEG and PDF give slightly other pixels when they are turned."""
    rounds = identify(original[:START_BYTES]).name in ("JPEG", "PDF", "HEIF", "AVIF")
    for before, after, angle, note in itertools.zip_longest(_pages(original), _pages(copy), angles, notes):
        wanted, exact = Turn(angle).pixels(before), not (angle and (rounds or note == ENCODED_AGAIN))
        if np.shape(after) != wanted.shape or not (np.array_equal if exact else _nearly_equal)(wanted, after):
            raise ImageError("the turned copy did not show the same picture")
