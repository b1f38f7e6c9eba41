"""PDF documents, through pdfium. It is not thread-safe, so one thread of a process is in it at a time."""

import atexit
import contextlib
import functools
import io
import os
import threading
from collections.abc import Hashable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from keras_buckets import files
from keras_buckets.errors import ImageChangedError, ImageError, optional_module, within_limit
from keras_buckets.formats.base import no_such_page

# pdfium keeps all that it has read of a document, so the open ones are limited in number and in bytes read.
_MOST_OPEN, _MOST_BYTES = 64, 128 * 2**20

_lock = threading.Lock()
_open: dict[Hashable, "Document"] = {}  # The least recently used comes first.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Document:
    """An open PDF. `opened` gives one."""

    def __init__(self, size: int) -> None:
        self.pdfium = optional_module("pypdfium2", extra="pdf")
        self._readers, self.bytes_read = [files.PartsFile(self._read_part, size) for _ in range(2)], 0
        self._file: Any = None  # It is lent for each use, so that no handle stays open.
        self._fault: BaseException | None = None
        self._pages: Any = None
        self._objects: Any = None

    @property
    def pages(self) -> Any:
        """The document in pdfium."""
        if self._pages is None:
            self._pages = self.pdfium.PdfDocument(self._readers[0])
            self._pages.init_forms()  # Without it, the fields of a filled-in form stay blank.
        return self._pages

    @property
    def objects(self) -> Any:
        """The document in pikepdf, which shows the dictionaries that pdfium hides; `None` if it cannot open it."""
        if self._objects is None:
            pikepdf = optional_module("pikepdf", extra="pdf")
            try:
                stream = io.BufferedReader(self._readers[1], 4096)
                self._objects = [pikepdf.open(stream, attempt_recovery=False, inherit_page_attributes=False)]
            except (pikepdf.PdfError, pikepdf.PasswordError):
                self._objects = [None]
        return self._objects[0]

    def _read_part(self, offset: int, length: int) -> bytes:
        """The libraries would take a failed read for a damaged object and draw the page without it, so it is kept."""
        try:
            self._file.seek(offset)
            if len(data := bytes(self._file.read(length))) < length:
                raise OSError("a read gave fewer bytes than the file has")
        except BaseException as error:
            self._fault, data = self._fault or error, b""
        self.bytes_read += len(data)
        return data

    @contextlib.contextmanager
    def reading(self, file: IO[bytes]) -> Iterator[None]:
        """Lend `file` to the libraries, and afterwards raise any fault that reading it met."""
        self._file = file
        try:
            yield
        except self.pdfium.PdfiumError as error:
            raise ImageError(f"the PDF cannot be read: {error}") from None
        finally:
            self._file = None
            if self._fault:
                raise self._fault

    def close(self) -> None:
        if self._pages is not None:
            self._pages.close()
        if self._objects and self._objects[0] is not None:
            self._objects[0].close()

    @contextlib.contextmanager
    def page(self, number: int, size: tuple[int, int]) -> Iterator[Any]:
        """One of pdfium's pages, which must have the aspect of `size`, its (height, width) in the index."""
        height, width = size
        within_limit("MAX_PIXELS", height * width, "pixels")
        if number >= len(self.pages):
            raise no_such_page(number)
        with contextlib.closing(self.pages[number]) as page:
            across, down = page.get_size()
            if abs(height * across - width * down) > across + down:
                raise ImageChangedError(f"is {across:g}x{down:g} points, but the index says {width}x{height} pixels")
            yield page

    def render(self, page: Any, size: tuple[int, int], *, grey: bool) -> NDArray[np.uint8]:
        """A page on white, at (height, width), in grey or RGB."""
        height, width = size
        raw = self.pdfium.raw
        layout = raw.FPDFBitmap_Gray if grey else raw.FPDFBitmap_BGR
        bitmap = self.pdfium.PdfBitmap.new_native(width, height, layout, rev_byteorder=not grey)
        with contextlib.closing(bitmap):
            bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
            flags = raw.FPDF_ANNOT | (0 if grey else raw.FPDF_REVERSE_BYTE_ORDER)
            raw.FPDF_RenderPageBitmap(bitmap, page, 0, 0, width, height, 0, flags)
            if self.pages.formenv:
                raw.FPDF_FFLDraw(self.pages.formenv, bitmap, page, 0, 0, width, height, 0, flags)
            return np.array(bitmap.to_numpy(), dtype=np.uint8).reshape(height, width, -1)


@contextlib.contextmanager
def opened(file: IO[bytes], version: Hashable | None = None) -> Iterator[Document]:
    """The document in `file`. Opening takes time for every page, so a document with a `version`, which must change
    whenever the file does, stays open for the next call."""
    with _lock:
        document = _open.pop(version, None) or Document(file.seek(0, 2))
        try:
            with document.reading(file):
                yield document
                keep = version is not None and len(document.pages) > 1
        except BaseException:
            document.close()
            raise
        if not keep:
            document.close()
            return
        _open[version] = document
        _close_at_exit()
        while len(_open) > _MOST_OPEN or sum(each.bytes_read for each in _open.values()) > _MOST_BYTES:
            _open.pop(next(iter(_open))).close()


@functools.cache
def _close_at_exit() -> None:
    """Close all documents at exit, before pdfium's own handler runs and complains that they are open."""

    @atexit.register
    def close_all() -> None:
        with _lock:
            while _open:
                _open.popitem()[1].close()
