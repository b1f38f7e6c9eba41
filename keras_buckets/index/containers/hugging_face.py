"""What Hugging Face's `datasets` adds to a Parquet file: which columns are images, and the names of classes."""

import json
from typing import Any

from keras_buckets.errors import InputError
from keras_buckets.index.annotations.sheet import CLASS_KEYS
from keras_buckets.index.classes import CLASS_NUMBER, distinct_names
from keras_buckets.index.containers.base import Row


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
    feature = _inner(feature)
    names = feature.get("_type") == "ClassLabel" and feature.get("names")
    return list(distinct_names(dict(enumerate(names))).values()) if names else None


def _named(cell: Any, feature: Any, names: list[str] | None, column: str) -> Any:
    """Replace the numbers of classes by their names, at any depth. The number -1 stands for no label."""
    if isinstance(cell, list):
        return [_named(each, feature, names, column) for each in cell]
    if isinstance(cell, dict):
        return {key: _named(each, None, feature.get(key), column) for key, each in cell.items()} if feature else cell
    if names is None or cell is None:
        return cell
    if not -1 <= cell < len(names):
        raise InputError(f"the column {column!r} holds the class {cell}, but its metadata names {len(names)} classes")
    return None if cell < 0 else names[cell]


def add_names(rows: list[Row], features: dict[str, Any]) -> dict[str, list[Any]]:
    """Replace class numbers by their names. Return the classes of each column, or of its objects."""
    declared = {}
    for column, feature in features.items():
        names, inner = _class_names(feature), {key: _class_names(each) for key, each in _inner(feature).items()}
        if classes := names or (column == "objects" and next(filter(None, map(inner.get, CLASS_KEYS)), None)):
            declared[column] = classes
            for row in rows if rows and column in rows[0] else ():
                number, row[column] = row[column], _named(row[column], inner, names, column)
                row |= {column + CLASS_NUMBER: number} if isinstance(row[column], str) else {}
    return declared
