"""Resizing with any of the filters. Arrays are (height, width, channels)."""

import importlib.util
import math

import cv2
import numpy as np
from PIL import Image

from keras_buckets.arrays import Array, Size, with_channels
from keras_buckets.plan.warp import Box

_HALVE_FROM = 3.0  # At a lower ratio, halving would blur more than the triangle does.
_EXTRA_BLUR = 1.12  # A little more than the triangle's variance hides what the linear step would alias.
_FAINTEST_BLUR = 0.1  # A blur with less variance than this is skipped, since it would not show.
_SMALLEST_SIDE = 16
_SIZE_LIMIT = 2**15 - 1  # This is a limit of warpAffine.
_BILEVEL_FROM, _LEAST_STRETCH = 1.8, 1.1
_HAS_RESIZER = importlib.util.find_spec("cykooz_resizer") is not None  # It has no wheels for Linux on Arm.
_TIE = 1e-6  # A centre on the edge between two pixels takes the later one, however it was rounded.


def _suits_fast(pixels: Array, window: Box, size: tuple[int, int]) -> bool:
    """`_fast` differs from Pillow for alpha, tiny results, and bilevel pages that hardly shrink."""
    if pixels.dtype not in (np.uint8, np.uint16, np.float32) or pixels.shape[2] not in (1, 3):
        return False
    if min(size) < _SMALLEST_SIDE or max(size) * _HALVE_FROM * 2 > _SIZE_LIMIT:
        return False
    ratio = window.height / size[0]
    if max(pixels.shape) / max(ratio / _HALVE_FROM, 1) > _SIZE_LIMIT:
        return False
    if 1 < ratio < _BILEVEL_FROM and pixels.shape[2] == 1 and pixels.dtype == np.uint8:
        return bool((pixels[::16] + np.uint8(1) > 1).any())  # Some value is neither 0 nor 255.
    return True


def _fast(pixels: Array, window: Box, size: Size, *, reduced: bool) -> Array:
    """Nearly Pillow's antialiased bilinear, which is a triangle that widens with the ratio. The image is halved while
    the ratio is large, blurred by what is then missing from that triangle's variance, and sized by one linear step.
    `reduced` pixels are means of blocks, as a JPEG decoder gives."""
    down, across = window.height / size[0], window.width / size[1]
    # Where the centre of the first new pixel lies, counted from the centre of the first old one.
    top, left = window.top + down / 2 - 0.5, window.left + across / 2 - 0.5
    spread = 1 / 12 if reduced else 0.0  # The variance that is in the pixels already.
    while min(down, across) >= _HALVE_FROM:
        pixels = cv2.pyrDown(pixels, borderType=cv2.BORDER_REFLECT)
        down, across, top, left, spread = down / 2, across / 2, top / 2, left / 2, (spread + 1) / 4
    ratio = math.sqrt(down * across)
    missing = ratio**2 / 6 * _EXTRA_BLUR - spread - 1 / 6  # The linear step blurs too, as a triangle filter does.
    if ratio > 1.01 and missing > _FAINTEST_BLUR:
        taps, sigma = _gaussian(missing)
        pixels = cv2.GaussianBlur(pixels, (taps, taps), sigma, borderType=cv2.BORDER_REFLECT)
    places = np.array([[across, 0, left], [0, down, top]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return with_channels(cv2.warpAffine(pixels, places, size[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE))


def _gaussian(variance: float) -> tuple[int, float]:
    """The length and sigma of a short Gaussian kernel with about this variance."""
    if variance > 0.6:
        return 5, math.sqrt(variance)
    outer = variance / 2  # The weight of each outer tap of three.
    return 3, math.sqrt(-0.5 / math.log(outer / (1 - variance)))


def resize(pixels: Array, window: Box, size: Size, how: str, *, reduced: bool = False, alpha: bool = False) -> Array:
    """The `window` of `pixels`, whose edges need not be whole numbers, at `size` by the filter `how`."""
    if pixels.shape[2] == 4 and pixels.dtype == np.uint8 and not alpha:  # Pillow would take the last for opacity.
        return np.dstack([resize(part, window, size, how) for part in np.dsplit(pixels, [3])])
    if how == "nearest":
        for axis, (start, length) in enumerate(zip(window[:2], window[2:], strict=True)):
            centres = start + (np.arange(size[axis]) + 0.5) * length / size[axis]
            pixels = pixels.take((centres + _TIE).astype(np.int64), axis=axis, mode="clip")
        return pixels
    if how == "area":  # For densities: the exact means of whole pixels, in any number of channels.
        planes = pixels[window.slices()].transpose(2, 0, 1)
        return np.dstack([cv2.resize(plane, size[::-1], interpolation=cv2.INTER_AREA) for plane in planes])
    ratios = window.height / size[0], window.width / size[1]
    if how == "fast" and min(size) >= _SMALLEST_SIDE and max(ratios) > _LEAST_STRETCH * min(ratios):
        return _stretched(pixels, window, size)
    if how != "fast":
        return _with_pillow(pixels, window, size, how)
    if window.height * window.width * 2 < pixels.shape[0] * pixels.shape[1]:
        pixels, window = _around(pixels, window, margin=math.ceil(2 * max(window.height / size[0], 1)) + 2)
    if _suits_fast(pixels, window, size):
        return _fast(pixels, window, size, reduced=reduced)
    return _with_pillow(pixels, window, size, "bilinear", gap=4.0)


def _stretched(pixels: Array, window: Box, size: Size) -> Array:
    """`_fast` blurs both axes alike. This is Pillow's bilinear to within one level, at four times its speed."""
    kind = {1: "U8", 3: "U8x3"}.get(pixels.shape[2]) if pixels.dtype == np.uint8 else None
    if not (kind and _HAS_RESIZER and max(map(abs, np.subtract(window, (0, 0, *pixels.shape[:2])))) < _TIE):
        return _with_pillow(pixels, window, size, "bilinear", gap=4.0)
    import cykooz_resizer as resizer

    source = resizer.ImageData(pixels.shape[1], len(pixels), resizer.PixelType[kind], pixels.tobytes())
    result = resizer.ImageData(size[1], size[0], resizer.PixelType[kind])
    how = resizer.ResizeOptions(resizer.ResizeAlg.convolution(resizer.FilterType.bilinear))
    resizer.Resizer().resize(source, result, how)
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(*size, -1)


def _around(pixels: Array, window: Box, *, margin: int) -> tuple[Array, Box]:
    """The pixels that a filter needs for `window`, and the window within them."""
    top, left = max(int(window.top) - margin, 0), max(int(window.left) - margin, 0)
    bottom, right = int(window.top + window.height) + margin, int(window.left + window.width) + margin
    return pixels[top:bottom, left:right], window._replace(top=window.top - top, left=window.left - left)


def _with_pillow(pixels: Array, window: Box, size: tuple[int, int], interpolation: str, *, gap: float = 2.0) -> Array:
    """Pillow widens its filters as it shrinks, so strokes survive. It first averages down to `gap` times the size."""
    height, width = size
    resample = Image.Resampling[interpolation.upper()]
    bottom, right = min(window.top + window.height, len(pixels)), min(window.left + window.width, pixels.shape[1])
    box = max(window.left, 0), max(window.top, 0), right, bottom
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3, 4):
        image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
        return np.asarray(image.resize((width, height), resample, box, reducing_gap=gap)).reshape(height, width, -1)
    images = (Image.fromarray(plane.astype(np.float32)) for plane in pixels.transpose(2, 0, 1))
    planes = [image.resize((width, height), resample, box) for image in images]
    result: Array = np.stack([np.asarray(plane) for plane in planes], axis=2)
    if pixels.dtype.kind in "iu":
        result = np.clip(np.rint(result), np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
    return np.asarray(result, pixels.dtype)
