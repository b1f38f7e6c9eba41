"""PDF pages, through pdfium. It is not thread-safe, so one thread of a process is in it at a time."""

import contextlib
import threading
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from keras_buckets.checks import optional_module, within_limit
from keras_buckets.errors import ImageChangedError, ImageError

_POINTS_PER_INCH = 72
_lock = threading.Lock()


@contextlib.contextmanager
def _document(file: IO[bytes]) -> Iterator[tuple[Any, Any]]:
    with _lock:
        pdfium = optional_module("pypdfium2", extra="pdf")
        file.seek(0)
        try:
            with contextlib.closing(pdfium.PdfDocument(file)) as document:
                yield pdfium, document
        except pdfium.PdfiumError as error:
            raise ImageError(f"the PDF cannot be read: {error}") from None


def page_sizes(file: IO[bytes], *, dpi: float) -> list[tuple[int, int]]:
    """Each page's (height, width) in pixels, as displayed."""
    with _document(file) as (_, document):
        within_limit("MAX_PAGES", len(document), "pages")
        points = [document.get_page_size(number) for number in range(len(document))]
    scale = dpi / _POINTS_PER_INCH
    return [(max(round(height * scale), 1), max(round(width * scale), 1)) for width, height in points]


def render(file: IO[bytes], number: int, size: tuple[int, int]) -> NDArray[np.uint8]:
    """One page in RGB on white. The size in the index, (height, width), is what sets the resolution."""
    height, width = size
    within_limit("MAX_PIXELS", height * width, "pixels")
    with _document(file) as (pdfium, document):
        if number >= len(document):
            raise ImageChangedError(f"has no page {number} (pages count from 0)")
        document.init_forms()  # Without it, the fields of a filled-in form stay blank.
        page = document[number]
        across, down = page.get_size()
        if abs(height * across - width * down) > across + down:
            raise ImageChangedError(f"is {across:g}x{down:g} points, but the index says {width}x{height} pixels")
        raw = pdfium.raw
        bitmap = pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR, rev_byteorder=True)
        with contextlib.closing(bitmap):
            bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
            arguments = (bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER)
            raw.FPDF_RenderPageBitmap(*arguments)
            if document.formenv:
                raw.FPDF_FFLDraw(document.formenv, *arguments)
            return np.array(bitmap.to_numpy(), dtype=np.uint8)
