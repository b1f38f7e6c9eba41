"""Annotated objects as the columns of an index, and from those of a table or of Hugging Face's `objects`."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import MIRRORS_X, MIRRORS_Y, Array, first_true, object_column
from keras_buckets.box_formats import to_xyxy
from keras_buckets.errors import InputError, check_expansion, counted, listing, warn
from keras_buckets.index import columns
from keras_buckets.index.annotations.base import NO_BOX, Annotated, Annotations, Shape, reading, stated_size
from keras_buckets.index.annotations.outlines import box_around, within_box
from keras_buckets.index.names import ImageFinder
from keras_buckets.index.scan import ScanOptions
from keras_buckets.tables.cells import (
    class_name,
    find_column,
    is_empty,
    note,
    noted,
    plain,
    require_column,
    row_name,
    to_numbers,
)

_SLACK = 0.02  # A box may reach over the edge by this share of the image, and still count as inside.
_MOST_OUTSIDE = 0.1  # The share of the boxes that may leave their images without raising doubt about their format.
LABEL_COLUMNS = "label class class_name label_name category category_name name class_id category_id".split()
_BOX_KEYS, CLASS_KEYS = ("bbox", "bboxes", "boxes"), ("category", "categories", "label", "labels", "category_id")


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


def read_cells(table: pd.DataFrame, x_col: Any) -> Annotations | None:
    """The column `objects`, if it holds boxes. A cell has a list for each key, or a record for each object."""
    cells = list(map(_as_lists, table["objects"].tolist())) if "objects" in table.columns else []
    keys = dict.fromkeys(key for cell in cells for key in cell)
    of_boxes, of_classes = (next((key for key in wanted if key in keys), None) for wanted in (_BOX_KEYS, CLASS_KEYS))
    if of_boxes is None:
        return None
    found, where = Annotations([], "xywh", noted(table, "objects", "declared")), ""
    with reading("as objects", lambda: where):
        for row, (name, cell) in enumerate(zip(table[x_col].tolist(), cells, strict=True)):
            where, boxes = f"{name}, its objects", cell.get(of_boxes) or []
            if any(len(box) != 4 for box in boxes):
                raise ValueError("a box must be four numbers")
            labels = ["object"] * len(boxes) if of_classes is None else cell.get(of_classes) or []
            more = {f"objects.{key}": cell.get(key) or [] for key in keys if key not in (of_boxes, of_classes)}
            shapes = [Shape(label, box) for label, box in zip(labels, boxes, strict=True)]
            found.images.append(Annotated([columns.file_name(table, x_col, row, name)], where, None, shapes, more))
    return found


def _as_lists(cell: Any) -> dict[str, Any]:
    if isinstance(cell := plain(cell), list) and cell and all(isinstance(each, dict) for each in cell):
        cell = {key: [each.get(key) for each in cell] for key in cell[0]}
    return {key: plain(values) for key, values in cell.items()} if isinstance(cell, dict) else {}


def with_stated_objects(table: pd.DataFrame, x_col: Any, options: ScanOptions) -> pd.DataFrame:
    """A measured table with `objects` turned into boxes, unless it has boxes already."""
    cells = table["objects"].tolist() if "objects" in table.columns and "boxes" not in table.columns else []
    found = read_cells(table, x_col) if cells else None
    if any(isinstance(cell, Annotated) for cell in cells):  # They are those of TFRecord files.
        images = [cell if isinstance(cell, Annotated) else Annotated([], "") for cell in cells]
        found = Annotations(images, "rel_xyxy", on_stored_pixels=True)
    return table if found is None else with_objects(table.drop(columns="objects"), found, options)


def read_sheet(table: pd.DataFrame, x_col: str, finder: ImageFinder) -> Annotations:
    """A row with no coordinates is an image with no object. A further column becomes one value for each image if it
    never differs within one, and otherwise a list."""
    of_names = require_column(table, x_col, "x_col")
    if found := read_cells(table, of_names):
        rest = table.drop(columns=[of_names, "objects", "width", "height"], errors="ignore")
        for image, cells in zip(found.images, rest.to_numpy(object).tolist(), strict=True):
            image.more = dict(zip(rest.columns, cells, strict=True)) | dict(image.more)
        return found
    if (of_boxes := columns.box_columns(table)) is None:
        way_out = "Name them xmin, ymin, xmax and ymax; or x, y, w and h, from the top left corner."
        raise InputError(f"The annotations have the columns {list(table.columns)}, but not four for a box. {way_out}")
    boxes, rest = _numbers(table, of_boxes[0]), table.drop(columns=[of_names, *of_boxes[0]])
    if (row := first_true(np.isnan(boxes).any(axis=1) & ~np.isnan(boxes).all(axis=1))) is not None:
        raise InputError(f"{row_name(table, row)} has only some of {of_boxes[0]}. Fill in all, or none for no object.")
    of_labels = _first_of(rest, *LABEL_COLUMNS)
    of_sizes = [_first_of(rest, f"image_{side}", f"img_{side}", side) for side in ("height", "width")]
    sizes = np.zeros((len(table), 2)) if None in of_sizes else np.nan_to_num(_numbers(table, of_sizes))
    rest = rest.drop(columns=[name for name in (of_labels, *of_sizes) if name is not None])
    if of_labels is None and (others := [name for name in rest.columns if rest[name].astype(str).nunique() > 1]):
        way_out = "If not, add that column."
        raise InputError(f"If one of {others} holds the classes of the boxes, name it 'label'. {way_out}")
    for name in {*columns.RESERVED, "filename"}.intersection(rest.columns):
        raise columns.reserved_error(name, "the annotations have one of their own")
    labels, stated = ["object"] * len(table) if of_labels is None else table[of_labels].tolist(), boxes.tolist()

    # A table may spell one name in two ways. Rows that state different sizes become two entries, which is refused.
    rows_of: dict[tuple[Any, ...], list[int]] = {}
    names = [columns.file_name(table, of_names, row, name) for row, name in enumerate(table[of_names].tolist())]
    images = {name: tuple(finder.matches(name)[:2]) or name for name in set(names)}
    for row, (name, size) in enumerate(zip(names, sizes.tolist(), strict=True)):
        rows_of.setdefault((images[name], *size), []).append(row)
    values = {name: [None if is_empty(cell) else cell for cell in rest[name].tolist()] for name in rest.columns}
    pairs = [(rows[0], row) for rows in rows_of.values() for row in rows]
    varying = {name for name, each in values.items() if any(each[first] != each[row] for first, row in pairs)}
    found = Annotations([], of_boxes[1])
    for (_, *size), rows in rows_of.items():
        filled = [row for row in rows if not math.isnan(stated[row][0])]
        more = {key: [each[row] for row in filled] if key in varying else each[rows[0]] for key, each in values.items()}
        shapes = [Shape(labels[row], stated[row]) for row in filled]
        found.images.append(Annotated([names[rows[0]]], row_name(table, rows[0]), stated_size(*size), shapes, more))
    return found


def _first_of(table: pd.DataFrame, *names: str) -> Any:
    return next((column for name in names if (column := find_column(table, name)) is not None), None)


def _numbers(table: pd.DataFrame, names: list[Any]) -> Any:
    values = np.column_stack([to_numbers(table[name]).to_numpy(float, na_value=np.nan) for name in names])
    if (row := first_true((~np.isfinite(values) & table[names].notna().to_numpy()).any(axis=1))) is not None:
        problem = f"{row_name(table, row)}: {names} must be numbers, not {table[names].astype(str).iloc[row].tolist()}."
        raise InputError(f"{problem} Correct the row.")
    return values
