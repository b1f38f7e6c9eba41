"""Resampling, turning and padding pixels. Arrays are (height, width, channels)."""

import importlib.util
import math
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from keras_buckets.arrays import Array, Size, oriented_size, with_channels
from keras_buckets.errors import InputError
from keras_buckets.options import BACKGROUND, MEAN, REPEAT, SampleOptions
from keras_buckets.plan.warp import Box, Warp

_HALVE_FROM = 3.0  # At a lower ratio, halving would blur more than the triangle does.
_EXTRA_BLUR = 1.12  # A little more than the triangle's variance hides what the linear step would alias.
_FAINTEST_BLUR = 0.1  # A blur with less variance than this is skipped, since it would not show.
_SMALLEST_SIDE = 16
_SIZE_LIMIT = 2**15 - 1  # This is a limit of warpAffine.
_BILEVEL_FROM, _UNEVEN, STRETCHING = 1.8, 1.1, "stretching"
_HAS_RESIZER = importlib.util.find_spec("cykooz_resizer") is not None  # It has no wheels for Linux on Arm.
_TIE = 1e-6  # A centre on the edge between two pixels takes the later one, however it was rounded.
_ROTATIONS = {3: cv2.ROTATE_180, 6: cv2.ROTATE_90_CLOCKWISE, 8: cv2.ROTATE_90_COUNTERCLOCKWISE}
# For the mirrored orientations, the rotation that comes before a flip from left to right.
_MIRRORED = {2: 1, 4: 3, 5: 6, 7: 8}
_QUARTERS = {8: 1, 3: 2, 6: 3}
_OPENCV_DTYPES = (np.uint8, np.uint16, np.int32, np.float32)
# One of the FILLS, MEAN, a number, or a number for each channel.
Padding = str | float | tuple[float, ...]
_EDGE_SAMPLES = 64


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
    if how == STRETCHING or (how == "fast" and min(size) >= _SMALLEST_SIDE and max(ratios) > _UNEVEN * min(ratios)):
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


class Scaling(NamedTuple):
    """Pixels become `pixels * factors + offsets`. Each holds one number, or one for each channel."""

    factors: tuple[float, ...]
    offsets: tuple[float, ...]

    @classmethod
    def of(cls, options: SampleOptions) -> "Scaling | None":
        if not options.normalises:
            return None if options.rescale is None else cls((options.rescale,), (0.0,))
        if len(options.mean) != len(options.std) and min(len(options.mean), len(options.std)) > 1:
            raise InputError(f"mean has {len(options.mean)} values and std {len(options.std)}. Give one per channel.")
        mean, std = np.broadcast_arrays(options.mean, options.std)
        return cls(tuple(((options.rescale or 1) / std).tolist()), tuple((-mean / std).tolist()))

    def apply(self, pixels: Array, out: Array, channel: slice = slice(None)) -> Array:
        """Write to `out`, which has the channels last, or is only one `channel`."""
        factors, offsets = (np.array(each[channel] if len(each) > 1 else each, np.float32) for each in self)
        if len(factors) not in (1, out.shape[-1]):
            raise InputError(f"mean and std are for {len(factors)} channels, but a picture has {out.shape[-1]}.")
        if len(factors) > 1:  # NumPy is several times as fast on whole lines as on a few channels.
            factors, offsets = np.tile(factors, (out.shape[-2], 1)), np.tile(offsets, (out.shape[-2], 1))
        np.multiply(pixels, factors, out=out, dtype=np.float32)
        return np.add(out, offsets, out=out) if any(self.offsets) else out


class PixelForm(NamedTuple):
    """How a raster lies in a batch. A transform may change its `channels`, its `dtype` and the shade of its padding."""

    channels: int
    dtype: str
    filter: str = "nearest"
    has_alpha: bool = False
    padding: Padding = 0
    rescale: Scaling | None = None


def orient(pixels: Array, orientation: int) -> Array:
    if orientation == 1:
        return pixels
    if orientation in _MIRRORED:
        return np.ascontiguousarray(orient(pixels, _MIRRORED[orientation])[:, ::-1])
    if pixels.dtype not in _OPENCV_DTYPES or pixels.shape[2] > 4:
        return np.ascontiguousarray(np.rot90(pixels, _QUARTERS[orientation]))
    turned = cv2.rotate(pixels, _ROTATIONS[orientation])
    return turned.reshape(*turned.shape[:2], -1)


def warped(pixels: Array, warp: Warp, how: str | PixelForm, out: Array | None = None) -> Array:
    """The canvas of `warp`, by a filter or in a form. `pixels` show the whole image, at `warp.size` or smaller."""
    _, _, interpolation, alpha, pad_value, rescale = PixelForm(0, "", how) if isinstance(how, str) else how
    wanted = oriented_size(warp.target.rounded_size(), warp.orientation)
    if pixels.shape[:2] != wanted or warp.window != (0, 0, *oriented_size(warp.size, warp.orientation)):
        window = warp.window if warp.orientation == 1 else warp.inverse().target  # It is turned last, when it is small.
        window = window.scaled(pixels.shape[0] / warp.size[0], pixels.shape[1] / warp.size[1])
        only_cut = window.rounded_size() == wanted and all(abs(edge - round(edge)) < 1e-6 for edge in window)
        pixels = pixels[window.slices()] if only_cut else resize(pixels, window, wanted, interpolation, alpha=alpha)
    pixels = orient(pixels, warp.orientation)
    if out is None:
        if pixels.shape[:2] == warp.canvas and rescale is None:
            return pixels
        out = np.empty((*warp.canvas, pixels.shape[2]), pixels.dtype if rescale is None else np.float32)
    rows, columns = warp.target.slices()
    write(pixels, out if pixels.shape == out.shape else out[rows, columns], rescale)
    if pixels.shape != out.shape:
        pad(out, rows, columns, pad_value, rescale)
    return out


def write(pixels: Array, out: Array, rescale: Scaling | None = None, channel: slice = slice(None)) -> None:
    """Copy `pixels` to `out`, which may be a view of a channels-first batch, and rescale them."""
    if out.shape[2] > 1 and out.strides[2] > out.strides[0] and (not rescale or len(rescale[0]) in (1, out.shape[2])):
        # OpenCV separates channels several times as fast as NumPy's strided copy.
        fast = pixels.dtype in (np.uint8, np.uint16, np.float32) and out.shape[2] <= 4
        for at, plane in enumerate(cv2.split(pixels) if fast else pixels.transpose(2, 0, 1)):
            write(plane[:, :, None], out[:, :, at : at + 1], rescale, slice(at, at + 1))
    elif rescale is None:
        out[...] = pixels
    else:
        rescale.apply(pixels, out, channel)


def pad(canvas: Array, rows: slice, columns: slice, fill: Padding, rescale: Scaling | None = None) -> None:
    """Fill the `canvas` around the image that lies in these `rows` and `columns`. A number is rescaled too."""
    if fill == REPEAT:
        _repeat(canvas[rows].swapaxes(0, 1), columns)
        _repeat(canvas, rows)
        return
    value = _background(canvas[rows, columns]) if fill == BACKGROUND else np.asarray(0 if fill == MEAN else fill)
    if rescale is not None and not isinstance(fill, str):
        value = rescale.apply(value, np.empty_like(canvas[0, :1]))
    # NumPy copies whole lines several times as fast as it broadcasts a few channels.
    line = np.empty_like(canvas[0])
    line[...] = value
    canvas[: rows.start] = canvas[rows.stop :] = line
    canvas[rows, : columns.start], canvas[rows, columns.stop :] = line[: columns.start], line[columns.stop :]


def _repeat(canvas: Array, filled: slice) -> None:
    """Continue the `filled` part of the first axis periodically to both ends."""
    start, stop, period = filled.start, filled.stop, filled.stop - filled.start
    while start or stop < len(canvas):
        periods = (stop - start) // period * period
        before, after = min(start, periods), min(len(canvas) - stop, periods)
        canvas[start - before : start] = canvas[start + periods - before : start + periods]
        canvas[stop : stop + after] = canvas[stop - periods : stop - periods + after]
        start, stop = start - before, stop + after


def _background(image: Array) -> Array:
    """For each channel, the median of the pixels along the image's four edges."""
    down, across = -(-len(image) // _EDGE_SAMPLES), -(-image.shape[1] // _EDGE_SAMPLES)
    edges = np.concatenate([image[0, ::across], image[-1, ::across], image[::down, 0], image[::down, -1]])
    edges.sort(axis=0, kind="stable")  # For whole numbers this is a radix sort, which is quicker than a partition.
    return np.asarray(edges[len(edges) // 2])
