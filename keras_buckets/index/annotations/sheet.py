"""A table with a row for each box."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import first_true
from keras_buckets.errors import InputError, warn
from keras_buckets.index import columns
from keras_buckets.index.annotations.base import Annotated, stated_size
from keras_buckets.tables.cells import to_numbers
from keras_buckets.tables.columns import find_column, require_column, row_name
from keras_buckets.tables.lists import is_empty

LABEL_COLUMNS = "label class class_name label_name category category_name name class_id category_id".split()


def read_sheet(table: pd.DataFrame, x_col: str) -> list[Annotated]:
    """A row with no coordinates is an image with no object. A further column becomes one value for each image if it
    never differs within one, and otherwise a list."""
    of_names, found = require_column(table, x_col, "x_col"), columns.box_columns(table)
    if found is None:
        raise InputError(
            f"The annotations have the columns {list(table.columns)}, but not four for a box. "
            "Name them xmin, ymin, xmax and ymax; or x, y, w and h, from the top left corner."
        )
    boxes, of_boxes = _boxes(table, *found), found[0]
    rest = table.drop(columns=[of_names, *of_boxes])
    of_labels = _first_of(rest, *LABEL_COLUMNS)
    of_sizes = [_first_of(rest, f"image_{side}", f"img_{side}", side) for side in ("height", "width")]
    labels = ["object"] * len(table) if of_labels is None else table[of_labels].tolist()
    sizes = np.zeros((len(table), 2)) if None in of_sizes else np.nan_to_num(_numbers(table, of_sizes))
    relative = bool((boxes % 1 > 0).any() and np.nanmax(boxes) <= 1)
    if relative:
        warn("All coordinates lie between 0 and 1, so they are taken for shares of the width and height.")
    rest = rest.drop(columns=[name for name in (of_labels, *of_sizes) if name is not None])
    if of_labels is None and len(rest.columns):
        warn(f"All boxes get the class 'object'. If one of {list(rest.columns)} holds their classes, name it 'label'.")
    for name in rest.columns:
        if name in (*columns.RESERVED, "filename", "boxes", "keypoints"):
            raise columns.reserved_error(name, "the annotations have one of their own")

    # Rows that state different sizes for one file become two entries, and one of them is then refused.
    rows_of: dict[tuple[str, ...], list[int]] = {}
    for row, (name, size) in enumerate(zip(table[of_names].tolist(), sizes.tolist(), strict=True)):
        rows_of.setdefault((columns.file_name(table, of_names, row, name), *size), []).append(row)
    cells = {name: [None if is_empty(cell) else cell for cell in rest[name].tolist()] for name in rest.columns}
    pairs = [(rows[0], row) for rows in rows_of.values() for row in rows]
    varying = {name for name, each in cells.items() if any(each[first] != each[row] for first, row in pairs)}
    images = []
    for (name, *size), rows in rows_of.items():
        filled = [row for row in rows if not np.isnan(boxes[row, 0])]
        more = {key: [each[row] for row in filled] if key in varying else each[rows[0]] for key, each in cells.items()}
        image = Annotated([name], row_name(table, rows[0]), stated_size(*size), boxes[filled].tolist(), more=more)
        images.append(replace(image, labels=[labels[row] for row in filled], relative=relative, in_parts=True))
    return images


def _first_of(table: pd.DataFrame, *names: str) -> Any:
    return next((column for name in names if (column := find_column(table, name)) is not None), None)


def _numbers(table: pd.DataFrame, names: list[Any]) -> Any:
    """NaN for empty cells."""
    values = np.column_stack([to_numbers(table[name]).to_numpy(float, na_value=np.nan) for name in names])
    if (row := first_true((~np.isfinite(values) & table[names].notna().to_numpy()).any(axis=1))) is not None:
        raise InputError(
            f"{row_name(table, row)}: {names} must be numbers, not {table[names].astype(str).iloc[row].tolist()}. "
            "Correct the row."
        )
    return values


def _boxes(table: pd.DataFrame, names: list[Any], with_size: bool) -> Any:
    boxes = _numbers(table, names)
    if (row := first_true(np.isnan(boxes).any(axis=1) & ~np.isnan(boxes).all(axis=1))) is not None:
        raise InputError(f"{row_name(table, row)} has only some of {names}. Fill in all four, or none for no object.")
    if with_size:
        boxes[:, 2:] += boxes[:, :2]
    if (row := first_true((boxes[:, 2:] < boxes[:, :2]).any(axis=1))) is not None:
        raise InputError(f"{row_name(table, row)}: the box in {names} ends before it begins. Correct the row.")
    return boxes
