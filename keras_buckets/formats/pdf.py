"""PDF files. A page that is to be shrunk is rendered at the smaller size, or else its scan is decoded."""

import contextlib
import io
import re
from typing import IO

import numpy as np

from keras_buckets.errors import ImageError, limit, within_limit
from keras_buckets.formats import fax, pdf_scans
from keras_buckets.formats.base import Decoded, Format, Header, Request, from_bits, from_flags
from keras_buckets.formats.jpeg import Jpeg
from keras_buckets.formats.pdf_documents import opened

_POINTS_PER_INCH = 72
# PDF viewers allow up to a kilobyte before the header. A zip or tar archive that holds a PDF is not one itself,
# and nor is a text that mentions the header: a real one is followed by an object or a comment.
LATE_SIGNATURE = re.compile(rb"(?!PK\x03\x04|.{257}ustar).{1,1024}?%PDF-\d\.\d\s+(?:%|\d+ \d+ obj)", re.DOTALL)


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
            scan = None if least == size else pdf_scans.find(document, page, number, least)
            if scan is None or scan.height * scan.width > limit("MAX_PIXELS"):
                return Decoded(document.render(page, least, grey=grey))
        with contextlib.suppress(ImageError):  # pdfium shows as much of a damaged image as it can.
            return _decoded(scan, request)._replace(orientation=scan.orientation)
        with opened(file, version) as document, document.page(number, size) as page:
            return Decoded(document.render(page, least, grey=grey))


def _decoded(scan: pdf_scans.Scan, request: Request) -> Decoded:
    size = scan.height, scan.width
    if scan.coding == "group 4":
        return Decoded(from_flags(fax.decode([scan.data], size, fax.GROUP_4, {}), set_is_white=scan.inverted))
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
