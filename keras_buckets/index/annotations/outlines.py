"""An object's outline, as the index holds it: a list of flat polygons, or COCO's dict of compressed run lengths."""

import numbers
from typing import Any

import numpy as np
import pandas as pd
from pycocotools import mask as coco_mask

from keras_buckets.arrays import Array, object_column
from keras_buckets.tables.cells import OUTLINE_COLUMNS, as_list

_FARTHEST = 1e6  # Drawing takes memory for each pixel along a polygon's edges.
_CORNERS_OF_AN_ELLIPSE = 64


def as_outline(stated: Any) -> Any:
    """From polygons, one polygon, its points, or run lengths of either kind."""
    one = stated[0] if type(stated) is list and len(stated) == 1 else None
    if type(one) is list and len(one) > 4 and not len(one) % 2 and type(one[0]) is not list:  # Nearly all are so.
        return [np.fromiter(one, np.float64, len(one))]
    if not isinstance(stated, dict):
        is_one = len(stated) and (isinstance(stated[0], numbers.Real) or len(stated[0]) == 2 == len(stated[-1]))
        polygons = [np.array(polygon, np.float64) for polygon in ([stated] if is_one else stated) if len(polygon)]
        if any(each.size % 2 for each in polygons):
            raise ValueError("a polygon must be x, y, x, y and so on")
        # To pycocotools, four numbers would be a box.
        return [each if each.ndim == 1 and each.size > 4 else np.resize(each, max(each.size, 6)) for each in polygons]
    (height, width), counts = map(int, stated["size"]), stated["counts"]
    if not isinstance(counts, str | bytes):
        if sum(counts) != height * width or min(counts) < 0:
            raise ValueError(f"its run lengths do not add up to {width}x{height}")
        counts = coco_mask.frPyObjects({"size": [height, width], "counts": list(counts)}, height, width)["counts"]
    return {"size": [height, width], "counts": counts if isinstance(counts, str) else counts.decode()}


def checked_outlines(cell: Any) -> list[Any]:
    """The outlines in a cell. Raises `ValueError` unless all can be drawn."""
    try:
        outlines = list(map(as_outline, cell if isinstance(cell, list) else as_list(cell)))  # type: ignore[arg-type]
    except (TypeError, KeyError, OverflowError):
        raise ValueError("each outline must be a list of polygons, or run lengths with 'size' and 'counts'") from None
    polygons = (polygon for outline in outlines if isinstance(outline, list) for polygon in outline)
    if not all(np.abs(each).max() < _FARTHEST for each in polygons):
        raise ValueError("the corners of a polygon must be pixels")
    return outlines


def box_around(outline: Any) -> Array:
    if isinstance(outline, dict):
        return np.asarray(coco_mask.toBbox(outline).reshape(2, 2).cumsum(axis=0).ravel())
    points = np.concatenate(outline).reshape(-1, 2)
    return np.concatenate([points.min(axis=0), points.max(axis=0)])


def within_box(box: Any, degrees: float = 0, *, ellipse: bool = False) -> list[Array]:
    """The outline of a box, or of the ellipse in it, turned clockwise about its centre."""
    (centre, half), turn = np.array([[1, 1], [-1, 1]]) @ np.reshape(box, (2, 2)) / 2, np.exp(1j * np.radians(degrees))
    circle = np.exp(2j * np.pi * np.arange(_CORNERS_OF_AN_ELLIPSE) / _CORNERS_OF_AN_ELLIPSE)
    unit = circle if ellipse else np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j])
    return [((unit.real * half[0] + 1j * unit.imag * half[1]) * turn + complex(*centre)).view(np.float64).round(9)]


def of_patch(mask: Array, top: int, left: int, height: int, width: int) -> Any:
    """The run lengths of a small mask that lies at this place in an image."""
    mask = mask[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)] > 0
    columns, rows = np.nonzero(np.diff(mask.T, prepend=False, append=False))
    ends = (columns + max(left, 0)) * height + rows + max(top, 0)
    return as_outline({"size": [height, width], "counts": np.diff(ends, prepend=0, append=height * width).tolist()})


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
        for name in set(OUTLINE_COLUMNS) & set(table.columns):
            restored[name] = list(map(checked_outlines, table[name]))
    except (ValueError, TypeError):  # They are columns of the user's own.
        return table
    return table.assign(**{name: object_column(cells) for name, cells in restored.items()})


def swapped_pairs(order: list[int]) -> tuple[tuple[int, int], ...]:
    """The pairs of keypoints that change places in a mirror, given the one that takes each one's place."""
    return tuple((number, other) for number, other in enumerate(order) if number < other)
