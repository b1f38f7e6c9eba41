"""Reading a model's outputs: scores as probabilities, and pixels and places without the batch's geometry."""

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from keras_buckets.arrays import Array, oriented_size
from keras_buckets.box_formats import from_xyxy, to_xyxy
from keras_buckets.errors import InputError
from keras_buckets.options import Options
from keras_buckets.pixels.geometry import warped
from keras_buckets.plan.warp import Box, Warp

# The possible numbers of output cells for each pixel of the batch, with the likelier ones first.
_STRIDES = sorted(range(2, 65), key=lambda stride: stride.bit_count() > 1)
_SCALES = [*map(Fraction, range(1, 17)), *(Fraction(1, stride) for stride in _STRIDES)]
_ROUNDINGS: list[Any] = [Fraction, math.ceil, math.floor]  # A strided layer rounds a side up or down.

Path = tuple[Any, ...]  # The keys and positions that lead to one of a model's outputs.
Outputs = dict[Path, list[Any]]  # Each holds an array for each row, or `None` for a row that was skipped.


def first_shape(column: list[Any]) -> tuple[int, ...]:
    return next((value.shape for value in column if value is not None), ())


class Restorer:
    """Undoes the `warps` of all rows. `changed` says whether it has found anything to undo."""

    def __init__(self, warps: Sequence[Any], options: Options, *, original_size: bool) -> None:
        self._warps, self.original_size, self.changed = warps, original_size, False
        self._box_format, self._channels_first = options.fields.bounding_box_format, options.batch.channels_first

    def unmatched(self, outputs: Outputs, keys: Any = None, *, channels: bool = True, convert: Any = None) -> Outputs:
        """Restore the outputs that lie on the pixels, and those whose own or given `keys` say that they are places.

        One without an axis of `channels` counts only if that is false. `convert(values, warp)`
        gives values the units that they have after a warp.
        """
        restored = dict(outputs)
        for path, column in outputs.items():
            key = (keys or {}).get(path, path[-1] if path else None)
            length, undo = first_shape(column)[-1:], None
            if (key, length) == ("boxes", (4,)) or (key == "keypoints" and length in ((2,), (3,))):
                undo = (self._boxes if key == "boxes" else _points) if self.original_size else None
            elif found := self.scale_of(column, channels=channels):
                undo = functools.partial(self._pixels, scale=found[0], start=found[1], convert=convert)
            if undo is not None:
                pairs, self.changed = zip(column, self._warps, strict=True), True
                restored[path] = [None if warp is None else undo(value, warp) for value, warp in pairs]
        return restored

    def planes(self, outputs: Outputs) -> Outputs:
        """Restore outputs whose last two axes are the height and the width."""
        restored = dict(outputs)
        for path, column in outputs.items():
            if found := self.scale_of(column, start=len(first_shape(column)) - 2):
                pairs, self.changed = zip(column, self._warps, strict=True), True
                restored[path] = [warp and self._pixels(value, warp, *found) for value, warp in pairs]
        return restored

    def scale_of(self, column: list[Any], *, channels: bool = True, start: int = -1) -> tuple[Fraction, int] | None:
        """If all values lie on the pixels: their cells for each pixel of the batch, and the axis of their height."""
        cases = {(value.shape, warp.canvas) for value, warp in zip(column, self._warps, strict=True) if warp}
        axes = min((len(shape) for shape, _ in cases), default=0)
        starts = () if axes < 2 + channels else (1, 0) if self._channels_first and axes == 3 else (0,)
        for rounding, scale, at in itertools.product(_ROUNDINGS, _SCALES, starts if start < 0 else (start,)):
            if all(shape[at : at + 2] == (rounding(h * scale), rounding(w * scale)) for shape, (h, w) in cases):
                return scale, at
        return None

    def _pixels(self, value: Array, warp: Warp, scale: Fraction, start: int, convert: Any = None) -> Array:
        """The height and width of `value` are its axes from `start`."""
        value = np.moveaxis(value, (start, start + 1), (0, 1))
        top, left, height, width = (round(number) * scale for number in warp.target)
        first = min(math.floor(top), len(value) - 1), min(math.floor(left), value.shape[1] - 1)
        value = value[first[0] : math.ceil(top + height), first[1] : math.ceil(left + width)]
        if self.original_size:
            target = Box(*map(float, (top - first[0], left - first[1], height, width)))
            factor = math.ceil(scale)  # An output with a higher resolution than the input keeps that factor.
            on_cells = warp.scaled(factor)._replace(target=target, canvas=value.shape[:2])
            value = _resampled(value, _on_whole_pixels(on_cells.inverse()))
            if convert is not None:
                value = convert(value.reshape(*value.shape[:2], -1), warp.inverse()).reshape(value.shape)
        return np.moveaxis(value, (0, 1), (start, start + 1))

    def _boxes(self, value: Array, warp: Warp) -> Array:
        corners = to_xyxy(value.astype(np.float64), self._box_format, warp.canvas).reshape(*value.shape[:-1], 2, 2)
        corners = np.sort(warp.inverse().points(corners), axis=-2).clip(0, warp.size[::-1])
        boxes = from_xyxy(corners.reshape(value.shape), self._box_format, warp.size)
        return np.where((value == -1).all(axis=-1, keepdims=True), -1, boxes).astype(np.float32)


def _points(value: Array, warp: Warp) -> Array:
    points = np.concatenate([warp.inverse().points(value[..., :2].astype(np.float64)), value[..., 2:]], axis=-1)
    return np.where(value.any(axis=-1, keepdims=True), points, 0).astype(np.float32)


def _on_whole_pixels(warp: Warp) -> Warp:
    """The nearest warp whose target has whole edges, and whose window lies within its image."""
    low, high = np.rint(warp.target.corners()).clip(0, warp.canvas[::-1])
    low = np.minimum(low, np.array(warp.canvas[::-1]) - 1)
    edges = np.stack([low, np.maximum(high, low + 1)])
    scale, offset = warp.scale_and_offset()
    window = ((edges - offset) / scale).clip(0, oriented_size(warp.size, warp.orientation)[::-1])
    return warp._replace(window=Box.between(window), target=Box.between(edges))


def _resampled(value: Array, warp: Warp) -> Array:
    """Floats are interpolated. Whole numbers may be classes, so they get the nearest one. Unseen parts are zero."""
    smooth = value.dtype.kind == "f"
    if not value.size:
        return np.zeros((*warp.canvas, *value.shape[2:]), value.dtype)
    flat = value.reshape(*value.shape[:2], -1).astype(np.float32 if smooth else np.int32)
    result = warped(flat, warp, "bilinear" if smooth else "nearest")
    return result.reshape(*warp.canvas, *value.shape[2:]).astype(value.dtype)


class Scoring(NamedTuple):
    """How many classes `predict_table` gives, and whether the scores are logits, if that is known."""

    top_k: int
    from_logits: bool | None

    def chances(self, scores: Array, *, exclusive: bool, needed: bool = False) -> Array:
        """The probabilities of classes that are `exclusive` or not. They are NaN if unknown and not `needed`."""
        if self.from_logits is None and needed:
            problem = "The answer depends on whether the scores are logits or probabilities, which is unknown."
            raise InputError(f"{problem} Pass from_logits=True or False (--from-logits or --no-from-logits).")
        if self.from_logits is None:
            return np.full_like(scores, np.nan)
        if self.from_logits and exclusive:
            powers = np.exp(scores - scores.max(axis=1, keepdims=True))
            return np.asarray(powers / powers.sum(axis=1, keepdims=True))
        if not self.from_logits and ((scores < -1e-3) | (scores > 1 + 1e-3)).any():
            problem = f"The scores should be probabilities, but range from {scores.min():.3g} to {scores.max():.3g}."
            raise InputError(f"{problem} If they are logits, pass from_logits=True.")
        return 0.5 * (1 + np.tanh(scores / 2)) if self.from_logits else scores


def as_matrix(outputs: list[Array], widths: Sequence[int], what: str) -> Array:
    """The outputs of all rows, which must have one of these lengths."""
    shapes = {row.shape for row in outputs}
    if not any(shapes <= {(width,)} or (width == 1 and shapes == {()}) for width in widths):
        found = (len(outputs), *shapes.pop()) if len(shapes) == 1 else "outputs of varying size"
        raise InputError(f"predict_table needs {what}, but the model gave {found}. Use predict.")
    return np.array(outputs, np.float64).reshape(len(outputs), outputs[0].size if outputs else widths[0])
