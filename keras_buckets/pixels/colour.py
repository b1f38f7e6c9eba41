"""From what a decoder gives to the colour mode and depth that were asked for."""

import cv2
import numpy as np
from PIL import Image

from keras_buckets.arrays import Array, with_channels

# ITU-R 601 luma, in Pillow's own fixed point, so that every path gives the same grey.
_LUMA = np.array([19595, 38470, 7471], np.uint64)


def convert(pixels: Array, channels: int, dtype: str) -> Array:
    """Scale the depth, composite on white unless alpha is wanted, and add or merge channels."""
    if pixels.dtype != dtype:
        if dtype == "uint16":
            pixels = pixels * np.uint16(257)
        else:
            pixels = with_channels(cv2.convertScaleAbs(pixels, alpha=1 / 257))
    if pixels.shape[2] == channels:
        return pixels
    white = np.iinfo(pixels.dtype).max
    alpha = None
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[:, :, :-1], pixels[:, :, -1:]
        if channels != 4:
            ink = (white - pixels).astype(np.uint32) * alpha
            pixels = (white - (ink + white // 2) // white).astype(pixels.dtype)
    if channels == 1:
        return pixels if pixels.shape[2] == 1 else _grey(pixels)
    if pixels.shape[2] == 1:
        pixels = cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_GRAY2RGB)
    if channels == 3:
        return pixels
    return np.dstack([pixels, np.full_like(pixels[:, :, :1], white) if alpha is None else alpha])


def _grey(rgb: Array) -> Array:
    if rgb.dtype == np.uint8:
        return np.asarray(Image.fromarray(rgb).convert("L"))[:, :, None]
    return np.asarray((rgb @ _LUMA + 0x8000) >> 16, rgb.dtype)[:, :, None]
