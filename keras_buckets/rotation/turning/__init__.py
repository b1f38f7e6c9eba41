"""Turning the pages of a file, and nothing else in it. Only the pixels and what describes their layout are replaced."""

import io
import itertools
from collections.abc import Callable, Iterator

import cv2
import numpy as np

from keras_buckets.errors import ImageError
from keras_buckets.formats import npy, pdf, tiff
from keras_buckets.formats import others as other_formats
from keras_buckets.formats.headers import START_BYTES, HeaderReader, identify
from keras_buckets.pixels import jpeg as jpeg_pixels
from keras_buckets.pixels import png
from keras_buckets.pixels import tiff as tiff_pixels
from keras_buckets.pixels.geometry import orient
from keras_buckets.rotation.turning import boxes, documents, jpeg, rasters
from keras_buckets.rotation.turning.turn import ENCODED_AGAIN, Turn, Turned

_ONE_PAGE: dict[str, Callable[[bytes, Turn], Turned]] = {
    "JPEG": jpeg.turned,
    "PNG": rasters.png,
    "WEBP": rasters.webp,
    "GIF": rasters.gif,
    "BMP": rasters.bmp,
    "PPM": rasters.pnm,
    "NPY": rasters.npy,
    "JPEG2000": boxes.jpeg_2000,
    "HEIF": boxes.heif,
    "AVIF": boxes.heif,
}
_COMPARED_DPI, _COMPARED_SIDE = 50, 400


def turned(data: bytes, angles: list[int]) -> tuple[bytes, list[str]]:
    """The file with each page turned clockwise by its angle, and what the report must say of each page."""
    kind = identify(data[:START_BYTES])
    if kind == "PDF":
        return documents.pdf(data, angles)
    headers = HeaderReader().pages(io.BytesIO(data), dpi=_COMPARED_DPI)
    turns = [Turn.of(header.orientation, angle) for header, angle in zip(headers, angles, strict=True)]
    if kind == "TIFF":
        return documents.tiff(data, turns)
    data, note = _ONE_PAGE[kind](data, Turn(angles[0]) if kind in ("HEIF", "AVIF") else turns[0])
    return data, [note]


def _pages(data: bytes) -> Iterator[np.ndarray]:
    """Each page as the package reads it, in its own channels and depth."""
    kind, file = identify(data[:START_BYTES]), io.BytesIO(data)
    headers = HeaderReader().pages(file, dpi=_COMPARED_DPI)
    if kind == "PDF":
        for number, header in enumerate(headers):
            with pdf.opened(file, (len(data), hash(data))) as document, document.page(number, header[:2]) as page:
                rendered = document.render(page, header[:2], grey=True)
            yield rendered
    elif kind == "TIFF":
        for each in tiff.pages(file):
            yield orient(tiff_pixels.decode(tiff.from_page(file, each), each.header, "uint16"), each.header.orientation)
    elif kind == "JPEG":
        grey = headers[0].channels == 1
        yield orient(jpeg_pixels.decode(data, headers[0], grey=grey, reduction=1), headers[0].orientation)
    elif kind == "PNG":
        yield orient(png.decode(data, headers[0], "uint16", may_hold_gil=False), headers[0].orientation)
    else:
        stored = npy.values(data) if kind == "NPY" else other_formats.decode(file, kind, "uint16")
        yield orient(stored, headers[0].orientation)


def _nearly_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two pictures differ, once they are shrunk, by much less than the first varies."""
    size = [-(-side // max(max(first.shape) // _COMPARED_SIDE, 2)) for side in first.shape[1::-1]]
    one, other = (cv2.resize(each, size, interpolation=cv2.INTER_AREA).astype(np.float32) for each in (first, second))
    return bool(np.abs(one - other).mean() <= 0.3 * np.abs(one - one.mean((0, 1))).mean() + 1)


def compare(original: bytes, copy: bytes, angles: list[int], notes: list[str]) -> None:
    """Raise unless `copy` shows the turned `original`. JPEG and PDF give slightly other pixels when they are turned."""
    rounds = identify(original[:START_BYTES]) in ("JPEG", "PDF", "HEIF", "AVIF")
    for before, after, angle, note in itertools.zip_longest(_pages(original), _pages(copy), angles, notes):
        wanted, exact = Turn(angle).pixels(before), not (angle and (rounds or note == ENCODED_AGAIN))
        if np.shape(after) != wanted.shape or not (np.array_equal if exact else _nearly_equal)(wanted, after):
            raise ImageError("the turned copy did not show the same picture")
