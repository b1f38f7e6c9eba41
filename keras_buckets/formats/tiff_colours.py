"""Which colours the samples of a TIFF page mean."""

from typing import Any

import numpy as np
from PIL import Image

from keras_buckets.arrays import Array
from keras_buckets.errors import ImageError
from keras_buckets.formats.base import Samples, from_flags, stretched

# Values of the tags Photometric, Compression and ExtraSamples.
WHITE_IS_ZERO, _GREY, RGB, _PALETTE, _CMYK, YCBCR, LAB, ICC_LAB = 0, 1, 2, 3, 5, 6, 8, 9
JPEGS, LOG_LUMINANCE = (6, 7, 33007, 34892), (32844, 32845)
_UNSPECIFIED, _PREMULTIPLIED = 0, 1
COLOUR_SAMPLES = {WHITE_IS_ZERO: 1, _GREY: 1, RGB: 3, _PALETTE: 1, _CMYK: 4, YCBCR: 3, LAB: 3, ICC_LAB: 3}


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
        return from_flags(samples, set_is_white=model == _GREY)
    bits = page.bitspersample
    if isinstance(bits, tuple):  # As in 5-6-5. tifffile has stretched the samples.
        bits = samples.itemsize * 8
    alpha_at, premultiplied = _find_alpha(page, count, samples.shape[2])
    is_palette = model == _PALETTE
    colours = _looked_up(samples[:, :, 0], page.colormap) if is_palette else stretched(samples[:, :, :count], bits)
    alpha = None if alpha_at is None else stretched(samples[:, :, alpha_at : alpha_at + 1], bits)
    if dtype == "uint8" and colours.shape[2] > 1 and colours.dtype == np.uint16:
        colours = (colours >> 8).astype(np.uint8)  # As Pillow does with deep colour in other formats.
    if alpha is not None and alpha.dtype != colours.dtype:
        alpha = (alpha >> 8).astype(np.uint8) if colours.dtype == np.uint8 else alpha * np.uint16(257)

    if model == YCBCR and (page.compression not in JPEGS or page.extrasamples):
        colours = _from_ycbcr(colours)
    elif model in (LAB, ICC_LAB):
        colours = _from_lab(colours, signed=model == LAB)
    if alpha is not None and premultiplied and model != _PALETTE:
        colours = _divided(colours, alpha)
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


def _divided(colours: Array, alpha: Array) -> Array:
    white = np.iinfo(colours.dtype).max
    straight = np.minimum(colours.astype(np.uint32) * white // np.maximum(alpha, 1), white)
    return np.asarray(straight * (alpha > 0), colours.dtype)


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
