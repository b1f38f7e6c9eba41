"""Annotated objects as the columns of an index, in pixels of the image as displayed."""

import itertools
from collections.abc import Callable

import numpy as np
import pandas as pd

from keras_buckets.arrays import Array, first_true, object_column
from keras_buckets.box_formats import to_xyxy
from keras_buckets.checks import check_expansion
from keras_buckets.errors import InputError, counted, listing, warn
from keras_buckets.index.annotations.base import NO_BOX, Annotations, Shape, reading
from keras_buckets.index.annotations.outlines import box_around, within_box
from keras_buckets.index.scan import ScanOptions
from keras_buckets.tables.columns import note
from keras_buckets.tables.lists import class_name, is_empty

_SLACK = 0.02  # A box may reach over the edge by this share of the image, and still count as inside.
_MOST_OUTSIDE = 0.1  # The share of the boxes that may leave their images without raising doubt about their format.


def corners(stated: Array, sizes: Array, usual: str, given: str | None, where: str) -> Array:
    """Boxes in the `given` format, or else in the `usual` one, unless they contradict that as a whole."""

    def outside(box_format: str) -> int:
        shares = to_xyxy(boxes, box_format, own_sizes) / own_sizes[:, [1, 0, 1, 0]]
        backwards = (shares[:, 2:] < shares[:, :2]).any(axis=1)
        return int(np.count_nonzero(backwards | (np.abs(shares - 0.5) > 0.5 + _SLACK).any(axis=1)))

    boxes, own_sizes = stated[known := np.isfinite(stated).all(axis=1)], sizes[known]
    if given is None and len(boxes):
        others = {"xywh": ["xyxy", "center_xywh"], "xyxy": ["xywh"]}.get(usual, []) if len(boxes) > 2 else []
        doubt = ""
        if usual.startswith("rel_") and np.median(boxes.max(axis=1)) > 1.5:
            doubt = f'are not between 0 and 1. If they are pixels, the format is "{usual[4:]}"'
        elif not usual.startswith("rel_") and boxes.max() <= 1 + _SLACK and (boxes % 1).any():
            doubt = 'all lie between 0 and 1. As shares they may be "rel_xyxy", "rel_xywh" or "rel_center_xywh"'
        elif others and (left := outside(usual)) > max(_MOST_OUTSIDE * len(boxes), 2):
            fitting = [f'"{other}"' for other in others if outside(other) <= left * _MOST_OUTSIDE]
            doubt = fitting and f'do not fit their images as "{usual}", but they do as {" or ".join(fitting)}'  # type: ignore[assignment]
        if doubt:
            raise InputError(
                f"The boxes of {where} {doubt}. Say how their corners or centres are written, with "
                "build_index(..., bounding_box_format=) or --bounding-box-format."
            )
    return to_xyxy(stated, given or usual, sizes)


def with_objects(table: pd.DataFrame, found: Annotations, options: ScanOptions) -> pd.DataFrame:
    """Add the columns of the objects to a measured table, which has a row for each image of `found`."""
    given_format, more = options.bounding_box_format, pd.DataFrame([each.more for each in found.images], table.index)
    table = table.assign(**{str(name): more[name] for name in more.columns})
    images, relative = found.images, (given_format or found.box_format).startswith("rel_")
    shapes = [shape for image in images for shape in image.shapes]
    rows = np.repeat(np.arange(len(images)), [len(image.shapes) for image in images])
    sizes, outlines = table[["height", "width"]].to_numpy(np.float64)[rows], [shape.outline for shape in shapes]
    at = 0
    with reading("as an annotation", lambda: images[rows[at]].where):
        stated = np.array([shape.box for shape in shapes], np.float64).reshape(len(shapes), 4)
        boxes = corners(stated, sizes, found.box_format, given_format, images[0].where.split(", ")[0])
        units, points = sizes[:, ::-1] if relative else np.ones_like(sizes), _keypoints(shapes)
        points[:, :, :2] *= units[:, None]
        for at, (_, box, outline, _, degrees, is_crowd) in enumerate(shapes):
            if degrees or (is_crowd and not outline):
                outlines[at] = outline or within_box(boxes[at], degrees)
            elif relative and outline and isinstance(outline, list):
                outlines[at] = [(each.reshape(-1, 2) * units[at]).ravel() for each in outline]
            if degrees or box is NO_BOX:
                boxes[at] = box_around(outlines[at] or [points[at, points[at, :, 2] > 0, :2].ravel()])
        names = {label: "" if is_empty(label) else class_name(label) for label in {shape.label for shape in shapes}}
    labels, crowd = (
        object_column([names[shape.label] for shape in shapes]),
        np.array([x.is_crowd for x in shapes], bool),
    )
    _check(boxes, labels, sizes, lambda at: f"{images[rows[at]].where}: the box {boxes[at].tolist()}", found.unused)

    def cells(values: Array, which: Array = ~crowd) -> Array:
        ends, values = np.bincount(rows[which], minlength=len(images)).cumsum().tolist(), values[which]
        parts = (values[start:end] for start, end in itertools.pairwise([0, *ends]))
        return object_column([part.tolist() for part in parts] if values.dtype == object else list(parts))

    of_labels = "box_label" if "label" in table.columns else "label"
    columns = {"boxes": cells(boxes), of_labels: cells(labels)} | ({"keypoints": cells(points)} if points.size else {})
    if any(itertools.compress(outlines, ~crowd)):
        drawn = [within_box(boxes[at]) if each is None else each or [] for at, each in enumerate(outlines)]
        columns["outlines"] = cells(object_column(drawn))
    if crowd.any():
        columns["crowds"] = cells(object_column(outlines), crowd)
    table = table.rename(columns={name: f"stored_{name}" for name in columns}).assign(**columns)
    note(table, of_labels, "declared", found.classes)
    note(table, "keypoints", "flip_pairs", sorted(found.flip_pairs) if points.size and any(found.flip_pairs) else [])
    return table


def _keypoints(shapes: list[Shape]) -> Array:
    """(objects, points, 3). Objects with fewer points get invisible ones."""
    lengths = np.array([len(shape.points) for shape in shapes], np.int64)
    check_expansion(8 * len(shapes) * (most := int(lengths.max(initial=0))), 8 * int(lengths.sum()))
    points = np.zeros((len(shapes), most))
    points[np.arange(most) < lengths[:, None]] = [value for shape in shapes for value in shape.points] if most else 0
    return points.reshape(len(shapes), most // 3, 3)


def _check(boxes: Array, labels: Array, sizes: Array, name: Callable[[int], str], unused: list[str]) -> None:
    if (at := first_true(~(np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] >= boxes[:, :2]).all(axis=1)))) is not None:
        raise InputError(
            f"{name(at)} ends before it begins, or is not finite. Correct it, or pass bounding_box_format."
        )
    if (at := first_true(labels == "")) is not None:
        raise InputError(f"{name(at)} has no class. Give it one.")
    if hollow := np.flatnonzero(
        (np.minimum(boxes[:, 2:], sizes[:, ::-1]) <= boxes[:, :2].clip(0)).any(axis=1)
    ).tolist():
        warn(
            f"Batches will leave out {counted(len(hollow), 'object')} outside the image:{listing([*map(name, hollow)])}"
        )
    if unused:
        warn(f"Left out {counted(len(unused), 'shape')} without a class or an area:{listing(unused)}")
