"""What Hugging Face's `datasets` adds to a Parquet file: the names of classes, and a column of objects."""

import collections
import json
from typing import Any

import numpy as np

from keras_buckets.errors import InputError
from keras_buckets.index.classes import CLASS_NUMBER
from keras_buckets.index.containers.base import Row
from keras_buckets.index.containers.objects import STATED_BOXES

_BOX_KEYS, _CLASS_KEYS = ("bbox", "bboxes", "boxes"), ("category", "categories", "label", "labels", "category_id")


def features_of(schema: Any) -> dict[str, Any]:
    """The description of each column, or nothing if another program wrote the file."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return dict(described.get("info", {}).get("features") or {})


def is_image_feature(feature: Any) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "Image"


def _inner(feature: Any) -> Any:
    """The description of the items, however deep in lists they lie."""
    while isinstance(feature, list) or (isinstance(feature, dict) and "_type" in feature and "feature" in feature):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    return feature if isinstance(feature, dict) else {}


def _class_names(feature: Any) -> list[str] | None:
    """Return the names of the classes. If two have the same name, their numbers are added to keep them apart."""
    feature = _inner(feature)
    if feature.get("_type") != "ClassLabel" or not feature.get("names"):
        return None
    counts = collections.Counter(feature["names"])
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(feature["names"])]


def _named(cell: Any, names: list[str] | None, column: str) -> Any:
    """Replace the numbers of classes by their names. The number -1 stands for no label."""
    if isinstance(cell, list):
        return [_named(each, names, column) for each in cell]
    if names is None or cell is None:
        return cell
    if not -1 <= cell < len(names):
        raise InputError(f"the column {column!r} holds the class {cell}, but its metadata names {len(names)} classes")
    return None if cell < 0 else names[cell]


def add_names_and_boxes(rows: list[Row], features: dict[str, Any]) -> None:
    """Replace class numbers by their names, and `objects` by boxes and their classes."""
    for column, feature in features.items():
        if (names := _class_names(feature)) is None or not rows or column not in rows[0]:
            continue
        for row in rows:
            number, row[column] = row[column], _named(row[column], names, column)
            if isinstance(row[column], str):
                row[column + CLASS_NUMBER] = number
    of_objects = {key: _class_names(each) for key, each in _inner(features.get("objects")).items()}
    objects = [_as_lists(row.get("objects")) for row in rows]
    keys = dict.fromkeys(key for each in objects for key in each)
    of_boxes, of_classes = (next((key for key in wanted if key in keys), None) for wanted in (_BOX_KEYS, _CLASS_KEYS))
    if of_boxes is None:
        return
    for row, each in zip(rows, objects, strict=True):
        boxes = np.array(each.get(of_boxes) or np.zeros((0, 4)), np.float64)
        if boxes.shape[1:] != (4,):
            raise InputError(f"the boxes of {row['filename']} are not lists of four numbers")
        del row["objects"]
        row[STATED_BOXES], row["box_label"] = boxes, ["object"] * len(boxes)
        for key in keys:
            if key != of_boxes:
                column = "box_label" if key == of_classes else f"objects.{key}"
                row[column] = _named(each.get(key) or [], of_objects.get(key), "objects")


def _as_lists(objects: Any) -> dict[str, Any]:
    """Convert a cell of objects, which may hold a list for each key or a record for each object."""
    if isinstance(objects, list) and objects and isinstance(objects[0], dict):
        return {key: [each[key] for each in objects] for key in objects[0]}
    return objects if isinstance(objects, dict) else {}
