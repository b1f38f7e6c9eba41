"""Undoing a batch's geometry in a model's outputs: cutting off the padding, or going back to the files' own pixels."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from keras_buckets.errors import InputError
from keras_buckets.fields.options import FieldOptions
from keras_buckets.options import Options
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.geometry import warped
from keras_buckets.plan.box_formats import from_xyxy, to_xyxy
from keras_buckets.plan.warp import Box, Size, Warp

# The possible numbers of output cells for each pixel of the batch, with the likelier ones first.
_STRIDES = sorted(range(2, 65), key=lambda stride: stride.bit_count() > 1)
_SCALES = [*map(Fraction, range(1, 17)), *(Fraction(1, stride) for stride in _STRIDES)]
_LEAST_HEAT_MAP = 4  # A smaller array that ends in 2, 3 or 4 numbers is a list of points or boxes.


class OutputGeometry:
    """`fields` are the user's, which name the `label_mode` even where the table has no labels."""

    def __init__(self, fields: FieldOptions, options: Options, *, original_size: bool) -> None:
        self._modes = [mode for _, mode, _ in fields.outputs().values()]
        self._box_format, self._channels_first = fields.bounding_box_format, options.batch.channels_first
        self._original_size = original_size
        if original_size and options.sample.output_size is not None:
            raise InputError(
                "original_size cannot undo a transform that changes sizes. Predict with like(table, transform=None), "
                "and size the images with min_side, max_side or shapes."
            )

    def restored(self, columns: list[list[Any]], keys: list[Any], warps: Sequence[Warp]) -> list[list[Any]]:
        """Each column is one of the model's outputs for all rows, with `None` for a row that was skipped."""
        undo: list[Any] = [self._undoing_pixels(column, warps) for column in columns]
        if self._original_size:
            for mode, lengths, function in (("boxes", (4,), self._boxes), ("keypoints", (2, 3), _points)):
                if (
                    mode in self._modes
                    and (number := _coordinates_among(columns, keys, mode, lengths, undo)) is not None
                ):
                    undo[number] = function
            if not any(undo) and any(warps):
                raise InputError(
                    "original_size=True needs an output that lies on the pixels at a whole scale, or with label_mode "
                    '"boxes" or "keypoints" one that holds them. The model gave shapes such as '
                    f"{[_first(column).shape for column in columns]} for an image."
                )
        return [
            [
                value if None in (function, warp) else function(value, warp)
                for value, warp in zip(column, warps, strict=True)
            ]
            for column, function in zip(columns, undo, strict=True)
        ]

    def _undoing_pixels(self, column: list[Any], warps: Sequence[Warp]) -> Any:
        """Return a function that restores one value, if all of the column's values lie on the pixels at one scale."""
        cases = {(value.shape, warp.canvas) for value, warp in zip(column, warps, strict=True) if warp is not None}
        axes = min((len(shape) for shape, _ in cases), default=0)
        if axes < 2 or (axes == 2 and {"text", "boxes", "keypoints"} & set(self._modes)):
            return None
        # A strided layer rounds a side up or down. With two axes, a table of numbers could fit that by chance.
        for rounding in (Fraction, math.ceil, math.floor) if axes > 2 else (Fraction,):
            for scale in _SCALES:
                for start in (1, 0) if self._channels_first and axes == 3 else (0,):
                    if all(
                        shape[start : start + 2] == (rounding(height * scale), rounding(width * scale))
                        for shape, (height, width) in cases
                    ):
                        return lambda value, warp: self._pixels(value, warp, scale, start)
        return None

    def _pixels(self, value: Pixels, warp: Warp, scale: Fraction, start: int) -> Pixels:
        """The height and width of `value` are its axes from `start`."""
        value = np.moveaxis(value, (start, start + 1), (0, 1))
        top, left, height, width = (round(number) * scale for number in warp.target)
        first = min(math.floor(top), len(value) - 1), min(math.floor(left), value.shape[1] - 1)
        value = value[first[0] : math.ceil(top + height), first[1] : math.ceil(left + width)]
        if self._original_size:
            target = Box(*map(float, (top - first[0], left - first[1], height, width)))
            factor = math.ceil(scale)  # An output with a higher resolution than the input keeps that factor.
            on_cells = warp.scaled(factor)._replace(target=target, canvas=value.shape[:2])
            value = _resampled(value, _on_whole_pixels(on_cells.inverse()))
        return np.moveaxis(value, (0, 1), (start, start + 1))

    def _boxes(self, value: Pixels, warp: Warp) -> Pixels:
        corners = to_xyxy(value.astype(np.float64), self._box_format, warp.canvas).reshape(*value.shape[:-1], 2, 2)
        corners = np.sort(warp.inverse().points(corners), axis=-2).clip(0, warp.size[::-1])
        boxes = from_xyxy(corners.reshape(value.shape), self._box_format, warp.size)
        return np.where((value == -1).all(axis=-1, keepdims=True), -1, boxes).astype(np.float32)


def _points(value: Pixels, warp: Warp) -> Pixels:
    points = np.concatenate([warp.inverse().points(value[..., :2].astype(np.float64)), value[..., 2:]], axis=-1)
    return np.where(value.any(axis=-1, keepdims=True), points, 0).astype(np.float32)


def _first(column: list[Any]) -> Any:
    return next((value for value in column if value is not None), np.zeros(0))


def _coordinates_among(
    columns: list[list[Any]], keys: list[Any], mode: str, lengths: tuple[int, ...], on_pixels: list[Any]
) -> int | None:
    """Which output holds the boxes or keypoints: the one under that key, or else the only one of their shape."""
    if mode in keys:
        return keys.index(mode)
    shapes = [_first(column).shape for column in columns]
    fitting = [
        number
        for number, shape in enumerate(shapes)
        if shape and shape[-1] in lengths and not (on_pixels[number] and min(shape[:2]) >= _LEAST_HEAT_MAP)
    ]
    if len(fitting) > 1:
        raise InputError(f"Several outputs could be the {mode}: {shapes}. Return a dict that has the key {mode!r}.")
    return fitting[0] if fitting else None


def _on_whole_pixels(warp: Warp) -> Warp:
    """The nearest warp whose target has whole edges, and whose window lies within its image."""
    low, high = np.rint(warp.target.corners()).clip(0, warp.canvas[::-1])
    low = np.minimum(low, np.array(warp.canvas[::-1]) - 1)
    edges = np.stack([low, np.maximum(high, low + 1)])
    scale, offset = warp.scale_and_offset()
    oriented: Size = warp.size[::-1] if warp.orientation > 4 else warp.size
    window = ((edges - offset) / scale).clip(0, oriented[::-1])
    return warp._replace(window=Box.between(window), target=Box.between(edges))


def _resampled(value: Pixels, warp: Warp) -> Pixels:
    """Floats are interpolated. Whole numbers may be classes, so they get the nearest one. Unseen parts are zero."""
    smooth = value.dtype.kind == "f"
    flat = value.reshape(*value.shape[:2], -1).astype(np.float32 if smooth else np.int32)
    result = warped(flat, warp, "bilinear" if smooth else "nearest")
    return result.reshape(*warp.canvas, *value.shape[2:]).astype(value.dtype)
