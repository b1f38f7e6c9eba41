"""Detection: boxes, each with a class."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_buckets.arrays import IntArray, first_true, starts_of
from keras_buckets.errors import InputError
from keras_buckets.fields.base import Call, Field, Finishing, Given, TransformError, Weights
from keras_buckets.fields.layout import ArraySpec
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.image_ref import ImageRef
from keras_buckets.pixels.reader import Reader
from keras_buckets.plan.box_formats import from_xyxy, to_xyxy
from keras_buckets.plan.warp import Size, Warp

_THINNEST = 0.01  # A box that is thinner than this share of a pixel is only a rounding error, and is dropped.
_INSET = 1e-6  # Albumentations refuses a box that its own rounding takes over the edge.
_ALBUMENTATIONS = {"pascal_voc": "xyxy", "coco": "xywh", "yolo": "rel_center_xywh", "albumentations": "rel_xyxy"}
MIRRORED_COPIES = "A mirrored border copies objects: give the steps border_mode=cv2.BORDER_CONSTANT."


@dataclass(frozen=True)
class BoxCorners:
    """See `Spatial`. The value has a row for each box: x1, y1, x2, y2 and the class number."""

    most: int
    keyword = "bboxes"

    def spec(self, canvas: Size) -> ArraySpec:
        return ArraySpec((self.most, 5), "float32")

    def read(self, cell: Any, ref: ImageRef, reader: Reader) -> Pixels:
        return np.asarray(cell)

    def warp(self, value: Pixels, warp: Warp, out: Pixels | None = None) -> Pixels:
        corners = np.sort(warp.points(value[:, :4].reshape(-1, 2, 2)), axis=1).clip(*warp.target.corners())
        kept = (corners[:, 1] - corners[:, 0]).min(axis=1) > _THINNEST
        moved: Pixels = np.concatenate([corners.reshape(-1, 4), value[:, 4:]], axis=1)[kept]
        if out is not None:
            out[: len(moved)], out[len(moved) :] = moved, -1
        return moved

    def to_transform(self, value: Pixels, call: Call) -> dict[str, Any]:
        sides, style = np.array(call.before[::-1] * 2), call.style
        boxes = value[:, :4].clip(sides * _INSET, sides * (1 - _INSET))
        boxes = from_xyxy(boxes, _ALBUMENTATIONS[style.box_format], call.before)
        if style.box_labels:
            return {"bboxes": boxes, **{name: value[:, 4].astype(np.int64) for name in style.box_labels}}
        return {"bboxes": np.concatenate([boxes, value[:, 4:]], axis=1)}

    def from_transform(self, result: Mapping[str, Any], value: Pixels, call: Call) -> Pixels:
        style = call.style
        try:
            boxes = np.asarray(result["bboxes"], np.float64)
            if not len(boxes):
                return value[:0]
            labels = np.asarray(result[style.box_labels[0]]) if style.box_labels else boxes[:, 4]
            moved = np.column_stack([to_xyxy(boxes, _ALBUMENTATIONS[style.box_format], call.after), labels])
        except (KeyError, IndexError, ValueError):
            raise TransformError("must return 'bboxes' with their classes, in the form in which it got them.") from None
        if len(moved) > self.most:
            raise TransformError(
                f"made {len(moved)} boxes of {len(value)}, but batches have room for {self.most}, the most in any row. "
                + MIRRORED_COPIES
            )
        return moved


class Boxes(Field):
    """`label_mode="boxes"`. `y_col` may name the boxes or their classes; the other is `boxes` or `label`."""

    usual_column = "boxes"
    holds_class_numbers = True

    def __init__(self, given: Given) -> None:
        columns, self._format = given.columns, given.options.bounding_box_format
        of_boxes, of_labels = given.column, "label"
        if given.column != "boxes" and columns.has("boxes") and not columns.holds_arrays(given.column):
            of_boxes, of_labels = "boxes", given.column
        if of_labels == "label" and columns.has("box_label") and not columns.holds_lists("label"):
            of_labels = "box_label"  # The images have a label of their own.
        boxes, self._counts = columns.arrays(of_boxes, (4,), "boxes as [x1, y1, x2, y2]")
        self._starts = starts_of(self._counts)
        if (box := first_true((boxes[:, 2] < boxes[:, 0]) | (boxes[:, 3] < boxes[:, 1]))) is not None:
            raise InputError(
                f"{columns.place(int(np.searchsorted(self._starts, box, 'right')) - 1)}: the box "
                f"{boxes[box].tolist()} ends before it begins. The table holds [x1, y1, x2, y2] in pixels; "
                "bounding_box_format describes only y."
            )
        if len(boxes) and 0 < boxes.max() <= 1 and (boxes % 1).any():
            raise InputError(f"The boxes in {of_boxes!r} all lie between 0 and 1. Multiply them by width and height.")
        if columns.has(of_labels) or of_labels != "label":
            labels, counts, self.class_names = columns.class_lists(of_labels, given.class_names, None)
            if (row := first_true(counts != self._counts)) is not None:
                raise InputError(
                    f"{columns.place(row)} has {self._counts[row]} boxes but {counts[row]} classes in {of_labels!r}. "
                    "Give a list with one class for each box."
                )
        else:
            labels, self.class_names = np.zeros(len(boxes), np.int64), list(given.class_names or ["object"])
            if len(self.class_names) > 1:
                raise InputError("The table has boxes, but no column 'label' with their classes. Name it with y_col=.")
        self._boxes = np.column_stack([boxes, labels])
        self.spatial = BoxCorners(max(int(self._counts.max()), 1))

    def take(self, rows: IntArray) -> Any:
        runs = zip(self._starts[rows].tolist(), self._counts[rows].tolist(), strict=True)
        return [self._boxes[start : start + count] for start, count in runs]

    def identity(self) -> tuple[Any, ...]:
        return self._boxes.astype(np.float32), self._counts, self._format

    def finish(self, y: Pixels, batch: Finishing) -> tuple[Any, Weights | None]:
        boxes = np.where(y[:, :, 4:] < 0, -1, from_xyxy(y, self._format, batch.canvas))
        return {"boxes": np.ascontiguousarray(boxes, np.float32), "labels": y[:, :, 4].astype(np.int32)}, batch.weights
