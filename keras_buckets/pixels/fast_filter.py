"""The filter named "fast": nearly Pillow's antialiased bilinear, from steps that OpenCV does quickly.

Pillow's filter is a triangle that widens with the ratio. Here the image is halved while the ratio is large, blurred
by what is then missing from that triangle's variance, and brought to its size by one linear step.
"""

import math

import cv2
import numpy as np

from keras_buckets.arrays import Array, with_channels
from keras_buckets.plan.warp import Box

_HALVE_FROM = 3.0  # At a lower ratio, halving would blur more than the triangle does.
_EXTRA_BLUR = 1.12  # A little more than the triangle's variance hides what the linear step would alias.
_FAINTEST_BLUR = 0.1  # A blur with less variance than this is skipped, since it would not show.
_SMALLEST_SIDE = 16
_SIZE_LIMIT = 2**15 - 1  # This is a limit of warpAffine.
_BILEVEL_FROM = 1.8


def suits(pixels: Array, window: Box, size: tuple[int, int]) -> bool:
    """The steps differ from Pillow's filter for alpha, tiny results, and bilevel pages that are hardly shrunk."""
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


def resize(pixels: Array, window: Box, size: tuple[int, int], *, reduced: bool = False) -> Array:
    """The `window` of `pixels` at (height, width). `reduced` pixels are means of blocks, as a JPEG decoder gives."""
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
