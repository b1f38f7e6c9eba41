"""Detections as the results that pycocotools scores."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pycocotools.mask

from keras_buckets.arrays import Array
from keras_buckets.box_formats import from_xyxy, to_xyxy
from keras_buckets.errors import InputError
from keras_buckets.fields.columns import Columns
from keras_buckets.index.classes import class_numbers
from keras_buckets.index.columns import integers
from keras_buckets.nested import to_numpy
from keras_buckets.tables.columns import noted

_SYNONYMS = {"classes": "labels", "confidence": "scores"}


def to_coco(
    results: Any, table: pd.DataFrame, *, category_ids: Mapping[Any, Any] | None = None
) -> list[dict[str, Any]]:
    """Return detections with the ids of the annotation file, as a list that `COCO.loadRes` and `json.dump` take.

    Args:
        results: What `predict(model, original_size=True)` gives: a dict for each row of the table, or one dict of
            arrays. The keys are `boxes`, `labels` (or `classes`), `scores` (or `confidence`), and optionally `masks`
            and `keypoints`. If you make it yourself, boxes are `[x1, y1, x2, y2]`, and labels count the table's classes
            from 0.
        table: The index that was predicted. One that was built from a COCO file has the column `image_id`.
        category_ids: The id of each class name, if the table was not built from a COCO file.
    """
    if "image_id" not in table.columns:
        raise InputError("The table has no column 'image_id'. Build the index from the COCO file, or add that column.")
    of_labels = "box_label" if "box_label" in table.columns else "label"
    ids = dict(noted(table, of_labels, "ids") if category_ids is None else category_ids)
    names = getattr(results, "class_names", None) or Columns(table, "").class_lists(of_labels, None, "\0")[2]
    places = class_numbers(names, list(ids))
    if (box_format := getattr(results, "box_format", "xyxy")) is None:
        raise InputError("These boxes are in the pixels of their batches. Predict with original_size=True.")
    if isinstance(results, Mapping):
        results = [dict(zip(results, row, strict=True)) for row in zip(*results.values(), strict=True)]
    if len(results) != len(table):
        raise InputError(
            f"There are {len(results):,} results for {len(table):,} rows. Pass the table that was predicted."
        )
    sizes, found = np.column_stack([integers(table, "height"), integers(table, "width")]), []
    sizes = np.where(integers(table, "turn")[:, None] % 180, sizes[:, ::-1], sizes)
    for row, (result, image, size) in enumerate(zip(results, table["image_id"].tolist(), sizes, strict=True)):
        if result is None:  # The row was skipped.
            continue
        result = {_SYNONYMS.get(key, key): to_numpy(value) for key, value in result.items()}
        if lacking := [key for key in ("boxes", "labels", "scores") if key not in result]:
            raise InputError(f"row {row}: the result has the keys {list(result)}, and needs {lacking} too.")
        boxes = from_xyxy(to_xyxy(result["boxes"].reshape(-1, 4).astype(float), box_format, size), "xywh", size)
        for at in np.flatnonzero(result["labels"] >= 0).tolist():
            if (label := int(result["labels"][at])) >= len(names) or (place := places[label]) is None:
                raise InputError(f"row {row}: no category id is known for class {label} of {names}. Pass category_ids.")
            entry = {"image_id": image, "category_id": list(ids.values())[place], "bbox": boxes[at].tolist()}
            found.append(entry | {"score": float(result["scores"][at])} | _further(result, at, tuple(size), row))
    return found


def _further(result: dict[str, Array], at: int, size: tuple[int, ...], row: int) -> dict[str, Any]:
    """One object's keypoints, and its mask as run lengths."""
    entry: dict[str, Any] = {}
    if "keypoints" in result:
        points = result["keypoints"][at]
        entry["keypoints"] = np.column_stack([points[:, :2], np.ones(len(points))]).ravel().tolist()
    if "masks" in result:
        if (mask := result["masks"][at]).shape[-2:] != size:
            raise InputError(f'row {row}: a mask is {mask.shape}, not {size}. Predict with label_mode="instances".')
        lengths = pycocotools.mask.encode(np.asfortranarray(mask.reshape(size) > 0.5, np.uint8))
        entry["segmentation"] = {"size": list(map(int, size)), "counts": lengths["counts"].decode()}
    return entry
