"""The columns that annotations give to an index, after they have been through a file."""

from typing import Any

import numpy as np
import pandas as pd
from pycocotools import mask as coco_mask

from keras_buckets.arrays import object_column
from keras_buckets.tables.lists import OUTLINE_COLUMNS, as_list

_FARTHEST = 1e6  # Drawing takes memory for each pixel along a polygon's edges.


def checked_outlines(cell: Any) -> list[Any]:
    """A list of outlines, each a list of flat arrays or a dict of compressed run lengths. Raises `ValueError`."""
    try:
        return [_outline(each) for each in (cell if isinstance(cell, list) else as_list(cell))]  # type: ignore[union-attr]
    except (TypeError, KeyError, OverflowError):
        raise ValueError("each outline must be a list of polygons, or run lengths with 'size' and 'counts'") from None


def _outline(outline: Any) -> Any:
    if not isinstance(outline, dict):
        one = len(outline) and np.ndim(outline[0]) == 0
        polygons = [np.asarray(polygon, np.float64).ravel() for polygon in ([outline] if one else outline)]
        if not all(len(each) % 2 == 0 and (np.abs(each) < _FARTHEST).all() for each in polygons):
            raise ValueError("a polygon must be x, y, x, y and so on, in pixels")
        return [np.resize(each, max(len(each), 6)) for each in polygons if len(each)]  # Four numbers would be a box.
    (height, width), counts = map(int, outline["size"]), outline["counts"]
    if not isinstance(counts, str | bytes):
        if sum(counts) != height * width or min(counts) < 0:
            raise ValueError(f"its run lengths do not add up to {width}x{height}")
        counts = coco_mask.frPyObjects({"size": [height, width], "counts": list(counts)}, height, width)["counts"]
    return {"size": [height, width], "counts": counts if isinstance(counts, str) else counts.decode()}


def with_annotations_restored(table: pd.DataFrame) -> pd.DataFrame:
    """After reading: `boxes` and the columns that go with it as `build_index` gives them, if that is what they are."""
    of_labels = "box_label" if "box_label" in table.columns else "label"
    if not {"boxes", of_labels, "wxh"} <= set(table.columns):
        return table
    labels = [as_list(cell) for cell in table[of_labels].tolist()]
    restored: dict[str, list[Any]] = {of_labels: labels}
    try:
        for name in {"boxes", "keypoints"} & set(table.columns):
            arrays = [np.array(as_list(cell), np.float64) for cell in table[name].tolist()]
            item = next((array.shape[1:] for array in arrays if array.size), (4,) if name == "boxes" else (0, 3))
            restored[name] = [array.reshape(len(names), *item) for array, names in zip(arrays, labels, strict=True)]  # type: ignore[arg-type]
        restored |= {
            name: list(map(checked_outlines, table[name])) for name in OUTLINE_COLUMNS if name in table.columns
        }
    except (ValueError, TypeError):  # They are columns of the user's own.
        return table
    return table.assign(**{name: object_column(cells) for name, cells in restored.items()})
