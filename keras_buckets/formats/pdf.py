"""PDF files. A page that is to be shrunk is rendered at the smaller size, or else its scan is decoded.

A page counts as a scan only if rendering it would show that image and nothing else. pdfium says what lies on the
page and where. It does not say how the image is coded or whether it is masked, so that comes from pikepdf.
"""

import atexit
import contextlib
import ctypes
import functools
import io
import os
import re
import threading
from collections.abc import Hashable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_buckets import files
from keras_buckets.errors import ImageChangedError, ImageError, limit, optional_module, within_limit
from keras_buckets.formats import tiff
from keras_buckets.formats.base import Decoded, Format, Header, Request, from_bits, from_flags, no_such_page
from keras_buckets.formats.jpeg import Jpeg

# pdfium keeps all that it has read of a document, so the open ones are limited in number and in bytes read.
_MOST_OPEN, _MOST_BYTES = 64, 128 * 2**20

_lock = threading.Lock()
_open: dict[Hashable, "Document"] = {}  # The least recently used comes first.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_FINE = 64  # pdfium gives positions in whole pixels, so they are asked for on a grid that is this many times finer.
_TOLERANCE = 0.25  # How far, in pixels of the result, an image's corner may lie from the page's.
# Where the image's top left and top right corners lie on the page, as (right, down), for each EXIF orientation.
_ORIENTATIONS = {(0, 0, 1, 0): 1, (1, 0, 0, 0): 2, (1, 1, 0, 1): 3, (0, 1, 1, 1): 4}
_ORIENTATIONS |= {(0, 0, 0, 1): 5, (1, 0, 1, 1): 6, (1, 1, 1, 0): 7, (0, 1, 0, 0): 8}
_HARMLESS_KEYS = {*"/Type /Subtype /Width /Height /ColorSpace /BitsPerComponent /Filter /DecodeParms /Decode".split()}
_HARMLESS_KEYS |= {*"/Length /Name /ImageMask /Interpolate /Intent /Metadata /StructParent".split()}
_CHANNELS = {"/DeviceGray": 1, "/DeviceRGB": 3}
_CODINGS = {"/CCITTFaxDecode": "group 4", "/DCTDecode": "jpeg", "/FlateDecode": "bare", None: "bare"}
_DEEPEST_TREE = 64
_POINTS_PER_INCH = 72
# PDF viewers allow up to a kilobyte before the header. A zip or tar archive that holds a PDF is not one itself,
# and nor is a text that mentions the header: a real one is followed by an object or a comment.
LATE_SIGNATURE = re.compile(rb"(?!PK\x03\x04|.{257}ustar).{1,1024}?%PDF-\d\.\d\s+(?:%|\d+ \d+ obj)", re.DOTALL)


class Document:
    def __init__(self, size: int) -> None:
        self.pdfium = optional_module("pypdfium2", extra="pdf")
        self._readers, self.bytes_read = [files.PartsFile(self._read_part, size) for _ in range(2)], 0
        self._file: Any = None  # It is lent for each use, so that no handle stays open.
        self._fault: BaseException | None = None
        self._pages: Any = None
        self._objects: Any = None

    @property
    def pages(self) -> Any:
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


class Scan(NamedTuple):
    """An image that fills its page. `data` is in the `coding` "group 4", "jpeg" or "bare".
    `inverted` means that a set bit, or a run that Group 4 calls black, is the opposite of what it is by default."""

    data: bytes
    coding: str
    height: int
    width: int
    channels: int
    bits: int
    inverted: bool
    orientation: int


def find(document: Document, page: Any, number: int, size: tuple[int, int]) -> Scan | None:
    """The image that is all of pdfium's `page`, or `None`. `size` is the (height, width) that is wanted."""
    raw = document.pdfium.raw
    image = _only_visible_image(raw, page)
    orientation = image and _orientation(raw, page, image, size)
    if not orientation or document.objects is None:
        return None
    pikepdf = optional_module("pikepdf", extra="pdf")
    try:
        entries = _image_dictionary(pikepdf, document.objects, number)
        scan = None if entries is None else _described(pikepdf, entries, orientation)
        if scan is None or int(entries["/Length"]) != raw.FPDFImageObj_GetImageDataRaw(image, None, 0):
            return None
    except (pikepdf.PdfError, LookupError, TypeError, ValueError, AttributeError):
        return None  # pdfium is more forgiving of a malformed page.
    within_pdfium = document.pdfium.PdfObject(image, page=page)
    if within_pdfium.get_px_size() != (scan.width, scan.height):
        return None
    return scan._replace(data=bytes(within_pdfium.get_data(decode_simple=True)))


def _only_visible_image(raw: Any, page: Any) -> Any:
    """The page's image, if all else on it is the invisible text that OCR adds."""
    if raw.FPDFPage_GetAnnotCount(page):
        return None
    image = None
    for number in range(raw.FPDFPage_CountObjects(page)):
        thing = raw.FPDFPage_GetObject(page, number)
        if raw.FPDFTextObj_GetTextRenderMode(thing) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            continue
        if image is not None or raw.FPDFPageObj_GetType(thing) != raw.FPDF_PAGEOBJ_IMAGE:
            return None
        image = thing
    if image is None or raw.FPDFPageObj_HasTransparency(image) or raw.FPDFPageObj_CountMarks(image) > 0:
        return None  # A mark can put the image in a layer that is switched off.
    return None if raw.FPDFClipPath_CountPaths(raw.FPDFPageObj_GetClipPath(image)) > 0 else image


def _orientation(raw: Any, page: Any, image: Any, size: tuple[int, int]) -> int | None:
    """How the image is turned on the page as displayed, if their corners meet."""
    height, width = size
    matrix, right, down = raw.FS_MATRIX(), ctypes.c_int(), ctypes.c_int()
    raw.FPDFPageObj_GetMatrix(image, matrix)
    corners = []
    for x, y in ((0, 1), (1, 1), (0, 0), (1, 0)):  # An image fills the unit square, with its top at y = 1.
        place = matrix.a * x + matrix.c * y + matrix.e, matrix.b * x + matrix.d * y + matrix.f
        raw.FPDF_PageToDevice(page, 0, 0, width * _FINE, height * _FINE, 0, *place, right, down)
        corner = round(right.value / _FINE / width), round(down.value / _FINE / height)
        if max(abs(right.value / _FINE - corner[0] * width), abs(down.value / _FINE - corner[1] * height)) > _TOLERANCE:
            return None
        corners.append(corner)
    if set(corners) != {(0, 0), (0, 1), (1, 0), (1, 1)}:
        return None
    return _ORIENTATIONS.get((*corners[0], *corners[1]))


def _image_dictionary(pikepdf: Any, objects: Any, number: int) -> Any:
    """The dictionary of the one image that a page draws. The tree is walked here, as `pages` would read all of it."""
    node = objects.Root.Pages
    resources = node.get("/Resources")
    for _ in range(_DEEPEST_TREE):
        if "/Kids" not in node:
            break
        kids = node.Kids
        if len(kids) == int(node.Count):
            node, number = kids[number], 0
        else:
            for node in kids:
                count = int(node.Count) if "/Kids" in node else 1
                if number < count:
                    break
                number -= count
        resources = node.get("/Resources", resources)
    drawn = pikepdf.parse_content_stream(node, "Do")
    if len(drawn) != 1 or any(name.startswith("/Default") for name in resources.get("/ColorSpace", {}).keys()):  # noqa: SIM118
        return None
    return resources.XObject[drawn[0].operands[0]].stream_dict


def _described(pikepdf: Any, entries: Any, orientation: int) -> Scan | None:
    """What the dictionary says, if it is a plain image in a coding that has a fast decoder."""

    def only(key: str) -> Any:
        value = entries.get(key)
        (value,) = value if isinstance(value, pikepdf.Array) else (value,)
        return value

    if set(entries.keys()) - _HARMLESS_KEYS or entries.get("/ImageMask", False):
        return None
    name, settings = only("/Filter"), only("/DecodeParms") or {}
    coding = _CODINGS[None if name is None else str(name)]
    height, width, bits = int(entries.Height), int(entries.Width), int(entries.BitsPerComponent)
    channels = _CHANNELS[str(only("/ColorSpace"))]
    levels = [float(value) for value in entries.get("/Decode", [0, 1] * channels)]
    inverted = levels == [1, 0] and bits == 1
    if (channels, bits) not in ((1, 1), (1, 8), (3, 8)) or not (inverted or levels == [0, 1] * channels):
        return None
    if coding == "jpeg" and (bits != 8 or "/ColorTransform" in settings):
        return None
    if coding == "group 4":
        plain = int(settings.get("/K", 0)) < 0 and not settings.get("/EncodedByteAlign", False)
        stated = int(settings.get("/Columns", 1728)), int(settings.get("/Rows", 0)) or height
        if not plain or stated != (width, height) or bits != 1:
            return None
        inverted ^= bool(settings.get("/BlackIs1", False))
    return Scan(b"", coding, height, width, channels, bits, inverted, orientation)


class Pdf(Format):
    name, signature, suffixes = "PDF", rb"\s*%PDF-", (".pdf",)

    def headers(self, file: IO[bytes], start: bytes, dpi: float) -> list[Header]:
        with opened(file) as document:
            within_limit("MAX_PAGES", len(document.pages), "pages")
            points = [document.pages.get_page_size(number)[::-1] for number in range(len(document.pages))]
        sizes = np.maximum(np.rint(np.multiply(points, dpi / _POINTS_PER_INCH)), 1).tolist()
        return [Header(int(height), int(width)).checked() for height, width in sizes]

    def read(self, file: IO[bytes], start: bytes, request: Request) -> Decoded:
        number, size, least, version = request.page, request.size, request.least, request.version and request.version()
        grey = request.options.channels == 1 and least != size  # pdfium's own grey differs a little from that of RGB.
        with opened(file, version) as document, document.page(number, size) as page:
            scan = None if least == size else find(document, page, number, least)
            if scan is None or scan.height * scan.width > limit("MAX_PIXELS"):
                return Decoded(document.render(page, least, grey=grey))
        with contextlib.suppress(ImageError):  # pdfium shows as much of a damaged image as it can.
            return _decoded(scan, request)._replace(orientation=scan.orientation)
        with opened(file, version) as document, document.page(number, size) as page:
            return Decoded(document.render(page, least, grey=grey))


def _decoded(scan: Scan, request: Request) -> Decoded:
    size = scan.height, scan.width
    if scan.coding == "group 4":
        return Decoded(from_flags(tiff.decode([scan.data], size, tiff.GROUP_4, {}), set_is_white=scan.inverted))
    if scan.coding == "jpeg":
        file, header = Jpeg().page(io.BytesIO(scan.data), scan.data, 0)
        if (header.size, header.channels, header.bits) != (size, scan.channels, 8):
            raise ImageError("the JPEG stream is not what its dictionary says")
        return Jpeg().decode(file, header._replace(orientation=scan.orientation), request._replace(out=None))
    row_bytes = -(-scan.width * scan.channels * scan.bits // 8)
    if len(scan.data) < scan.height * row_bytes:
        raise ImageError("the stream is cut short")
    rows = np.frombuffer(scan.data, np.uint8, scan.height * row_bytes).reshape(scan.height, row_bytes)
    if scan.bits == 1:
        return Decoded(from_bits(~rows if scan.inverted else rows, scan.width))
    return Decoded(rows.reshape(*size, scan.channels))
