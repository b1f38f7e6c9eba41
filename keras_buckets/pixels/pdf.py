"""PDF pages. One that is to be shrunk by the fast filter skips the rendering at full size."""

import contextlib
import io
from collections.abc import Hashable
from typing import IO

import numpy as np

from keras_buckets.checks import limit
from keras_buckets.errors import ImageError
from keras_buckets.formats import fax, pdf, pdf_scans
from keras_buckets.formats.headers import HeaderReader
from keras_buckets.pixels import colour, jpeg
from keras_buckets.pixels.arrays import Decoded
from keras_buckets.pixels.image_ref import ImageRef
from keras_buckets.plan.warp import oriented_size


def decode(file: IO[bytes], version: Hashable, ref: ImageRef, *, grey: bool, fast: bool) -> Decoded:
    """Decode a page at its indexed size. With `fast`, use the size from which the wanted one is quickest to reach."""
    indexed, wanted = (ref.height, ref.width), (ref.out_height, ref.out_width)
    if fast and wanted != indexed:
        with pdf.opened(file, version) as document, document.page(ref.page, indexed) as page:
            scan = pdf_scans.find(document, page, ref.page, wanted)
            if scan is None or scan.height * scan.width > limit("MAX_PIXELS"):
                return Decoded(document.render(page, wanted, grey=grey))
        with contextlib.suppress(ImageError):  # pdfium shows as much of a damaged image as it can.
            return _scan(scan, wanted, grey)
    else:
        wanted, grey = indexed, False
    with pdf.opened(file, version) as document, document.page(ref.page, indexed) as page:
        return Decoded(document.render(page, wanted, grey=grey))


def _scan(scan: pdf_scans.Scan, wanted: tuple[int, int], grey: bool) -> Decoded:
    size = scan.height, scan.width
    if scan.coding == "group 4":
        black = fax.decode([scan.data], size, fax.GROUP_4, {})
        return Decoded(colour.from_flags(black, set_is_white=scan.inverted), scan.orientation)
    if scan.coding == "jpeg":
        header = HeaderReader().single(io.BytesIO(scan.data), scan.data, "JPEG")
        if (*header[:2], header.channels, header.bits) != (*size, scan.channels, 8):
            raise ImageError("the JPEG stream is not what its dictionary says")
        reduction = jpeg.reduction_for(header, *(oriented_size(wanted, scan.orientation)))
        pixels = jpeg.decode(scan.data, header, grey=grey or scan.channels == 1, reduction=reduction)
        extent = (scan.height / reduction, scan.width / reduction) if reduction > 1 else None
        return Decoded(pixels, scan.orientation, extent)
    row_bytes = -(-scan.width * scan.channels * scan.bits // 8)
    if len(scan.data) < scan.height * row_bytes:
        raise ImageError("the stream is cut short")
    rows = np.frombuffer(scan.data, np.uint8, scan.height * row_bytes).reshape(scan.height, row_bytes)
    if scan.bits == 1:
        return Decoded(colour.from_bits(~rows if scan.inverted else rows, scan.width), scan.orientation)
    return Decoded(rows.reshape(*size, scan.channels), scan.orientation)
