"""TIFF pages. tifffile decodes the samples, and this module says which colours they mean."""

import copy
import math
from typing import IO, Any

import cv2
import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from keras_buckets.checks import within_limit
from keras_buckets.errors import ImageError
from keras_buckets.formats import fax
from keras_buckets.formats.header import Header
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.colour import from_flags, stretched

# Values of the tags Photometric, Compression and ExtraSamples.
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB, _ICC_LAB = 0, 1, 2, 3, 5, 6, 8, 9
_LOG_LUMINANCE = (32844, 32845)
_UNCOMPRESSED, _OLD_JPEG, _JPEGS = 1, 6, (6, 7, 33007, 34892)
_UNSPECIFIED, _PREMULTIPLIED, _STRAIGHT = 0, 1, 2
_COLOUR_SAMPLES = {_WHITE_IS_ZERO: 1, _GREY: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4, _YCBCR: 3, _LAB: 3, _ICC_LAB: 3}
_SAMPLE_KINDS = {2: "signed", 3: "floats", 5: "complex", 6: "complex"}
_MOST_SAMPLES = 8


def decode(file: IO[bytes], header: Header, dtype: str) -> Pixels:
    """The first page as it is stored: grey or RGB of 8 or 16 bits, with straight alpha if it has any."""
    with _opened(file) as opened:
        page = _first_page(opened, header)
        if _needs_libtiff(page):
            return _through_libtiff(page)
        if page.sampleformat in _SAMPLE_KINDS:
            raise ImageError(
                f"its samples are {_SAMPLE_KINDS[page.sampleformat]}, which have no fixed black and white. "
                "Convert it to 8 or 16 bits"
            )
        if page.photometric not in _COLOUR_SAMPLES or page.tags.valueof("InkSet", 1) != 1:
            raise ImageError(f"its colour model, {_name(page.photometric)}, is not read. Convert it to grey or RGB")
        return _as_colours(samples_of(page), page, dtype)


def stored_values(file: IO[bytes], header: Header) -> Pixels:
    """The first page's numbers, for a mask. Those of a palette image are its indices."""
    with _opened(file) as opened:
        page = _first_page(opened, header)
        values = samples_of(page)
        inverted = page.photometric == _WHITE_IS_ZERO and values.itemsize == 1
        return 2**page.bitspersample - 1 - values.view(np.uint8) if inverted else values


def _opened(file: IO[bytes]) -> tifffile.TiffFile:
    file.seek(0)
    # The flags keep tifffile from reading every page of a microscope's file.
    return tifffile.TiffFile(file, name="page.tif", is_lsm=False, is_scanimage=False, is_ndpi=False)


def _first_page(opened: tifffile.TiffFile, header: Header) -> Any:
    page = opened.pages.first
    if (page.imagelength, page.imagewidth) != header[:2]:
        raise ImageError("the TIFF file is damaged: it states two sizes")
    if page.imagedepth > 1:
        raise ImageError(f"it is a volume of {page.imagedepth} slices in one page. Save the slices as pages")
    if page.samplesperpixel > _MOST_SAMPLES:
        raise _many_bands(page)
    within_limit("MAX_PIXELS", page.tilelength * page.tilewidth * page.tiledepth, "pixels in a tile")
    if not page.is_contiguous and page.compression != _OLD_JPEG:  # The decoders would fill a missing strip with black.
        parts = list(zip(page.dataoffsets, page.databytecounts, strict=False))
        lost = any(bool(start) != bool(length) or start + length > opened.filehandle.size for start, length in parts)
        if lost or len(parts) < math.prod(page.chunked):
            raise ImageError("the TIFF file is cut short or damaged")
    return page


def _many_bands(page: Any) -> ImageError:
    return ImageError(
        f"it has {page.samplesperpixel} bands, and does not say which are colours. Save it as grey or RGB"
    )


def _name(value: Any) -> str:
    return str(getattr(value, "name", f"number {value}"))


def samples_of(page: Any) -> Pixels:
    """The page's numbers, as (height, width, samples)."""
    if page.compression in fax.COMPRESSIONS and page.bitspersample == page.samplesperpixel == 1:
        return _fax(page)
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        try:
            planes = imagecodecs.tiff_decode(_all(page)).reshape(page.shaped)[:, 0]
        except (imagecodecs.TiffError, IndexError, ValueError) as error:
            raise ImageError(
                f"its compression, {_name(page.compression)}, is not read. Save it with LZW or Deflate"
            ) from error
    elif page.bitspersample == 24:
        planes = _three_byte_samples(page)
    else:
        if page.compression in _JPEGS and page.photometric in (_LAB, _ICC_LAB):
            page = _changed(page, photometric=_RGB)  # tifffile would convert them as if they were YCbCr.
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    samples: Pixels = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
    return samples


def _three_byte_samples(page: Any) -> Pixels:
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


def _fax(page: Any) -> Pixels:
    file, parts = page.parent.filehandle, []
    if sum(page.databytecounts) > file.size:
        raise ImageError("the TIFF file is damaged: its strips overlap")
    for start, length in zip(page.dataoffsets, page.databytecounts, strict=False):
        file.seek(start)
        parts.append(file.read(length))
    layout = {tag: int(page.tags.valueof(tag)) for tag in fax.LAYOUT_TAGS if tag in page.tags}
    return fax.decode(parts, (page.imagelength, page.imagewidth), page.compression, layout)


def _needs_libtiff(page: Any) -> bool:
    """Whether this is one of the layouts that libtiff turns into colours, and tifffile does not."""
    if page.compression == _OLD_JPEG:
        return bool(page.samplesperpixel == 3)
    if page.photometric == _YCBCR and (page.compression not in _JPEGS or page.planarconfig == 2):
        plain = page.compression == _UNCOMPRESSED and not page.is_subsampled
        return bool(page.bitspersample == 8 and page.samplesperpixel == 3 and not plain)
    return page.photometric in _LOG_LUMINANCE


def _through_libtiff(page: Any) -> Pixels:
    try:
        rgba: Pixels = imagecodecs.tiff_decode(_all(page), asrgb=True)
    except (imagecodecs.TiffError, IndexError) as error:
        raise ImageError(f"this variant of {_name(page.photometric)} is not read ({error})") from error
    # libtiff has applied the mirroring part of the orientation.
    axes = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(page.tags.valueof("Orientation"), ())
    return np.ascontiguousarray(np.flip(rgba, axes)[:, :, :3])


def _as_colours(samples: Pixels, page: Any, dtype: str) -> Pixels:
    model = page.photometric
    if model == _WHITE_IS_ZERO and "PhotometricInterpretation" not in page.tags and samples.shape[2] >= 3:
        model = _RGB
    count = _COLOUR_SAMPLES[model]
    if samples.shape[2] < count:
        raise ImageError(f"it has {samples.shape[2]} samples, but {_name(model)} needs {count}")
    if samples.dtype == bool and samples.shape[2] == 1 and model != _PALETTE:
        return from_flags(samples, set_is_white=model == _GREY)
    bits = page.bitspersample
    if isinstance(bits, tuple):  # As in 5-6-5. tifffile has stretched the samples.
        bits = samples.itemsize * 8
    alpha_at, premultiplied = _find_alpha(page, count, samples.shape[2])
    colours = (
        _looked_up(samples[:, :, 0], page.colormap) if model == _PALETTE else stretched(samples[:, :, :count], bits)
    )
    alpha = None if alpha_at is None else stretched(samples[:, :, alpha_at : alpha_at + 1], bits)
    if dtype == "uint8" and colours.shape[2] > 1 and colours.dtype == np.uint16:
        colours = (colours >> 8).astype(np.uint8)  # As Pillow does with deep colour in other formats.
    if alpha is not None and alpha.dtype != colours.dtype:
        alpha = (alpha >> 8).astype(np.uint8) if colours.dtype == np.uint8 else alpha * np.uint16(257)

    if model == _YCBCR and (page.compression not in _JPEGS or page.extrasamples):
        colours = _from_ycbcr(colours)
    elif model in (_LAB, _ICC_LAB):
        colours = _from_lab(colours, signed=model == _LAB)
    if alpha is not None and premultiplied and model != _PALETTE:
        colours = _divided(colours, alpha)
    if model == _WHITE_IS_ZERO:
        colours = ~colours
    elif model == _CMYK:
        colours = _from_cmyk(colours)
    return np.ascontiguousarray(colours) if alpha is None else np.dstack([colours, alpha])


def _find_alpha(page: Any, colour_samples: int, samples: int) -> tuple[int | None, bool]:
    """Which sample is alpha, if any, and whether the colours are multiplied by it."""
    kinds = list(page.extrasamples)[: samples - colour_samples]
    if not kinds and samples == colour_samples + 1:
        kinds = [_STRAIGHT]
    for number, kind in enumerate(kinds):
        if kind != _UNSPECIFIED:
            return colour_samples + number, kind == _PREMULTIPLIED
    if colour_samples == 1 and samples > 2:
        raise _many_bands(page)
    return None, False


def _looked_up(indices: Pixels, colour_map: Any) -> Pixels:
    """A colour map should hold 16 bits. Some writers fill only the upper byte, and some scanners only the lower."""
    if np.ndim(colour_map) != 2:
        raise ImageError("it is a palette image without a palette")
    entries = np.asarray(colour_map, np.uint16).T
    if entries.max() < 256:
        entries = entries.astype(np.uint8)
    elif not (entries & 255).any():
        entries = (entries >> 8).astype(np.uint8)
    colours: Pixels = entries.take(indices, axis=0)
    return colours


def _divided(colours: Pixels, alpha: Pixels) -> Pixels:
    white = np.iinfo(colours.dtype).max
    straight = np.minimum(colours.astype(np.uint32) * white // np.maximum(alpha, 1), white)
    return np.asarray(straight * (alpha > 0), colours.dtype)


def _from_cmyk(inks: Pixels) -> Pixels:
    white = np.iinfo(inks.dtype).max
    light = (white - inks[:, :, 3:]).astype(np.uint32)
    return np.asarray(light - (inks[:, :, :3] * light + white // 2) // white, inks.dtype)


def _from_ycbcr(colours: Pixels) -> Pixels:
    if colours.dtype == np.uint8:
        return np.asarray(Image.frombytes("YCbCr", (colours.shape[1], len(colours)), colours.tobytes()).convert("RGB"))
    return cv2.cvtColor(np.ascontiguousarray(colours[:, :, [0, 2, 1]]), cv2.COLOR_YCrCb2RGB)


def _from_lab(lab: Pixels, *, signed: bool) -> Pixels:
    if lab.dtype != np.uint8:
        raise ImageError('16-bit Lab is not read at full depth. Use dtype="uint8"')
    data = (lab if signed else lab ^ np.array([0, 128, 128], np.uint8)).tobytes()
    return np.asarray(Image.frombytes("LAB", (lab.shape[1], lab.shape[0]), data).convert("RGB"))
