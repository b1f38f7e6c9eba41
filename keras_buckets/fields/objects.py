"""Objects with their boxes, classes, keypoints and outlines, which are kept or dropped together.

An outline is a list of polygons, each as x, y, x, y and so on; or COCO's dict of run lengths; or a mask that is drawn.
"""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
import xxhash
from pycocotools import mask as coco

from keras_buckets.arrays import Array, IntArray, Size, first_true, object_column, starts_of
from keras_buckets.box_formats import from_xyxy, to_xyxy
from keras_buckets.errors import InputError, counted, listing, warn
from keras_buckets.fields import base
from keras_buckets.fields.base import ArraySpec, BatchContext, Columns, TransformCall, TransformError
from keras_buckets.fields.restoring import Outputs, Restorer, first_shape
from keras_buckets.pixels.geometry import resize, warped
from keras_buckets.plan.warp import Box, Warp

# Some of "boxes", "labels" and "keypoints", each with an entry for each object of one image.
Parts = dict[str, Array]

_THINNEST = 0.01  # A box that is thinner than this share of a pixel is only a rounding error, and is dropped.
_NEAR = 0.05  # A helper at this distance is hardly ever cut off without its point.
_INSET = 1e-6  # Albumentations refuses a box that its own rounding takes over the edge.
_ALBUMENTATIONS = {"pascal_voc": "xyxy", "coco": "xywh", "yolo": "rel_center_xywh", "albumentations": "rel_xyxy"}
_MIRRORED_COPIES = "A mirrored border copies objects: give the steps border_mode=cv2.BORDER_CONSTANT."
_EMPTY = {"boxes": -1, "labels": -1, "keypoints": 0}
_LEAST_HEAT_MAP = 4  # A smaller array that ends in 2, 3 or 4 numbers is a list of points or boxes.


def draw(outline: Any, warp: Warp, out: Array, value: int = 1, stride: int = 1) -> bool:
    """Give the `value` to the cells of `out` whose centres lie in the outline, and tell whether there are any."""
    if isinstance(outline, list):
        polygons = [warp.points(polygon.reshape(-1, 2)) / stride for polygon in outline]
        points, limits = np.concatenate(polygons), np.ceil(warp.target.corners() / stride - 0.5)
        low, high = np.floor(points.min(axis=0)).clip(*limits), np.ceil(points.max(axis=0)).clip(*limits)
        out = out[Box.between(np.stack([low, high])).slices()]
        if not out.size:
            return False
        # Only the outline's own box is drawn. It is transposed, because the library's masks lie column by column.
        runs = coco.frPyObjects([(polygon - low)[:, ::-1].ravel() for polygon in polygons], *out.shape[::-1])
        inside = coco.decode(coco.merge(runs)).T
    else:
        plane = (coco.decode(outline) if isinstance(outline, dict) else outline)[:, :, None]
        if stride == 1:  # Then the padding need not be made.
            size, out = warp.target.rounded_size(), out[warp.target.slices()]
            inside = warped(plane, warp._replace(target=Box(0, 0, *size), canvas=size), "nearest")[:, :, 0]
        else:
            cells = Box(0, 0, out.shape[0] * stride, out.shape[1] * stride)
            inside = resize(warped(plane, warp, "nearest"), cells, out.shape[:2], "nearest")[:, :, 0]
        left, top, width, height = cv2.boundingRect(inside := inside.astype(np.uint8, copy=False))
        inside, out = (each[top : top + height, left : left + width] for each in (inside, out))
    if out.itemsize == 1:  # A mask of its own.
        np.logical_or(out, inside, out=out.view(bool))
    else:
        out[inside != 0] = value
    return bool(inside.any())


def digest(outlines: list[Any]) -> str:
    parts = (np.concatenate(each).tobytes() if isinstance(each, list) else repr(each).encode() for each in outlines)
    return xxhash.xxh3_64_hexdigest(b"".join(map(xxhash.xxh3_64_digest, parts)))


class Objects(base.WorkerField):
    """Its cells and values are `Parts`. A point with visibility 0 lies at (0, 0). Batches have `most` slots."""

    holds_class_numbers, most, finds = True, 1, "boxes"
    _mirrored: Array | None = None  # Which point takes each one's place in a mirror. It is empty if that is unknown.
    _shapes: dict[str, tuple[int, ...]]

    def keep(self, counts: IntArray, parts: Parts) -> None:
        """Take the `parts` of all objects of the table, of which each row has so many."""
        runs = zip(starts_of(counts).tolist(), np.cumsum(counts).tolist(), strict=True)
        self.cells = object_column([{name: part[start:end] for name, part in parts.items()} for start, end in runs])
        self.most, self._shapes = max(int(counts.max()), 1), {name: part.shape[1:] for name, part in parts.items()}

    def read_boxes(self, columns: Columns) -> tuple[IntArray, Parts]:
        """`y_col` may name the boxes or their classes; the other is `boxes` or `label`."""
        of_boxes, of_labels = self.column, "label"
        if self.column != "boxes" and columns.has("boxes") and not columns.holds_arrays(self.column):
            of_boxes, of_labels = "boxes", self.column
        boxes, counts = columns.arrays(of_boxes, (4,), "boxes as [x1, y1, x2, y2]")
        if (box := first_true(np.any(boxes[:, 2:] < boxes[:, :2], axis=1))) is not None:
            raise InputError(
                f"{columns.row_name(int(np.searchsorted(starts_of(counts), box, 'right')) - 1)}: the box "
                f"{boxes[box].tolist()} ends before it begins. The table holds [x1, y1, x2, y2] in pixels; "
                "bounding_box_format describes only y."
            )
        if len(boxes) and 0 < boxes.max() <= 1 and (boxes % 1).any():
            raise InputError(f"The boxes in {of_boxes!r} all lie between 0 and 1. Multiply them by width and height.")
        labels, self.class_names = columns.classes_of_objects(of_labels, self.class_names, counts)
        return counts, {"boxes": boxes, "labels": labels}

    def read_points(self, columns: Columns, column: Any) -> tuple[IntArray, Parts]:
        points, counts = columns.arrays(column, (None, 3), "objects, each a list of [x, y, visibility]")
        self.settled["points"] = points.shape[1] or self.settled.get("points")
        if not self.settled["points"]:
            raise InputError(f"The column {column!r} holds no keypoint at all. To predict, pass label_mode=None.")
        points = points.reshape(-1, self.settled["points"], 3)
        given = self.settled.get("flip_pairs") if self.own("flip_pairs") is None else self.own("flip_pairs")
        found = columns.flip_pairs(column) if given is None else [given]
        if len(found) > 1:
            self._mirrored = np.zeros(0, np.int64)
        elif found:
            self.settled["flip_pairs"], order = found[0], np.arange(points.shape[1])
            pairs = np.array(found[0], object)
            if pairs.size and (pairs.shape[1:] != (2,) or len({*pairs.flat} & {*order.tolist()}) < pairs.size):
                raise InputError(f"flip_pairs must be pairs of different numbers below {len(order)}, not {found[0]!r}.")
            order[pairs.astype(int)] = pairs[..., ::-1]
            self._mirrored = order if pairs.size else None
        return counts, {"keypoints": points}

    def leave_out_crowds(self, columns: Columns, counts: IntArray) -> None:
        """An image that shows only crowds would be taught as background."""
        if columns.has("crowds") and (only := (counts == 0) & np.array(list(map(bool, columns.crowds())))).any():
            self.left_out, names = only, [columns.row_name(row) for row in np.flatnonzero(only).tolist()]
            warn(f'Left out {counted(len(names), "image")} with only crowds, which "instances" marks:{listing(names)}')

    def identity(self) -> tuple[Any, ...]:
        parts = [np.concatenate([cell[name] for cell in self.cells]).astype(np.float32) for name in self._shapes]
        return *parts, np.array([len(next(iter(cell.values()))) for cell in self.cells], np.int64)

    def specs(self, canvas: Size) -> dict[str, ArraySpec]:
        types = dict.fromkeys(self._shapes, "float32") | {"labels": "int32"}
        return {name: ArraySpec((self.most, *shape), types[name]) for name, shape in self._shapes.items()}

    def warp(self, value: Parts, warp: Warp) -> Parts:
        moved, (low, high) = dict(value), warp.target.corners()
        if (points := value.get("keypoints")) is not None:
            xy, visibility = warp.points(points[:, :, :2]), points[:, :, 2:]
            inside = ((xy >= low - _INSET) & (xy <= high + _INSET)).all(axis=2, keepdims=True)
            moved["keypoints"] = np.where(inside & (visibility > 0), np.concatenate([xy, visibility], axis=2), 0)
        if "boxes" not in value:
            return moved
        corners = np.sort(warp.points(value["boxes"].reshape(-1, 2, 2)), axis=1).clip(low, high)
        moved["boxes"], kept = corners.reshape(-1, 4), (corners[:, 1] - corners[:, 0]).min(axis=1) > _THINNEST
        return {name: part[kept] for name, part in moved.items()}

    def write(self, value: Any, warp: Warp, out: Mapping[str, Array]) -> None:
        self.fill_slots(self.warp(value, warp), out)

    def fill_slots(self, parts: Parts, out: Mapping[str, Array]) -> None:
        for name in self._shapes:
            out[name][: len(parts[name])], out[name][len(parts[name]) :] = parts[name], _EMPTY[name]

    def to_transform(self, value: Parts, call: TransformCall) -> dict[str, Any]:
        """If the objects have further parts, each box ends in its object's number, because a transform drops some."""
        arguments = self._points_to_transform(value["keypoints"], call) if "keypoints" in value else {}
        if "boxes" in value:
            sides, labels = np.array(call.before[::-1] * 2), value["labels"]
            boxes = value["boxes"].clip(sides * _INSET, sides * (1 - _INSET))
            more = [labels] * (not call.box_labels) + [np.arange(len(labels))] * (len(value) > 2)
            boxes = from_xyxy(boxes, _ALBUMENTATIONS[call.box_format], call.before)
            arguments["bboxes"] = np.column_stack([boxes, *more])
            arguments |= dict.fromkeys(call.box_labels, labels.astype(np.int64))
        return arguments

    def from_transform(self, result: Mapping[str, Any], value: Parts, call: TransformCall) -> Parts:
        moved = dict(value)
        if "keypoints" in value:
            moved["keypoints"] = self._points_from_transform(result, value["keypoints"], call)
        if "boxes" not in value:
            return moved
        try:
            if not len(boxes := np.asarray(result["bboxes"], np.float64)):
                return {name: part[:0] for name, part in moved.items()}
            labels = np.asarray(result[call.box_labels[0]]) if call.box_labels else boxes[:, 4]
            numbers: Any = np.rint(boxes[:, 5 - bool(call.box_labels)]).astype(np.int64) if len(value) > 2 else []
            moved = {name: part[numbers] for name, part in moved.items()}
        except (KeyError, IndexError, ValueError):
            raise TransformError("must return 'bboxes' with all the columns with which it got them.") from None
        if len(boxes) > self.most or len(set(numbers)) < len(numbers):
            raise TransformError(f"made {len(boxes)} boxes of {len(value['boxes'])}. {_MIRRORED_COPIES}")
        return moved | {"boxes": to_xyxy(boxes, _ALBUMENTATIONS[call.box_format], call.after), "labels": labels}

    def _points_to_transform(self, points: Array, call: TransformCall) -> dict[str, Any]:
        """The visible points as pixel numbers. A last column numbers them, because a transform drops some.
        If a mirror swaps points, each is followed by helpers beside it, which show whether there was a mirror."""
        letters, flat = call.point_format, self._with_helpers(points, call).reshape(-1, 3)
        numbers = np.flatnonzero(flat[:, 2] > 0)
        given = np.zeros((len(numbers), len(letters) + 1))
        xy = flat[numbers, :2] - 0.5
        given[:, [letters.index("x"), letters.index("y")]], given[:, -1] = xy, numbers
        return {"keypoints": given, **dict.fromkeys(call.point_labels, numbers % points.shape[1])}

    def _with_helpers(self, points: Array, call: TransformCall) -> Array:
        """(1 or 5, objects, points, 3). The helpers lie towards the middle, across and down, near and far."""
        sides = np.array(call.before[::-1])
        xy, steps = points[..., :2].clip(0.5, sides - 0.5), np.zeros((1, 2))
        if self._mirrored is not None:
            steps = np.concatenate([steps, np.eye(2) * _NEAR, np.diag((sides - 1) / 8)])
        xy = xy + steps[:, None, None] * np.where(xy < sides / 2, 1, -1)
        return np.concatenate([xy, np.broadcast_to(points[..., 2:], (*xy.shape[:3], 1))], axis=3)

    def _points_from_transform(self, result: Mapping[str, Any], points: Array, call: TransformCall) -> Array:
        letters, flat = call.point_format, (before := self._with_helpers(points, call)).reshape(-1, 3)
        moved = np.zeros_like(flat)
        try:
            if len(found := np.asarray(result["keypoints"], np.float64)):
                numbers = np.rint(found[:, len(letters)]).astype(np.int64)
                if len(np.unique(numbers)) < len(numbers):
                    raise TransformError(f"gave one keypoint several times. {_MIRRORED_COPIES}")
                moved[numbers, :2] = found[:, [letters.index("x"), letters.index("y")]] + 0.5
                moved[numbers, 2] = flat[numbers, 2]
        except (KeyError, IndexError, ValueError):
            raise TransformError("must return 'keypoints' with their last column, which numbers them.") from None
        after = moved.reshape(before.shape)
        if self._mirrored is None or (_areas(after) * np.sign(_areas(before))).sum() >= 0:
            return np.asarray(after[0])
        if not len(self._mirrored):
            raise TransformError("mirrors the image, but the classes swap different keypoints. Pass flip_pairs.")
        return np.asarray(after[0][:, self._mirrored])

    def finish(self, values: Any, batch: BatchContext) -> tuple[Any, base.Weights | None]:
        if "boxes" not in values:
            return values["keypoints"], batch.weights
        boxes = from_xyxy(values["boxes"], self.options.bounding_box_format, batch.canvas)
        boxes = np.where(values["labels"][:, :, None] < 0, -1, boxes)
        return values | {"boxes": np.ascontiguousarray(boxes, np.float32)}, batch.weights

    def restore(self, outputs: Outputs, restorer: Restorer) -> Outputs:
        """If no output has the key of this field's coordinates, it is the only one that has their shape."""
        key, lengths = self.finds, (4,) if self.finds == "boxes" else (2, 3)
        if any(path[-1:] == (key,) for path in outputs):
            return restorer.unmatched(outputs)
        shapes = {path: first_shape(column) for path, column in outputs.items()}
        fitting = [path for path, shape in shapes.items() if shape and shape[-1] in lengths]
        fitting = [at for at in fitting if min(shapes[at][:2]) < _LEAST_HEAT_MAP or not restorer.scale_of(outputs[at])]
        if len(fitting) > 1 and restorer.original_size:
            raise InputError(f"Several outputs could be the {key}: {[*shapes.values()]}. Give one the key {key!r}.")
        return restorer.unmatched(outputs, keys=dict.fromkeys(fitting, key))


def _areas(points: Array) -> Array:
    """The signed areas that the points span with their helpers, or 0 where one of the three is not visible."""
    across, down = points[1::2] - points[0], points[2::2] - points[0]
    visible = (points[0, ..., 2] > 0) & (points[1::2, ..., 2] > 0) & (points[2::2, ..., 2] > 0)
    return np.asarray(visible * (across[..., 0] * down[..., 1] - across[..., 1] * down[..., 0]))


class Boxes(Objects):
    usual_column, keywords = "boxes", ("bboxes",)

    def read_table(self, columns: Columns) -> None:
        counts, parts = self.read_boxes(columns)
        self.keep(counts, parts)
        self.leave_out_crowds(columns, counts)


class Keypoints(Objects):
    """`"keypoints"`: the same number of points on each object."""

    usual_column, keywords, own_options, finds = "keypoints", ("keypoints",), ("flip_pairs",), "keypoints"

    def read_table(self, columns: Columns) -> None:
        holds_classes = self.column == "label" and not columns.holds_arrays(self.column)
        counts, parts = self.read_points(columns, "keypoints" if holds_classes else self.column)
        self.keep(counts, parts)
        self.leave_out_crowds(columns, counts)


class Instances(Objects):
    """`"instances"`. Its cells and values are pairs: the objects' `Parts`, and a list of the outlines of crowds."""

    usual_column, own_options = "boxes", ("mask_stride", "flip_pairs")

    def read_table(self, columns: Columns) -> None:
        counts, parts = self.read_boxes(columns)
        has_points = columns.holds_arrays("keypoints") or "points" in self.settled
        found = {"keypoints": self.read_points(columns, "keypoints")} if has_points else {}
        found |= {"outlines": columns.outlines("outlines")} if columns.has("outlines") else {}
        if not found:
            raise InputError('"instances" needs the column "outlines" or "keypoints". For boxes alone, use "boxes".')
        for name, (own_counts, more) in found.items():
            if (row := first_true(own_counts != counts)) is not None:
                raise InputError(f"{columns.row_name(row)} has {counts[row]} boxes, but {name} for {own_counts[row]}.")
            parts |= more
        self.keep(counts, parts)
        self._crowds, self._has_masks = columns.crowds(), self._shapes.pop("outlines", None) is not None
        self.keywords = ("bboxes", "masks", *{"keypoints"} & set(found))

    def take(self, rows: Any) -> Any:
        return list(zip(self.cells[rows], self._crowds[rows], strict=True))

    def identity(self) -> tuple[Any, ...]:
        outlines = [outline for cell in self.cells for outline in cell.get("outlines", ())]
        return *super().identity(), digest(outlines), digest([each for cell in self._crowds for each in cell])

    def specs(self, canvas: Size) -> dict[str, ArraySpec]:
        size = tuple(-(-side // self.options.mask_stride) for side in canvas)
        masks = {"masks": ArraySpec((self.most, *size), "bool")} if self._has_masks else {}
        return super().specs(canvas) | masks | {"ignore": ArraySpec(size, "bool")}

    def warp(self, value: Any, warp: Warp) -> Any:
        parts = super().warp(value[0], warp)
        outlines = parts.get("outlines", ())
        planes = np.zeros((len(outlines) + 1, *warp.canvas), np.uint8)
        for outline, plane in zip(outlines, planes[:-1], strict=True):
            draw(outline, warp, plane)
        for crowd in value[1]:
            draw(crowd, warp, planes[-1])
        return self._with_planes(parts, planes)

    def _with_planes(self, parts: Parts, planes: Any) -> Any:
        """The value in which the `planes` stand for the outlines, and the last of them for the crowds."""
        return parts | ({"outlines": object_column(list(planes[:-1]))} if self._has_masks else {}), [planes[-1]]

    def write(self, value: Any, warp: Warp, out: Mapping[str, Array]) -> None:
        """An object is dropped if the edge cuts off its whole outline, though a corner of its box may remain."""
        parts, stride, kept = super().warp(value[0], warp), self.options.mask_stride, list[int]()
        out["ignore"][...] = False
        for crowd in value[1]:
            draw(crowd, warp, out["ignore"], stride=stride)
        if self._has_masks:
            out["masks"][...] = False
            at_edge = np.abs(parts["boxes"] - warp.target.corners().ravel()).min(axis=1) < 0.5
            for number, outline in enumerate(parts["outlines"]):
                if draw(outline, warp, out["masks"][len(kept)], stride=stride) or not at_edge[number]:
                    kept.append(number)
            parts = {name: part[kept] for name, part in parts.items()}
        self.fill_slots(parts, out)

    def to_transform(self, value: Any, call: TransformCall) -> dict[str, Any]:
        return super().to_transform(value[0], call) | {"masks": np.stack([*value[0].get("outlines", ()), *value[1]])}

    def from_transform(self, result: Mapping[str, Any], value: Any, call: TransformCall) -> Any:
        planes, count = np.asarray(result.get("masks", ())), len(value[0].get("outlines", ())) + 1
        if planes.shape != (count, *call.after):
            raise TransformError(f"must return all {count} 'masks' in their order, each with the size of the image.")
        parts, crowds = self._with_planes(value[0], planes)
        return super().from_transform(result, parts, call), crowds

    def restore(self, outputs: Outputs, restorer: Restorer) -> Outputs:
        masks = {path: column for path, column in outputs.items() if path[-1:] in (("masks",), ("ignore",))}
        others = {path: column for path, column in outputs.items() if path not in masks}
        return super().restore(others, restorer) | restorer.planes(masks)
