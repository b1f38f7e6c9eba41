"""Parquet files with images in a column, as bytes or as Hugging Face's `{bytes, path}`.

An image is looked for as it is in the unpacked pages, which needs no knowledge of their encodings.
"""

import contextlib
import itertools
import json
import re
import urllib.parse
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from keras_buckets import files
from keras_buckets.errors import ImageError, InputError
from keras_buckets.formats.registry import START_BYTES, suffix_for
from keras_buckets.index.annotations.objects import CLASS_KEYS
from keras_buckets.index.classes import CLASS_NUMBER, distinct_names
from keras_buckets.index.containers.base import Container, Row, check_size
from keras_buckets.sources.locations import Packing
from keras_buckets.sources.members import BLOCK_CODECS
from keras_buckets.tables.cells import normalise_column_name, whole_or_text
from keras_buckets.tables.files import batches, opened

_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _STRUCT = 1, 2, 3, 7, 8, 12
_INTEGERS, _LISTS = (4, 5, 6), (9, 10)
_DEEPEST = 16
_CODECS = {0: "", 1: "snappy", 2: "gzip", 4: "brotli", 6: "zstd", 7: "lz4"}
_DICTIONARY_PAGE = 2
_SHARED_PREFIXES = 7  # The encoding DELTA_BYTE_ARRAY, under which a value does not lie in one piece.
_HEADER_BYTES = (2**14, 2**25)  # A header may hold the least and the greatest value of its page.
_SNAPPY_BLOCK = 2**16
_ROWS_AT_ONCE = 16
_USUAL_IMAGES = re.compile(r"(?i)(image|img)(_?(bytes|data))?|bytes|content|jpe?g|png")


def varint(data: bytes, at: int) -> tuple[int, int]:
    """A number of seven bits a byte, and its end."""
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            return value, at
    raise ImageError("a number in its metadata does not end")


def struct(data: bytes, at: int = 0, depth: int = 0) -> tuple[dict[int, Any], int]:
    """The fields by their numbers, and the end. Strings, bytes and floats are passed over, and given as `None`."""
    fields: dict[int, Any] = {}
    number = 0
    while data[at]:
        step, kind, at = data[at] >> 4, data[at] & 15, at + 1
        number, at = (number + step, at) if step else _value(data, at, _INTEGERS[0], depth)
        fields[number], at = (kind == _TRUE, at) if kind in (_TRUE, _FALSE) else _value(data, at, kind, depth)
    return fields, at + 1


def _value(data: bytes, at: int, kind: int, depth: int) -> tuple[Any, int]:
    if kind in _INTEGERS or kind == _BINARY:
        value, at = varint(data, at)
        return (None, at + value) if kind == _BINARY else (value >> 1 ^ -(value & 1), at)
    if kind in (_TRUE, _FALSE, _BYTE, _DOUBLE):
        return None, at + (8 if kind == _DOUBLE else 1)
    if depth > _DEEPEST or kind not in (_STRUCT, *_LISTS):
        raise ImageError("its metadata is damaged")
    if kind == _STRUCT:
        return struct(data, at, depth + 1)
    count, kind, at = data[at] >> 4, data[at] & 15, at + 1
    if count == 15:
        count, at = varint(data, at)
    if count > len(data) - at:
        raise IndexError("a list is longer than the data")
    items = []
    for _ in range(count):
        item, at = _value(data, at, kind, depth + 1)
        items.append(item)
    return items, at


class Chunk(NamedTuple):
    """One column of one row group. `codec` is empty if it is not compressed, and `None` if only pyarrow can read it."""

    start: int
    end: int
    codec: str | None


def chunks_of(container: Container) -> list[list[Chunk]]:
    """For each row group, its columns. pyarrow tells these too, but it aborts the process if they are damaged."""
    length = int.from_bytes(container.read_part(container.size - 8, 4), "little")
    check_size(length, "its footer")

    def chunk(fields: dict[int, Any]) -> Chunk:
        start = min(filter(None, (fields.get(11), fields[9])), default=0)
        return Chunk(start, start + fields[7], None if _SHARED_PREFIXES in fields[2] else _CODECS.get(fields[4]))

    try:
        footer = struct(container.read_part(max(container.size - 8 - length, 0), length))[0]
        return [[chunk(column[3]) for column in group[1]] for group in footer[4]]
    except (LookupError, TypeError, AttributeError):
        raise ImageError("its footer is damaged") from None


class _Page(NamedTuple):
    """The part of a page that holds values."""

    offset: int
    stored: int
    unpacked: int
    is_compressed: bool
    is_dictionary: bool


def pages_of(container: Container, start: int, end: int) -> Iterator[_Page]:
    if not 0 <= start <= end <= container.size:
        raise ImageError("its footer points outside the file")
    while start < end:
        header, length = _header(container, start)
        # Only a page of version 2 has this header.
        second: dict[int, Any] = header[8] if isinstance(header.get(8), dict) else {}
        sizes: list[Any] = [header.get(2), header.get(3), second.get(5, 0), second.get(6, 0)]
        if any(type(size) is not int or size < 0 for size in sizes) or start + length + sizes[1] > container.size:
            raise ImageError(f"the header of the page at byte {start:,} is damaged")
        unpacked, stored, levels = sizes[0], sizes[1], min(sum(sizes[2:]), *sizes[:2])  # Its levels are not compressed.
        check_size(max(unpacked, stored), f"the page at byte {start:,}")
        kinds = second.get(7, True), header.get(1) == _DICTIONARY_PAGE
        yield _Page(start + length + levels, stored - levels, unpacked - levels, *kinds)
        start += length + stored


def _header(container: Container, offset: int) -> tuple[dict[int, Any], int]:
    for length in _HEADER_BYTES:
        with contextlib.suppress(IndexError):
            return struct(container.read_part(offset, length))
    raise ImageError(f"the header of the page at byte {offset:,} does not end")


def snappy_blocks(data: bytes) -> list[int]:
    """Where each 64 KB of a Snappy stream's output begins in `data`, and then its end; or nothing, if they do not
    begin with an element. Compressors make such blocks independent, so one image needs only its own few."""
    size, at = varint(data, 0)
    starts, out = [at], 0
    while out < size:
        end = min(out + _SNAPPY_BLOCK, size)
        while out < end:
            tag = data[at]
            kind, length = tag & 3, (tag >> 2) + 1
            if kind:
                out, at = out + (4 + (tag >> 2 & 7) if kind == 1 else length), at + (0, 2, 3, 5)[kind]
                continue
            more = max(length - 60, 0)
            length = int.from_bytes(data[at + 1 : at + 1 + more], "little") + 1 if more else length
            out, at = out + length, at + 1 + more + length
        if out != end:
            return []
        starts.append(at)
    return starts


class _Unpacked:
    """A page with its bytes. `codec` is that of its column, and is empty if there is none."""

    def __init__(self, container: Container, page: _Page, codec: str) -> None:
        self._codec = codec = codec if page.is_compressed else ""
        self._page, self._cursor, self._blocks = page, 0, list[int]()
        self._data = stored = container.read_part(page.offset, page.stored)
        if codec == "snappy":
            size, at = varint(stored, 0)
            if size != page.unpacked:
                raise ImageError(f"the page at byte {page.offset:,} is damaged")
            self._page = page._replace(offset=page.offset + at, stored=page.stored - at)
            self._data = bytes(BLOCK_CODECS["snappy"](stored[at:], size))
            self._blocks = self._independent([start - at for start in snappy_blocks(stored)], stored[at:])
        elif codec:
            self._data = BLOCK_CODECS[codec](stored, page.unpacked)

    def _independent(self, starts: list[int], stored: bytes) -> list[int]:
        for number in range(1, len(starts) - 1):
            length = min(_SNAPPY_BLOCK, len(self._data) - number * _SNAPPY_BLOCK)
            try:
                BLOCK_CODECS["snappy"](stored[starts[number] : starts[number + 1]], length)
            except Exception:  # It refers to an earlier block.
                return []
        return starts

    def find(self, value: bytes, *, anywhere: bool = False) -> tuple[int, Packing | None] | None:
        """The place of the next copy of `value`."""
        at = self._data.find(value, self._cursor)
        if at < 0 and (not anywhere or (at := self._data.find(value)) < 0):
            return None
        self._cursor = at + len(value)
        (offset, stored, unpacked, *_), codec = self._page, self._codec
        if not codec:
            return offset + at, None
        if not self._blocks:
            return offset, Packing(codec, stored, unpacked, at)
        first, after = at // _SNAPPY_BLOCK, -(-self._cursor // _SNAPPY_BLOCK)
        start, size = self._blocks[first], min(after * _SNAPPY_BLOCK, unpacked) - first * _SNAPPY_BLOCK
        return offset + start, Packing(codec, self._blocks[after] - start, size, at % _SNAPPY_BLOCK)


class ChunkPlaces:
    """Finds the values of one column of one row group, which must be asked for in their order.
    Make it before pyarrow reads the column, since it checks the sizes that pyarrow would trust."""

    def __init__(self, container: Container, chunk: Chunk) -> None:
        pages, codec = list(pages_of(container, chunk.start, chunk.end)), chunk.codec
        self._remaining = (_Unpacked(container, page, codec) for page in pages if codec is not None)
        self._dictionary = next(self._remaining, None) if pages and pages[0].is_dictionary else None
        self._page: _Unpacked | None = None
        self._known: dict[tuple[int, int], tuple[int, Packing | None]] = {}

    def find(self, value: bytes) -> tuple[int, Packing | None] | None:
        """`None` if no page holds the value in one piece."""
        found = self._known.get(key := (hash(value), len(value))) or (self._page and self._page.find(value))
        if not found and self._dictionary and (found := self._dictionary.find(value, anywhere=True)):
            self._known[key] = found
        while not found and (page := next(self._remaining, None)) is not None:
            self._page, found = page, page.find(value)
        return found or None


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
