"""From what a decoder gives to the colour mode and depth that were asked for."""

from typing import IO, Any

import cv2
import numpy as np
from PIL import Image

from keras_buckets.errors import ImageError
from keras_buckets.load.spec import ImageOptions, Pixels

_BITS_PER_SAMPLE, _PHOTOMETRIC = 258, 262
# ITU-R 601 luma, in Pillow's own fixed point, so that every path gives the same grey.
_LUMA = np.array([19595, 38470, 7471], np.uint64)


def from_pillow(image: Any, kind: str, file: IO[bytes], options: ImageOptions) -> Pixels:
    """Decode to grey, grey and alpha, RGB or RGBA, of 8 or 16 bits."""
    if image.mode.startswith(("I", "F")):
        return _deep_grey(image, kind)
    raw_mode = str(image.tile[0].args) if getattr(image, "tile", None) else ""
    keyed = image.info.get("transparency") if kind == "PNG" else None
    if ";16" in raw_mode and kind in ("PNG", "TIFF") and (options.dtype == "uint16" or keyed is not None):
        return _deep_colour(image, kind, file)
    if image.mode == "L" and isinstance(keyed, int):
        # Pillow stretches grey of 2 or 4 bits to 8, but not the value that marks transparency.
        grey = np.asarray(image)
        key = keyed * {"L;2": 85, "L;4": 17}.get(raw_mode, 1)
        return np.dstack([grey, np.where(grey == key, 0, 255).astype(np.uint8)])
    image.load()
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return with_channels(np.asarray(image if image.mode == mode else image.convert(mode)))


def _deep_grey(image: Any, kind: str) -> Pixels:
    tags = image.tag_v2 if kind == "TIFF" else {}
    bits = max(tags.get(_BITS_PER_SAMPLE, (16,)))
    if not (image.mode.startswith("I;16") or (image.mode == "I" and kind in ("PNG", "PPM"))):
        raise ImageError(
            f"its samples are {'floats' if image.mode == 'F' else 'signed or of 32 bits'}, which have no fixed "
            "black and white. Convert it to 8 or 16 bits"
        )
    grey = np.asarray(image).astype(np.uint16)
    if bits < 16:
        grey = np.rint(grey * (65535 / (2**bits - 1))).astype(np.uint16)
    if tags.get(_PHOTOMETRIC) == 0:  # White is zero; Pillow inverts only up to 8 bits.
        grey = ~grey
    if "transparency" in image.info:
        return np.dstack([grey, np.where(grey == image.info["transparency"], 0, 65535).astype(np.uint16)])
    return grey[:, :, None]


def _deep_colour(image: Image.Image, kind: str, file: IO[bytes]) -> Pixels:
    """Colour of 16 bits, of which Pillow keeps only the upper 8. OpenCV has the rest, if it agrees on those."""
    file.seek(0)
    deep: Any = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    coarse = with_channels(np.asarray(image))
    if deep is not None and deep.dtype == np.uint16 and deep.ndim == 3 and deep.shape[:2] == coarse.shape[:2]:
        deep = deep[:, :, [2, 1, 0, 3][: deep.shape[2]]]
        if np.array_equal(deep[:, :, :3] >> 8, coarse[:, :, :3]):
            return np.ascontiguousarray(deep)
    raise ImageError(f'this variant of 16-bit colour {kind} cannot be read at full depth. Use dtype="uint8"')


def with_channels(pixels: Pixels) -> Pixels:
    """With a channel axis."""
    return pixels[:, :, None] if pixels.ndim == 2 else pixels


def convert(pixels: Pixels, options: ImageOptions) -> Pixels:
    """Scale the depth, composite on white unless alpha is wanted, and add or merge channels."""
    if pixels.dtype != options.dtype:
        if options.dtype == "uint16":
            pixels = pixels * np.uint16(257)
        else:
            pixels = with_channels(cv2.convertScaleAbs(pixels, alpha=1 / 257))
    if pixels.shape[2] == options.channels:
        return pixels
    white = np.iinfo(pixels.dtype).max
    alpha = None
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[:, :, :-1], pixels[:, :, -1:]
        if options.channels != 4:
            ink = (white - pixels).astype(np.uint32) * alpha
            pixels = (white - (ink + white // 2) // white).astype(pixels.dtype)
    if options.channels == 1:
        return pixels if pixels.shape[2] == 1 else _grey(pixels)
    if pixels.shape[2] == 1:
        pixels = cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_GRAY2RGB)
    if options.channels == 3:
        return pixels
    return np.dstack([pixels, np.full_like(pixels[:, :, :1], white) if alpha is None else alpha])


def _grey(rgb: Pixels) -> Pixels:
    if rgb.dtype == np.uint8:
        return np.asarray(Image.fromarray(rgb).convert("L"))[:, :, None]
    grey: Pixels = ((rgb @ _LUMA + 0x8000) >> 16).astype(rgb.dtype)
    return grey[:, :, None]
