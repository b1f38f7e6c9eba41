"""Finding the image of a scanned PDF page, which decodes far faster than the page renders.

A page counts as a scan only if rendering it would show that image and nothing else. pdfium says what lies on the
page and where. It does not say how the image is coded or whether it is masked, so that comes from pikepdf.
"""

import ctypes
from typing import Any, NamedTuple

from keras_buckets.errors import optional_module
from keras_buckets.formats.pdf_documents import Document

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
