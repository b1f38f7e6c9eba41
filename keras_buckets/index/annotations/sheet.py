"""Annotations in a table: a row for each box, or Hugging Face's column `objects` with a row for each image."""

import math
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import first_true
from keras_buckets.errors import InputError
from keras_buckets.index import columns
from keras_buckets.index.annotations.base import Annotated, Annotations, Shape, reading, stated_size
from keras_buckets.index.annotations.objects import with_objects
from keras_buckets.index.names import ImageFinder
from keras_buckets.index.scan import ScanOptions
from keras_buckets.tables.cells import is_empty, plain, to_numbers
from keras_buckets.tables.columns import find_column, noted, require_column, row_name

LABEL_COLUMNS = "label class class_name label_name category category_name name class_id category_id".split()
_BOX_KEYS, CLASS_KEYS = ("bbox", "bboxes", "boxes"), ("category", "categories", "label", "labels", "category_id")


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
