"""Boxes as containers state them, turned into the index's own: corners in pixels, with a list of classes."""

from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import object_column
from keras_buckets.errors import warn
from keras_buckets.index.scan import Scanned, Scans
from keras_buckets.tables.lists import is_empty

# What a reader calls boxes that still need the size of their image: corners as shares of it, and Hugging Face's `bbox`.
RELATIVE_BOXES, STATED_BOXES = "\0relative boxes", "\0stated boxes"
_OVERHANG = 1.02


def with_boxes(table: pd.DataFrame, scanned: Scans) -> pd.DataFrame:
    """Add the column `boxes`. The boxes' classes go into `label`, or into `box_label` if the images have labels."""
    for column in {RELATIVE_BOXES, STATED_BOXES} & set(table.columns):
        found = (scanned[name] for name in table["filename"])
        sizes = [np.array(each.pages[0][1::-1] * 2) if isinstance(each, Scanned) else None for each in found]
        boxes = [np.zeros((0, 4)) if is_empty(cell) else cell for cell in table[column]]
        if column == RELATIVE_BOXES:
            boxes = [each if size is None else each * size for each, size in zip(boxes, sizes, strict=True)]
        elif (corners := _as_corners(boxes, sizes)) is not None:
            boxes = corners
        else:
            return table.rename(columns={column: "bbox"})
        table = table.assign(**{column: object_column(boxes)})
        table = table.rename(columns={"boxes": "stored_boxes", column: "boxes"})
        if "label" not in table.columns:
            table = table.rename(columns={"box_label": "label"})
    return table


def _as_corners(boxes: list[Any], sizes: list[Any]) -> list[Any] | None:
    """Most data sets give x, y, width and height, as COCO does, but some give corners, and nothing says which."""
    shares = np.concatenate([np.zeros((0, 4)), *(b / s for b, s in zip(boxes, sizes, strict=True) if s is not None)])
    if len(shares) and max(each.max(initial=0) for each in boxes) <= 1:
        warn(
            "The boxes in 'objects' all lie between 0 and 1, and nothing says whether they are corners or centres. "
            "They are kept in the column 'bbox'. Make a column 'boxes' of [x1, y1, x2, y2] in pixels from them."
        )
        return None
    could_be_corners = (shares[:, 2:] >= shares[:, :2]).all() and (shares <= _OVERHANG).all()
    if could_be_corners and (shares[:, :2] + shares[:, 2:] > _OVERHANG).any(axis=1).sum() > len(shares) / 10:
        warn("The boxes in 'objects' are taken for corners. As x, y, width and height, they would leave their images.")
        return boxes
    return [np.concatenate([each[:, :2], each[:, :2] + each[:, 2:]], axis=1) for each in boxes]
