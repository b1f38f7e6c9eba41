"""TFRecord files of `tf.train.Example`, read with protobuf and without TensorFlow."""

import contextlib
import functools
import struct
from collections.abc import Iterator
from typing import IO, Any

import google_crc32c

from keras_buckets.errors import ImageError, InputError, check_expansion
from keras_buckets.formats.registry import START_BYTES, suffix_for
from keras_buckets.index.annotations.base import Annotated, Shape, stated_size
from keras_buckets.index.containers.base import Container, Row, check_size
from keras_buckets.sources.base import read_exactly
from keras_buckets.sources.locations import Packing

_START = struct.Struct("<QI")  # A record's length, and the checksum of that length.
_USUAL_IMAGES = ("image/encoded", "image", "image_raw")
_FILE_NAMES = ("image/filename", "filename", "file_name")
_CORNERS = [f"image/object/bbox/{corner}" for corner in ("xmin", "ymin", "xmax", "ymax")]


def _masked_crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_tfrecord(start: bytes) -> bool:
    """The format has no signature, but the length of its first record has a checksum."""
    return len(start) >= _START.size and _START.unpack_from(start)[1] == _masked_crc(start[:8])


@functools.cache
def _example_type() -> Any:
    """The message `Example`, in a pool of its own, so that it cannot clash with TensorFlow's."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example", syntax="proto3")
    one, many = kinds.LABEL_OPTIONAL, kinds.LABEL_REPEATED
    messages = {
        "Bytes": [("value", many, kinds.TYPE_BYTES)],
        "Floats": [("value", many, kinds.TYPE_FLOAT)],
        "Integers": [("value", many, kinds.TYPE_INT64)],
        "Feature": [("bytes", one, "Bytes"), ("floats", one, "Floats"), ("integers", one, "Integers")],
        "Entry": [("key", one, kinds.TYPE_STRING), ("feature", one, "Feature")],
        "Features": [("entries", many, "Entry")],
        "Example": [("features", one, "Features")],
    }
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (field, label, kind) in enumerate(fields, 1):
            of_type = {"type": kinds.TYPE_MESSAGE, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=field, number=number, label=label, **of_type)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _records(file: IO[bytes], stored: int) -> Iterator[tuple[int, bytes]]:
    """Each record's offset and bytes."""
    offset = 0
    while start := file.read(_START.size):
        if not is_tfrecord(start):
            raise ImageError(f"it is cut short or damaged at byte {offset:,}")
        length = _START.unpack(start)[0]
        check_size(length, f"the record at byte {offset:,}")
        check_expansion(offset + length, stored)
        record = read_exactly(file, length)
        if int.from_bytes(read_exactly(file, 4), "little") != _masked_crc(record):
            raise ImageError(f"the checksum of the record at byte {offset:,} is wrong")
        yield offset + _START.size, record
        offset += _START.size + length + 4


def _is_image(values: list[Any]) -> bool:
    return len(values) == 1 and isinstance(values[0], bytes) and bool(suffix_for(values[0][:START_BYTES]))


def _text_if_it_is(value: Any) -> Any:
    with contextlib.suppress(UnicodeDecodeError):
        return value.decode() if isinstance(value, bytes) else value
    return value


def _input_feature(features: dict[str, list[Any]], x_col: str | None) -> str:
    images = [name for name, values in features.items() if _is_image(values)]
    usual = [name for name in _USUAL_IMAGES if name in images] or images
    if x_col in features or (x_col is None and len(usual) == 1):
        return x_col or usual[0]
    problem = f"its records have the features {sorted(features)}, of which {images or 'none'} hold an encoded image."
    raise InputError(f"{problem} Name the right one with x_col=")


def read_tfrecord(container: Container, file: IO[bytes], stream: Packing | None) -> list[Row]:
    """A feature becomes a column of single values, unless some record has several, or it describes objects."""
    rows, column = list[Row](), None
    for number, (offset, record) in enumerate(_records(file, container.size)):
        entries = sorted(_example_type().FromString(record).features.entries, key=lambda entry: entry.key)
        stated = ((entry.key, entry.feature) for entry in entries)
        features = {key: [*each.bytes.value, *each.floats.value, *each.integers.value] for key, each in stated}
        column = column or _input_feature(features, container.x_col)
        own = next((_text_if_it_is(features[name][0]) for name in _FILE_NAMES if features.get(name)), None)
        row: Row = {}
        for name, values in features.items():
            if _is_image(values) or (name == column and [*map(type, values)] == [bytes]):
                member = own if name == column and own and isinstance(own, str) else str(number)
                values = [container.add(member, values[0], offset + record.index(values[0]), stream)]
            elif name == column:
                continue
            row[name] = [_text_if_it_is(value) for value in values]
        image = row.pop(column, None) or [container.add_fault(f"record {number}", ImageError(f"it lacks {column!r}"))]
        if "filename" in row:
            row["stored_filename"] = row.pop("filename")
        rows.append({"filename": image, **row})
    lists = {name for row in rows for name, values in row.items() if len(values) > 1 or "/object/" in name}
    rows = [{name: each if name in lists else next(iter(each), None) for name, each in row.items()} for row in rows]
    for row in rows:  # TensorFlow's own data sets and its Object Detection API have fixed names for classes and boxes.
        labels = [row[name] for name in ("image/class/label", "image/class/text") if row.get(name) not in (None, "")]
        row |= {"label": labels[0]} if labels and "label" not in row else {}
        if lists.issuperset(_CORNERS):
            row["objects"] = _objects(row)
    return rows


def _objects(row: Row) -> Annotated:
    sides, size = [row.pop(name, []) for name in _CORNERS], stated_size(row.get("image/height"), row.get("image/width"))
    labels = row.get("image/object/class/text") or row.get("image/object/class/label") or ["object"] * len(sides[0])
    if len(set(map(len, (labels, *sides)))) > 1:
        raise InputError(f"the classes and corners of the boxes of {row['filename']} differ in number")
    return Annotated([], row["filename"], size, [Shape(label, box) for label, *box in zip(labels, *sides, strict=True)])
