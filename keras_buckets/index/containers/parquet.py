"""Parquet files with images in a column, as bytes or as Hugging Face's `{bytes, path}`."""

import itertools
import json
import re
import urllib.parse
from collections.abc import Iterator
from typing import IO, Any

from keras_buckets import files
from keras_buckets.errors import ImageError, InputError
from keras_buckets.formats.in_memory import suffix_for
from keras_buckets.formats.registry import START_BYTES
from keras_buckets.index.annotations.sheet import CLASS_KEYS
from keras_buckets.index.classes import CLASS_NUMBER, distinct_names
from keras_buckets.index.containers.base import Container, Row
from keras_buckets.index.containers.parquet_pages import ChunkPlaces, chunks_of
from keras_buckets.sources.locations import Packing
from keras_buckets.tables.cells import whole_or_text
from keras_buckets.tables.columns import normalise_column_name
from keras_buckets.tables.parquet import batches, opened

_ROWS_AT_ONCE = 16
_USUAL_IMAGES = re.compile(r"(?i)(image|img)(_?(bytes|data))?|bytes|content|jpe?g|png")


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


def _holds_bytes(kind: Any) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return "binary" in str(kind).partition("<")[0] or any(map(_holds_bytes, inner))


def _byte_columns(parquet: Any) -> dict[str, int]:
    """The columns of bytes or of `{bytes, path}`, each with the number of its leaf in the file."""
    leaves = {parquet.schema.column(number).path: number for number in range(len(parquet.schema))}
    binary = (field for field in parquet.schema_arrow if _holds_bytes(field.type))
    paths = {field.name: field.name + (".bytes" if field.type.num_fields else "") for field in binary}
    return {name: leaves[path] for name, path in paths.items() if path in leaves}


def _own_spelling(names: list[str], wanted: str) -> str | None:
    alike = (name for name in names if normalise_column_name(name) == normalise_column_name(wanted))
    return wanted if wanted in names else next(alike, None)


def holds_images(file: IO[bytes], x_col: str | None) -> bool:
    """Whether the images are in the file, which is otherwise a table that names them."""
    parquet = opened(file)
    of_bytes, features = _byte_columns(parquet), features_of(parquet.schema_arrow)
    if x_col is None and any(map(is_image_feature, features.values())):
        return True
    if x_col is None and any(map(_USUAL_IMAGES.fullmatch, of_bytes)):
        return True
    named = _own_spelling(parquet.schema_arrow.names, x_col or "filename")
    return bool(of_bytes) and (named is None or named in of_bytes)


def read_parquet(container: Container, file: IO[bytes]) -> list[Row]:
    """Read the rows of a Parquet file. In a further column of images, such as masks, names replace the bytes."""
    parquet = opened(file)
    schema, of_bytes = parquet.schema_arrow, _byte_columns(parquet)
    features = features_of(schema)
    column = _input_column(list(of_bytes), features, container.x_col)
    nested = [field.name for field in schema if _holds_bytes(field.type) and field.name not in of_bytes]
    others = [name for name in schema.names if name not in (*of_bytes, *nested)]
    cells = {"filename": list(_names(container, parquet, column, of_bytes[column], is_input=True))}
    parts = list(batches(parquet, container.size, others)) if others else []
    for name in schema.names:
        if name in others:
            cells["stored_filename" if name == "filename" else name] = [x for y in parts for x in y[name].to_pylist()]
        elif name != column:
            found = [] if name in nested else list(_names(container, parquet, name, of_bytes[name], is_input=False))
            if any(found):
                cells[name] = found
            else:
                note = "Left out columns of bytes that are no single image"
                container.notes.append((note, f"{container.name}: {name}"))
    if any(len(each) != parquet.metadata.num_rows for each in cells.values()):
        raise ImageError(f"its footer claims {parquet.metadata.num_rows:,} rows, which its columns do not have")
    shared = {key: value for key, value in _partitions(container.name) if key not in cells}
    rows = [dict(zip(cells, values, strict=True)) | shared for values in zip(*cells.values(), strict=True)]
    container.declared = add_names(rows, features)
    return rows


def _partitions(name: str) -> Iterator[tuple[str, Any]]:
    """The columns by which a data set is partitioned are not in its files, but in folders such as `label=cat`."""
    for folder in itertools.takewhile(lambda folder: "=" in folder, files.own_path(name).split("/")[-2::-1]):
        key, value = map(urllib.parse.unquote, folder.split("=", 1))
        yield key, None if value == "__HIVE_DEFAULT_PARTITION__" else whole_or_text(value)


def _input_column(of_bytes: list[str], features: dict[str, Any], x_col: str | None) -> str:
    images = [name for name in of_bytes if is_image_feature(features.get(name))] or of_bytes
    found = _own_spelling(of_bytes, x_col or "image")
    if found is None and (x_col is not None or len(images) != 1):
        raise InputError(f"its columns of bytes are {of_bytes}. Name the one that holds the images with x_col=")
    return found or images[0]


def _names(container: Container, parquet: Any, column: str, leaf: int, *, is_input: bool) -> Iterator[Any]:
    """The name of each row's image. Only a few rows, and the page that holds them, are in memory at a time."""
    numbers = itertools.count()
    for group, chunks in enumerate(chunks_of(container)):
        places = ChunkPlaces(container, chunks[leaf])
        parts = batches(parquet, container.size, [column], _ROWS_AT_ONCE, group)
        for row, cell in enumerate(cell for batch in parts for cell in batch.column(column).to_pylist()):
            number = next(numbers)
            data, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)
            if data and (is_input or suffix_for(data[:START_BYTES])):
                offset, packing = places.find(data) or (group, Packing("rows", leaf, 0, row))
                yield container.add(path or str(number), data, offset, packing)
            elif path and not data:
                yield files.join(files.parent(container.name), path)
            else:
                yield container.add_fault(f"row {number}", ImageError("it holds no image")) if is_input else None
