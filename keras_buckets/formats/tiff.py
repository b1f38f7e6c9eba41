"""TIFF files. The pages are found here, several times as fast as a library does, and tifffile decodes their samples."""

import copy
import itertools
import logging
import math
import struct
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import IO, Any, NamedTuple, cast

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image

from keras_buckets import files
from keras_buckets.arrays import Array
from keras_buckets.errors import ImageError, limit, within_limit
from keras_buckets.formats import base, exif
from keras_buckets.formats.base import Decoded, Format, Header, Request, Samples, Version

GROUP_4 = 4
COMPRESSIONS = (2, 3, GROUP_4)
# The tags that a decoder needs: FillOrder, RowsPerStrip, T4Options, T6Options, TileWidth and TileLength.
LAYOUT_TAGS = (266, 278, 292, 293, 322, 323)
_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _TILE_WIDTH = 256, 257, 258, 259, 262, 322
_STRIP_TAGS, _TILE_TAGS = (273, 279), (324, 325)  # Offsets and lengths.
_LONG = 4
_decoding, _logger = threading.local(), logging.getLogger("imagecodecs")
# Values of the tags Photometric, Compression and ExtraSamples.
WHITE_IS_ZERO, _GREY, RGB, _PALETTE, _CMYK, YCBCR, LAB, ICC_LAB = 0, 1, 2, 3, 5, 6, 8, 9
JPEGS, LOG_LUMINANCE = (6, 7, 33007, 34892), (32844, 32845)
_UNSPECIFIED, _PREMULTIPLIED = 0, 1
COLOUR_SAMPLES = {WHITE_IS_ZERO: 1, _GREY: 1, RGB: 3, _PALETTE: 1, _CMYK: 4, YCBCR: 3, LAB: 3, ICC_LAB: 3}
_SENSOR_DATA = (32803, 34892)  # Values of the tag Photometric.
_UNCOMPRESSED, _OLD_JPEG = 1, 6
_RAW = "a camera's raw file, which holds no picture but a preview. Export it as TIFF, PNG or JPEG"
_THUMBNAIL_OR_MASK = 0b101


def _note_or_log(message: Any, *more: Any, log: Any = _logger.warning, **named: Any) -> None:
    """libtiff only warns of damaged rows. Its warnings are taken before logging's settings can drop them."""
    if (faults := getattr(_decoding, "faults", None)) is None:
        return log(message, *more, **named)  # type: ignore[no-any-return]
    faults.append(message)


_logger.warning = _note_or_log  # type: ignore[assignment]


def decode(parts: Sequence[bytes], size: tuple[int, int], compression: int, layout: Mapping[int, int]) -> Array:
    """A page's strips or tiles as a boolean (height, width, 1), true in the runs that the coding calls black.
    libtiff takes only whole files, so the parts are put into a small one."""
    import imagecodecs

    height, width = size
    *starts, end = itertools.accumulate(lengths := [len(part) for part in parts], initial=8)
    tables = struct.pack(f"<{2 * len(parts)}I", *starts, *lengths)
    single = {_WIDTH: width, _HEIGHT: height, _BITS: 1, _COMPRESSION: compression, _PHOTOMETRIC: 0, **layout}
    entries = [(tag, _LONG, 1, value) for tag, value in single.items()]
    places = (starts[0], lengths[0]) if len(parts) == 1 else (end, end + 4 * len(parts))
    for tag, place in zip(_TILE_TAGS if _TILE_WIDTH in layout else _STRIP_TAGS, places, strict=True):
        entries.append((tag, _LONG, len(parts), place))
    directory = [struct.pack("<H", len(entries)), *(struct.pack("<HHII", *entry) for entry in sorted(entries))]
    data = b"".join([b"II*\0", struct.pack("<I", end + len(tables)), *parts, tables, *directory, bytes(4)])
    _decoding.faults = faults = list[object]()
    try:
        black: Array = imagecodecs.tiff_decode(data, verbose=True)
    except imagecodecs.TiffError as error:
        faults.append(error)
    finally:
        del _decoding.faults
    if faults:
        raise ImageError(f"its fax-coded pixels are damaged ({faults[0]})")
    return black.reshape(height, width, 1)


def described(page: Any) -> Samples:
    """Floats, signed numbers and several bands of grey are no picture. A band is opacity only if the file says so."""
    model, alpha = page.photometric, any(page.extrasamples)
    is_grey = model == _GREY or (model == WHITE_IS_ZERO and "PhotometricInterpretation" in page.tags)
    bands = is_grey and page.samplesperpixel - alpha > 1
    numbers = page.sampleformat != 1 and model not in LOG_LUMINANCE
    has_values = bands or numbers or (model in (_GREY, RGB) and page.dtype != bool)
    return Samples(page.samplesperpixel, page.dtype, not numbers and (alpha or not bands), has_values, bands and alpha)


def name_of(value: Any) -> str:
    return str(getattr(value, "name", f"number {value}"))


def as_colours(samples: Array, page: Any, dtype: str) -> Array:
    model = page.photometric
    if model == WHITE_IS_ZERO and "PhotometricInterpretation" not in page.tags and samples.shape[2] >= 3:
        model = RGB
    count = COLOUR_SAMPLES[model]
    if samples.shape[2] < count:
        raise ImageError(f"it has {samples.shape[2]} samples, but {name_of(model)} needs {count}")
    if samples.dtype == bool and samples.shape[2] == 1 and model != _PALETTE:
        return base.from_flags(samples, set_is_white=model == _GREY)
    bits = page.bitspersample
    if isinstance(bits, tuple):  # As in 5-6-5. tifffile has base.stretched the samples.
        bits = samples.itemsize * 8
    alpha_at, premultiplied = _find_alpha(page, count, samples.shape[2])
    is_palette = model == _PALETTE
    colours = _looked_up(samples[:, :, 0], page.colormap) if is_palette else base.stretched(samples[:, :, :count], bits)
    alpha = None if alpha_at is None else base.stretched(samples[:, :, alpha_at : alpha_at + 1], bits)
    if dtype == "uint8" and colours.shape[2] > 1 and colours.dtype == np.uint16:
        colours = (colours >> 8).astype(np.uint8)  # As Pillow does with deep colour in other formats.
    if alpha is not None and alpha.dtype != colours.dtype:
        alpha = (alpha >> 8).astype(np.uint8) if colours.dtype == np.uint8 else alpha * np.uint16(257)

    if model == YCBCR and (page.compression not in JPEGS or page.extrasamples):
        colours = _from_ycbcr(colours)
    elif model in (LAB, ICC_LAB):
        colours = _from_lab(colours, signed=model == LAB)
    if alpha is not None and premultiplied and model != _PALETTE:
        white = np.iinfo(colours.dtype).max
        straight = np.minimum(colours.astype(np.uint32) * white // np.maximum(alpha, 1), white)
        colours = np.asarray(straight * (alpha > 0), colours.dtype)
    if model == WHITE_IS_ZERO:
        colours = ~colours
    elif model == _CMYK:
        colours = _from_cmyk(colours)
    return np.ascontiguousarray(colours) if alpha is None else np.dstack([colours, alpha])


def _find_alpha(page: Any, colour_samples: int, samples: int) -> tuple[int | None, bool]:
    """Which sample is alpha, if any, and whether the colours are multiplied by it."""
    kinds = enumerate(page.extrasamples[: samples - colour_samples], colour_samples)
    return next(((at, kind == _PREMULTIPLIED) for at, kind in kinds if kind != _UNSPECIFIED), (None, False))


def _looked_up(indices: Array, colour_map: Any) -> Array:
    """A colour map should hold 16 bits. Some writers fill only the upper byte, and some scanners only the lower."""
    if np.ndim(colour_map) != 2:
        raise ImageError("it is a palette image without a palette")
    entries = np.asarray(colour_map, np.uint16).T
    if entries.max() < 256:
        entries = entries.astype(np.uint8)
    elif not (entries & 255).any():
        entries = (entries >> 8).astype(np.uint8)
    return np.asarray(entries.take(indices, axis=0))


def _from_cmyk(inks: Array) -> Array:
    white = np.iinfo(inks.dtype).max
    light = (white - inks[:, :, 3:]).astype(np.uint32)
    return np.asarray(light - (inks[:, :, :3] * light + white // 2) // white, inks.dtype)


def _from_ycbcr(colours: Array) -> Array:
    if colours.dtype == np.uint8:
        return np.asarray(Image.frombytes("YCbCr", (colours.shape[1], len(colours)), colours.tobytes()).convert("RGB"))
    import cv2

    return cv2.cvtColor(np.ascontiguousarray(colours[:, :, [0, 2, 1]]), cv2.COLOR_YCrCb2RGB)


def _from_lab(lab: Array, *, signed: bool) -> Array:
    if lab.dtype != np.uint8:
        raise ImageError('16-bit Lab is not read at full depth. Use dtype="uint8"')
    data = (lab if signed else lab ^ np.array([0, 128, 128], np.uint8)).tobytes()
    return np.asarray(Image.frombytes("LAB", (lab.shape[1], lab.shape[0]), data).convert("RGB"))


class Page(NamedTuple):
    """A page's header, and where its directory lies in the file."""

    header: Header
    offset: int


class Tiff(Format):
    name, signature, suffixes = "TIFF", rb"II[*+]\0|MM\0[*+]", (".tiff", ".tif")
    holds_numbers = True

    def headers(self, file: IO[bytes], start: bytes, dpi: float) -> list[Header]:
        return [page.header.checked() for page in pages(file)]

    def page(self, file: IO[bytes], start: bytes, number: int, version: Version = None) -> tuple[IO[bytes], Header]:
        found = _remembered_pages(version(), file) if number and version else pages(file, most=number + 1)
        if number >= len(found):
            raise base.no_such_page(number)
        return from_page(file, found[number]), found[number].header.checked()

    def decode(self, file: IO[bytes], header: Header, request: Request) -> Decoded:
        with _opened(file) as opened:
            page = _first_page(opened, header)
            samples = described(page)
            if request.options.keeps_values and samples.has_values:
                return base.passed_through(samples_of(page), request.options)
            if request.options.keeps_values:
                raise ImageError("it is a picture whose samples are no plain values. Give all rows one kind")
            if _needs_libtiff(page):
                return Decoded(_through_libtiff(page))
            if samples.may_have_alpha:
                raise ImageError(f"it has opacity and bands that are no colours. Pass color_mode={samples.channels}")
            if not samples.is_picture:
                raise base.among_pictures(samples.channels, samples.dtype)
            if page.photometric not in COLOUR_SAMPLES or page.tags.valueof("InkSet", 1) != 1:
                model = name_of(page.photometric)
                raise ImageError(f"its colour model, {model}, is not read. Convert it to grey or RGB")
            return Decoded(as_colours(samples_of(page), page, request.options.dtype))

    def samples(self, file: IO[bytes], header: Header) -> Samples:
        with _opened(file) as opened:
            return described(_first_page(opened, header))

    def values(self, file: IO[bytes], header: Header) -> Array:
        with _opened(file) as opened:
            page = _first_page(opened, header)
            if page.compression in (6, 7):
                raise ImageError("it is compressed as a JPEG, which is lossy. Save it as PNG")
            values = samples_of(page)
            inverted = page.photometric == WHITE_IS_ZERO and values.itemsize == 1
            return 2**page.bitspersample - 1 - values.view(np.uint8) if inverted else values


@cached(LRUCache(256), lambda version, file: version, threading.Lock())
def _remembered_pages(version: Hashable, file: IO[bytes]) -> list[Page]:
    """With these, a late page costs what an early one does."""
    return pages(file)


def pages(file: IO[bytes], *, most: int | None = None) -> list[Page]:
    """The pages of a TIFF file, or the first `most`. Thumbnails and masks are not pages."""
    found, lesser, seen = list[Page](), list[Page](), {0}
    hidden = False  # Whether there are images in sub-directories.
    try:
        directories = exif.Directories(file, resolutions=True)
        offset, allowed = directories.first, limit("MAX_PAGES")
        while offset not in seen and len(found) != most:
            if len(seen) > allowed:
                within_limit("MAX_PAGES", len(seen), "pages or more")
            seen.add(offset)
            tags, aspect, following = directories.read(offset)
            if directories.is_canon_raw or tags.get(exif.PHOTOMETRIC) in _SENSOR_DATA:
                raise base.RawPhotoError(_RAW)
            hidden |= exif.SUB_DIRECTORIES in tags
            header = Header(tags.get(exif.HEIGHT, 0), tags.get(exif.WIDTH, 0), exif.orientation_in(tags) or 1, aspect)
            page = Page(header, offset)
            (lesser if tags.get(exif.SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK else found).append(page)
            offset = following
    except struct.error:
        raise ImageError("the TIFF file is cut short or damaged") from None
    if not found and not lesser:
        raise ImageError("the TIFF file has no page")
    if not found and hidden:
        raise base.RawPhotoError(_RAW)
    return found or lesser[:1]


def from_page(file: IO[bytes], page: Page) -> IO[bytes]:
    """Return a view of the file in which `page` is the first. A reader would otherwise parse all pages before it."""
    directories = exif.Directories(file)
    if directories.first == page.offset:
        return file
    file.seek(0)
    start = file.read(directories.pointer.size) + directories.pointer.pack(page.offset)

    def read_part(offset: int, length: int) -> bytes:
        patch = start[offset : offset + length]
        file.seek(offset + len(patch))
        return patch + file.read(length - len(patch))

    return cast(IO[bytes], files.PartsFile(read_part, file.seek(0, 2)))


def _opened(file: IO[bytes]) -> Any:
    import tifffile

    file.seek(0)
    # The flags keep tifffile from reading every page of a microscope's file.
    return tifffile.TiffFile(file, name="page.tif", is_lsm=False, is_scanimage=False, is_ndpi=False)


def _first_page(opened: Any, header: Header) -> Any:
    page = opened.pages.first
    if (page.imagelength, page.imagewidth) != header[:2]:
        raise ImageError("the TIFF file is damaged: it states two sizes")
    if page.imagedepth > 1:
        raise ImageError(f"it is a volume of {page.imagedepth} slices in one page. Save the slices as pages")
    if page.sampleformat > 3 or page.dtype is None:
        raise ImageError("its samples are complex, or of an unknown kind. Save them as floats")
    within_limit("MAX_PIXELS", page.nbytes // 4, "values of four bytes")
    within_limit("MAX_PIXELS", math.prod(page.chunks) // 4 * page.is_tiled, "pixels in a tile")
    if not page.is_contiguous and page.compression != _OLD_JPEG:  # The decoders would fill a missing strip with black.
        parts = list(zip(page.dataoffsets, page.databytecounts, strict=False))
        lost = any(bool(start) != bool(length) or start + length > opened.filehandle.size for start, length in parts)
        if lost or len(parts) < math.prod(page.chunked):
            raise ImageError("the TIFF file is cut short or damaged")
    return page


def samples_of(page: Any) -> Array:
    """The page's numbers, as (height, width, samples)."""
    import imagecodecs
    import tifffile

    if page.compression in COMPRESSIONS and page.bitspersample == page.samplesperpixel == 1:
        return _fax(page)
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        try:
            planes = imagecodecs.tiff_decode(_all(page)).reshape(page.shaped)[:, 0]
        except (imagecodecs.TiffError, IndexError, ValueError) as error:
            way_out = "Save it with LZW or Deflate"
            raise ImageError(f"its compression, {name_of(page.compression)}, is not read. {way_out}") from error
    elif page.bitspersample == 24:
        planes = _three_byte_samples(page)
    else:
        if page.compression in JPEGS and page.photometric in (LAB, ICC_LAB):
            page = _changed(page, photometric=RGB)  # tifffile would convert them as if they were YCbCr.
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    return np.asarray(planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2))


def _three_byte_samples(page: Any) -> Array:
    """tifffile unpacks these wrongly, so they are read as three samples of one byte each."""
    if page.predictor != 1:
        raise ImageError("24-bit samples with a predictor are not read. Convert it to 8 or 16 bits")
    shape, byte = (*page.shaped[:-1], page.shaped[-1] * 3), np.dtype(np.uint8)
    samples = page.samplesperpixel * (3 if page.planarconfig == 1 else 1)
    as_bytes = _changed(page, bitspersample=8, samplesperpixel=samples, shaped=shape, dtype=byte, _dtype=byte)
    parts = as_bytes.asarray(squeeze=False, maxworkers=1).reshape(*page.shaped, 3)[:, 0]
    return np.asarray(parts @ np.array([65536, 256, 1], np.uint32)[:: 1 if page.parent.byteorder == ">" else -1])


def _changed(page: Any, **attributes: Any) -> Any:
    page = copy.copy(page)
    vars(page).update(attributes)
    return page


def _all(page: Any) -> bytes:
    page.parent.filehandle.seek(0)
    return bytes(page.parent.filehandle.read())


def _fax(page: Any) -> Array:
    file, parts = page.parent.filehandle, []
    if sum(page.databytecounts) > file.size:
        raise ImageError("the TIFF file is damaged: its strips overlap")
    for start, length in zip(page.dataoffsets, page.databytecounts, strict=False):
        file.seek(start)
        parts.append(file.read(length))
    layout = {tag: int(page.tags.valueof(tag)) for tag in LAYOUT_TAGS if tag in page.tags}
    return decode(parts, (page.imagelength, page.imagewidth), page.compression, layout)


def _needs_libtiff(page: Any) -> bool:
    """Whether this is one of the layouts that libtiff turns into colours, and tifffile does not."""
    if page.compression == _OLD_JPEG:
        return bool(page.samplesperpixel == 3)
    if page.photometric == YCBCR and (page.compression not in JPEGS or page.planarconfig == 2):
        plain = page.compression == _UNCOMPRESSED and not page.is_subsampled
        return bool(page.bitspersample == 8 and page.samplesperpixel == 3 and not plain)
    return page.photometric in LOG_LUMINANCE


def _through_libtiff(page: Any) -> Array:
    import imagecodecs

    try:
        rgba: Array = imagecodecs.tiff_decode(_all(page), asrgb=True)
    except (imagecodecs.TiffError, IndexError) as error:
        raise ImageError(f"this variant of {name_of(page.photometric)} is not read ({error})") from error
    # libtiff has applied the mirroring part of the orientation.
    axes = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(page.tags.valueof("Orientation"), ())
    return np.ascontiguousarray(np.flip(rgba, axes)[:, :, :3])
