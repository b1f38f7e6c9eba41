"""Keypoints: the same number of points on each object."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_buckets.arrays import IntArray, starts_of
from keras_buckets.errors import InputError
from keras_buckets.fields.base import Call, Field, Given, TransformError
from keras_buckets.fields.layout import ArraySpec
from keras_buckets.fields.objects import MIRRORED_COPIES
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.image_ref import ImageRef
from keras_buckets.pixels.reader import Reader
from keras_buckets.plan.warp import Size, Warp

_ROUNDING = 1e-6


@dataclass(frozen=True)
class PointPlaces:
    """See `Spatial`. The value is (objects, points, 3). A point with visibility 0 lies at (0, 0)."""

    most: int
    points: int
    keyword = "keypoints"

    def spec(self, canvas: Size) -> ArraySpec:
        return ArraySpec((self.most, self.points, 3), "float32")

    def read(self, cell: Any, ref: ImageRef, reader: Reader) -> Pixels:
        return np.asarray(cell)

    def warp(self, value: Pixels, warp: Warp, out: Pixels | None = None) -> Pixels:
        xy, (low, high) = warp.points(value[:, :, :2]), warp.target.corners()
        inside = ((xy >= low - _ROUNDING) & (xy <= high + _ROUNDING)).all(axis=2, keepdims=True)
        moved = np.where(inside & (value[:, :, 2:] > 0), np.concatenate([xy, value[:, :, 2:]], axis=2), 0)
        if out is not None:
            out[: len(moved)], out[len(moved) :] = moved, 0
        return moved

    def to_transform(self, value: Pixels, call: Call) -> dict[str, Any]:
        """The visible points as pixel numbers. A last column numbers them, because a transform drops some."""
        letters, flat = call.style.point_format, value.reshape(-1, 3)
        numbers = np.flatnonzero(flat[:, 2] > 0)
        points = np.zeros((len(numbers), len(letters) + 1))
        xy = (flat[numbers, :2] - 0.5).clip(0, np.array(call.before[::-1]) - 1)
        points[:, [letters.index("x"), letters.index("y")]], points[:, -1] = xy, numbers
        return {"keypoints": points, **dict.fromkeys(call.style.point_labels, numbers % self.points)}

    def from_transform(self, result: Mapping[str, Any], value: Pixels, call: Call) -> Pixels:
        letters, flat = call.style.point_format, value.reshape(-1, 3)
        moved = np.zeros_like(flat)
        try:
            points = np.asarray(result["keypoints"], np.float64)
            if len(points):
                numbers = np.rint(points[:, len(letters)]).astype(np.int64)
                if len(np.unique(numbers)) < len(numbers):
                    raise TransformError(f"gave one keypoint several times. {MIRRORED_COPIES}")
                moved[numbers, :2] = points[:, [letters.index("x"), letters.index("y")]] + 0.5
                moved[numbers, 2] = flat[numbers, 2]
        except (KeyError, IndexError, ValueError):
            raise TransformError("must return 'keypoints' with their last column, which numbers them.") from None
        return moved.reshape(value.shape)


class Keypoints(Field):
    """`label_mode="keypoints"`."""

    usual_column = "keypoints"

    def __init__(self, given: Given) -> None:
        columns, column = given.columns, given.column
        if column == "label" and not columns.holds_arrays(column):  # It holds the objects' classes.
            column = "keypoints"
        self._points, self._counts = columns.arrays(column, (None, 3), "objects, each a list of [x, y, visibility]")
        if not self._points.size:
            raise InputError(f"The column {column!r} holds no keypoint at all. To predict, pass label_mode=None.")
        self._starts = starts_of(self._counts)
        self.spatial = PointPlaces(int(self._counts.max()), self._points.shape[1])

    def take(self, rows: IntArray) -> Any:
        runs = zip(self._starts[rows].tolist(), self._counts[rows].tolist(), strict=True)
        return [self._points[start : start + count] for start, count in runs]

    def identity(self) -> tuple[Any, ...]:
        return self._points.astype(np.float32), self._counts
