"""Annotated objects as the columns of an index, in pixels of the image as displayed."""

import itertools
from collections.abc import Callable

import numpy as np
import pandas as pd

from keras_buckets.arrays import MIRRORS_X, MIRRORS_Y, Array, first_true, object_column
from keras_buckets.box_formats import to_xyxy
from keras_buckets.errors import InputError, check_expansion, counted, listing, warn
from keras_buckets.index.annotations.base import NO_BOX, Annotations, Shape, reading
from keras_buckets.index.annotations.outlines import box_around, within_box
from keras_buckets.index.scan import ScanOptions
from keras_buckets.tables.cells import class_name, is_empty
from keras_buckets.tables.columns import note

_SLACK = 0.02  # A box may reach over the edge by this share of the image, and still count as inside.
_MOST_OUTSIDE = 0.1  # The share of the boxes that may leave their images without raising doubt about their format.


def with_objects(table: pd.DataFrame, found: Annotations, options: ScanOptions) -> pd.DataFrame:
    """Add the columns of the objects to a measured table, which has a row for each image of `found`."""
    images, more = found.images, pd.DataFrame([image.more for image in found.images], table.index)
    shapes = [shape for image in images for shape in image.shapes]
    rows = np.repeat(np.arange(len(images)), [len(image.shapes) for image in images])
    sizes, at = table[["height", "width"]].to_numpy(np.float64)[rows], 0
    with reading("as an annotation", lambda: images[rows[at]].where):
        boxes = np.array([shape.box for shape in shapes], np.float64).reshape(len(shapes), 4)
        boxes = _as_displayed(boxes, sizes, _orientations(table, found)[rows], found, options.bounding_box_format)
        relative = (options.bounding_box_format or found.box_format).startswith("rel_")
        units, outlines = sizes[:, ::-1] if relative else np.ones_like(sizes), [shape.outline for shape in shapes]
        (points := _keypoints(shapes))[:, :, :2] *= units[:, None]
        for at, (_, box, outline, _, degrees, is_crowd) in enumerate(shapes):
            if degrees or (is_crowd and not outline):
                outlines[at] = outline or within_box(boxes[at], degrees)
            elif relative and outline and isinstance(outline, list):
                outlines[at] = [(each.reshape(-1, 2) * units[at]).ravel() for each in outline]
            if degrees or box is NO_BOX:
                boxes[at] = box_around(outlines[at] or [points[at, points[at, :, 2] > 0, :2].ravel()])
        names = {label: "" if is_empty(label) else class_name(label) for label in {shape.label for shape in shapes}}
    labels = object_column([names[shape.label] for shape in shapes])
    _check(boxes, labels, sizes, lambda at: f"{images[rows[at]].where}: the box {boxes[at].tolist()}", found.unused)
    crowd = np.array([shape.is_crowd for shape in shapes], bool)

    def cells(values: Array, which: Array = ~crowd) -> Array:
        ends, values = np.bincount(rows[which], minlength=len(images)).cumsum().tolist(), values[which]
        parts = (values[start:end] for start, end in itertools.pairwise([0, *ends]))
        return object_column([part.tolist() for part in parts] if values.dtype == object else list(parts))

    of_labels = "box_label" if "label" in (*table.columns, *more.columns) else "label"
    columns = {"boxes": cells(boxes), of_labels: cells(labels)} | ({"keypoints": cells(points)} if points.size else {})
    if any(itertools.compress(outlines, ~crowd)):
        drawn = [within_box(boxes[at]) if each is None else each or [] for at, each in enumerate(outlines)]
        columns["outlines"] = cells(object_column(drawn))
    columns |= {"crowds": cells(object_column(outlines), crowd)} if crowd.any() else {}
    table = table.assign(**{str(name): more[name] for name in more.columns})
    table = table.rename(columns={name: f"stored_{name}" for name in columns}).assign(**columns)
    note(table, of_labels, "declared", found.classes)
    note(table, of_labels, "ids", found.ids)
    note(table, "keypoints", "flip_pairs", sorted(found.flip_pairs) if points.size and any(found.flip_pairs) else [])
    return table


def _orientations(table: pd.DataFrame, found: Annotations) -> Array:
    """What is still to be applied to each image's boxes. A stated size may show that they are turned already."""
    rows = zip(found.images, table[["height", "width", "orientation"]].to_numpy().tolist(), strict=True)
    turned = [orientation > 4 and image.size == (h, w) != (w, h) for image, (h, w, orientation) in rows]
    return np.where(np.logical_or(turned, not found.on_stored_pixels), 1, table["orientation"])


def _as_displayed(boxes: Array, sizes: Array, orientations: Array, found: Annotations, given: str | None) -> Array:
    """Corners, from boxes in the `given` format, or else in their usual one unless they contradict that."""
    sizes, known = np.where(orientations[:, None] > 4, sizes[:, ::-1], sizes), np.isfinite(boxes).all(axis=1)
    if given is None and known.any() and (doubt := _contradiction(boxes[known], sizes[known], found.box_format)):
        way_out = "Say how their corners or centres are written, with build_index(..., bounding_box_format=)."
        raise InputError(f"The boxes {doubt}. The first image is {found.images[0].where}. {way_out}")
    corners, turns = to_xyxy(boxes, given or found.box_format, sizes).reshape(-1, 2, 2), orientations[:, None, None]
    if (orientations == 1).all():
        return corners.reshape(-1, 4)
    mirrored = np.concatenate([np.isin(turns, MIRRORS_X), np.isin(turns, MIRRORS_Y)], axis=2)
    corners = np.where(mirrored, sizes[:, None, ::-1] - corners[:, ::-1], corners)
    return np.where(turns > 4, corners[:, :, ::-1], corners).reshape(-1, 4)


def _contradiction(boxes: Array, sizes: Array, usual: str) -> str | None:
    def outside(box_format: str) -> int:
        shares = to_xyxy(boxes, box_format, sizes) / sizes[:, [1, 0, 1, 0]]
        backwards = (shares[:, 2:] < shares[:, :2]).any(axis=1)
        return int(np.count_nonzero(backwards | (np.abs(shares - 0.5) > 0.5 + _SLACK).any(axis=1)))

    if usual.startswith("rel_"):
        return f'seem to be pixels, as in "{usual[4:]}"' if np.median(boxes.max(axis=1)) > 1.5 else None
    if boxes.max() <= 1 + _SLACK and (boxes % 1).any():
        return 'all lie between 0 and 1, as in "rel_xyxy", "rel_xywh" or "rel_center_xywh"'
    left, others = outside(usual), {"xywh": ["xyxy", "center_xywh"], "xyxy": ["xywh"]}.get(usual, [])
    others = others if left > max(_MOST_OUTSIDE * len(boxes), 2) else others[: left == len(boxes)]
    fitting = " or ".join(f'"{other}"' for other in others if outside(other) <= left * _MOST_OUTSIDE)
    return fitting and f'do not fit their images as "{usual}", but they do as {fitting}'


def _keypoints(shapes: list[Shape]) -> Array:
    """(objects, points, 3). Objects with fewer points get invisible ones."""
    lengths = np.array([len(shape.points) for shape in shapes], np.int64)
    check_expansion(8 * len(shapes) * (most := int(lengths.max(initial=0))), 8 * int(lengths.sum()))
    points = np.zeros((len(shapes), most))
    points[np.arange(most) < lengths[:, None]] = [value for shape in shapes for value in shape.points] if most else 0
    return points.reshape(len(shapes), most // 3, 3)


def _check(boxes: Array, labels: Array, sizes: Array, name: Callable[[int], str], unused: list[str]) -> None:
    sound = np.isfinite(boxes) & np.tile(boxes[:, 2:] >= boxes[:, :2], 2)
    if (at := first_true(np.any(~sound, axis=1))) is not None:
        raise InputError(f"{name(at)} ends before it begins, or is not finite. Correct it, or see bounding_box_format.")
    if (at := first_true(labels == "")) is not None:
        raise InputError(f"{name(at)} has no class. Give it one.")
    is_hollow = (np.minimum(boxes[:, 2:], sizes[:, ::-1]) <= boxes[:, :2].clip(0)).any(axis=1)
    if hollow := list(map(name, np.flatnonzero(is_hollow).tolist())):
        warn(f"Batches will leave out {len(hollow):,} of the boxes, which cover none of their image:{listing(hollow)}")
    if unused:
        warn(f"Left out {counted(len(unused), 'shape')} without a class or an area:{listing(unused)}")
