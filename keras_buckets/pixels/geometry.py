"""Applying geometry to pixels. Arrays are (height, width, channels)."""

from typing import NamedTuple

import cv2
import numpy as np

from keras_buckets.arrays import Array, oriented_size
from keras_buckets.errors import InputError
from keras_buckets.options import BACKGROUND, MEAN, REPEAT, SampleOptions
from keras_buckets.pixels.resize import resize
from keras_buckets.plan.warp import Warp

_ROTATIONS = {3: cv2.ROTATE_180, 6: cv2.ROTATE_90_CLOCKWISE, 8: cv2.ROTATE_90_COUNTERCLOCKWISE}
# For the mirrored orientations, the rotation that comes before a flip from left to right.
_MIRRORED = {2: 1, 4: 3, 5: 6, 7: 8}
_QUARTERS = {8: 1, 3: 2, 6: 3}
_OPENCV_DTYPES = (np.uint8, np.uint16, np.int32, np.float32)
# One of the FILLS, MEAN, a number, or a number for each channel.
Padding = str | float | tuple[float, ...]
_EDGE_SAMPLES = 64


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
    """Apply an EXIF orientation."""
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
    """Fill the `canvas` around the image that lies in these `rows` and `columns`. Numbers are rescaled as its pixels.

    >>> line = np.array([0, 0, 0, 1, 2, 0, 0, 0]).reshape(1, 8, 1)
    >>> pad(line, slice(0, 1), slice(3, 5), REPEAT)
    >>> line.ravel().tolist()
    [2, 1, 2, 1, 2, 1, 2, 1]
    """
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
    down, across = (-(-side // _EDGE_SAMPLES) for side in image.shape[:2])
    edges = np.concatenate([image[0, ::across], image[-1, ::across], image[::down, 0], image[::down, -1]])
    return np.asarray(np.partition(edges, len(edges) // 2, axis=0)[len(edges) // 2])
