"""Thrift's compact protocol, for Parquet's footer and page headers. Reading past the end is an `IndexError`."""

from typing import Any

from keras_buckets.errors import ImageError

_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _STRUCT = 1, 2, 3, 7, 8, 12
_INTEGERS, _LISTS = (4, 5, 6), (9, 10)
_DEEPEST = 16


def varint(data: bytes, at: int) -> tuple[int, int]:
    """A number of seven bits a byte, and its end."""
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            return value, at
    raise ImageError("a number in its metadata does not end")


def struct(data: bytes, at: int = 0, depth: int = 0) -> tuple[dict[int, Any], int]:
    """The fields by their numbers, and the end. Strings, bytes and floats are passed over, and given as `None`.

    >>> struct(bytes([0x15, 6, 0x29, 0x25, 1, 2, 0x11, 0]))
    ({1: 3, 3: [-1, 1], 4: True}, 8)
    """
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
