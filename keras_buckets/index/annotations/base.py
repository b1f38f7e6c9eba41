"""What every reader of annotations gives, and the columns of an index that come of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pycocotools import mask as coco_mask

from keras_buckets import files
from keras_buckets.arrays import object_column
from keras_buckets.errors import InputError
from keras_buckets.sources import source_for
from keras_buckets.tables.lists import OUTLINE_COLUMNS, as_list

_FARTHEST = 1e6  # Drawing takes memory for each pixel along a polygon's edges.


@dataclass
class Annotated:
    """The objects of one image.

    Attributes:
        names: What the image may be called, the likeliest first. A name need not have a suffix.
        where: The file, and the place in it, for messages.
        size: The (height, width) that the annotation states, if it does.
        boxes: Each as x1, y1, x2, y2.
        keypoints: For each box a list of [x, y, visibility], or nothing if the format has none.
        outlines: For each box its outline, which may be empty; see `checked_outlines`.
        crowds: The outlines of regions whose objects are not marked one by one.
        flip_pairs: Each way in which a mirror swaps the keypoints of some object.
        relative: Whether coordinates are shares of the width and height.
        in_parts: Whether other entries may hold further objects of the same image, as the rows of a table do.
        more: Further columns for the image's row.
    """

    names: list[str]
    where: str
    size: tuple[float, float] | None = None
    boxes: list[list[float]] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    keypoints: list[list[list[float]]] = field(default_factory=list)
    outlines: list[Any] = field(default_factory=list)
    crowds: list[Any] = field(default_factory=list)
    flip_pairs: set[tuple[tuple[int, int], ...]] = field(default_factory=set)
    relative: bool = False
    in_parts: bool = False
    more: Mapping[str, Any] = field(default_factory=dict)


def read_bytes(name: str, storage: files.StorageOptions) -> bytes:
    try:
        return source_for(name, storage).read(name)
    except OSError as error:
        raise InputError(f"The annotations {name} cannot be read: {files.reason(error)}.") from error


def swapped_pairs(order: list[int]) -> tuple[tuple[int, int], ...]:
    """The pairs of keypoints that change places, given the one that takes each one's place."""
    return tuple((number, other) for number, other in enumerate(order) if number < other)


def stated_size(height: Any, width: Any) -> tuple[float, float] | None:
    """Some tools write 0, or nothing, where they do not know the size."""
    size = float(height or 0), float(width or 0)
    return size if size[0] > 0 and size[1] > 0 else None


def checked_outlines(cell: Any) -> list[Any]:
    """A list of outlines, each a list of flat arrays or a dict of compressed run lengths. Raises `ValueError`."""
    try:
        return [_outline(each) for each in (cell if isinstance(cell, list) else as_list(cell))]  # type: ignore[union-attr]
    except (TypeError, KeyError, OverflowError):
        raise ValueError("each outline must be a list of polygons, or run lengths with 'size' and 'counts'") from None


def _outline(outline: Any) -> Any:
    if not isinstance(outline, dict):
        one = len(outline) and np.shape(outline[0]) in ((), (2,)) and np.shape(outline[-1]) == np.shape(outline[0])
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
        for name in set(OUTLINE_COLUMNS) & set(table.columns):
            restored[name] = list(map(checked_outlines, table[name]))
    except (ValueError, TypeError):  # They are columns of the user's own.
        return table
    return table.assign(**{name: object_column(cells) for name, cells in restored.items()})
