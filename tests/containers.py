"""Containers as the usual tools write them, from a list of encoded images."""

import gzip
import io
import json
import struct
import tarfile
import zipfile

import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def encoded(pixels, kind="PNG", **how):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **how)
    return file.getvalue()


def write_tar(path, members, mode="w", **how):
    """`members` is a dict or a list of pairs, of a name and bytes."""
    with tarfile.open(path, mode, **how) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


def write_zip(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def write_parquet(path, columns, features=None, **how):
    metadata = None if features is None else {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=metadata), path, **how)
    return path


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _feature(value):
    values = value if isinstance(value, list) else [value]
    if values and isinstance(values[0], int):
        return _field(3, _field(1, b"".join(map(_varint, values))))
    if values and isinstance(values[0], float):
        return _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))
    return _field(1, b"".join(_field(1, each) for each in values))


def with_crc(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def write_tfrecord(path, examples, *, gzipped=False):
    records = b""
    for example in examples:
        entries = (_field(1, _field(1, key.encode()) + _field(2, _feature(value))) for key, value in example.items())
        record = _field(1, b"".join(entries))
        records += with_crc(struct.pack("<Q", len(record))) + with_crc(record)
    path.write_bytes(gzip.compress(records) if gzipped else records)
    return path


def samples(images, first=0):
    """The members of a WebDataset shard, with each image's number as its class."""
    pairs = (((f"{n:04}.cls", b"%d" % n), (f"{n:04}.png", data)) for n, data in enumerate(images, first))
    return dict(member for pair in pairs for member in pair)
