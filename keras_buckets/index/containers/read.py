"""Telling containers apart by their content, and joining their rows into one table."""

import bz2
import collections
import gzip
import lzma
import re
from collections.abc import Iterable
from typing import IO, Any

import pandas as pd

from keras_buckets import files
from keras_buckets.arrays import object_column
from keras_buckets.errors import ImageError, InputError, counted, listing, warn
from keras_buckets.index.columns import RESERVED
from keras_buckets.index.containers import archives, parquet, tfrecord
from keras_buckets.index.containers.base import Container, Row
from keras_buckets.index.scan import Scanned, ScanOptions, Scans, scan
from keras_buckets.progress import progress_bar
from keras_buckets.sources.locations import Packing
from keras_buckets.sources.members import forget_remote_containers
from keras_buckets.tables.cells import note, noted

_STREAMS: Any = {b"\x1f\x8b": ("targz", gzip.open), b"BZh": ("tarbz2", bz2.open), b"\xfd7zXZ": ("tarxz", lzma.open)}
# A file with such a name that cannot be read as a container is reported as damaged.
_NAMES = re.compile(r"(?i)\.(tar(\.gz|\.bz2|\.xz)?|tgz|tbz2?|txz|zip|parquet|(tfrec(ords?)?|record)(-\d+-of-\d+)?)$")


class NotAContainerError(Exception):
    """The file is of another kind."""


def is_named_as_container(name: str) -> bool:
    return _NAMES.search(files.own_path(name)) is not None


def parquet_holds_images(name: str, x_col: str | None, options: ScanOptions) -> bool:
    """Tell whether a Parquet file is a container of images.
    A damaged file counts as one, because the reader of containers reports the damage without loading the whole file."""
    try:
        return parquet.holds_images(Container(name, x_col, options).open(), x_col)
    except (ImportError, FileNotFoundError):
        return False
    except Exception:  # pyarrow raises many kinds.
        return True


def rows_in(container: Container) -> list[Row]:
    """Raises `NotAContainerError`, or whatever a library makes of a damaged file."""
    file: IO[bytes] = container.open()
    start, stream = file.read(512), None
    file.seek(0)
    if not tfrecord.is_tfrecord(start) and start[257:262] != b"ustar":
        if start.startswith(b"PAR1"):
            if not parquet.holds_images(file, container.x_col):
                raise NotAContainerError
            return parquet.read_parquet(container, file)
        if start.startswith((b"PK\3\4", b"PK\5\6")):
            return archives.rows_of(container, archives.zip_members(container, file), is_shard=False)
        for signature, (codec, unpack) in _STREAMS.items():
            if stream is None and start.startswith(signature):
                file, stream = unpack(file), Packing(codec)
                start = file.read(512)
                file.seek(0)
    if tfrecord.is_tfrecord(start):
        return tfrecord.read_tfrecord(container, file, stream)
    if start[257:262] == b"ustar" or files.suffix(container.name) == ".tar":
        return archives.rows_of(container, archives.tar_members(container, file, stream), is_shard=True)
    if is_named_as_container(container.name):
        raise ImageError("it does not begin as a tar, zip, Parquet or TFRecord file does")
    raise NotAContainerError


def read_containers(names: list[str], x_col: str | None, options: ScanOptions) -> tuple[dict[str, Container], Scans]:
    """Those of the files that are containers, with their rows, and what the headers of their images say."""
    forget_remote_containers()
    found: dict[str, Container] = {}
    scanned: Scans = {}
    notes: dict[str, list[str]] = collections.defaultdict(list)
    with progress_bar(len(names), "Reading containers") as bar:
        for name in names:
            try:
                container = found[name] = Container(name, x_col, options)
                container.rows = rows_in(container)
                scanned.update(container.scanned)
                for text, item in container.notes or ([] if container.rows else [("These hold no image", name)]):
                    notes[text].append(item)
            except NotAContainerError:
                del found[name]
            except (ImportError, Warning):
                raise
            except Exception as error:  # The libraries raise many kinds.
                found[name] = Container(name, x_col, options)
                notes["Left out containers that cannot be read"].append(_fault(name, error, options))
            bar.update()
    for text, items in notes.items():
        warn(f"{text} ({counted(len(items), 'case')}):{listing(items)}")
    # Hugging Face may name a file beside the container in place of an image's bytes.
    beside = [row["filename"] for each in found.values() for row in each.rows if row["filename"] not in scanned]
    return found, scanned | scan(beside, options, {})


def _fault(name: str, error: Exception, options: ScanOptions) -> str:
    message = f"{name} cannot be read: {files.reason(error).rstrip('.')}."
    if isinstance(error, InputError) and re.search("(x_col|encoding|box_format)=", message):
        raise InputError(message) from None
    if options.on_error == "raise":
        way_out = 'Copy or write it again, or leave it out with on_error="skip" (--on-error skip).'
        raise ImageError(f"{message}\n{way_out}") from error
    return message


def as_table(rows: list[Row], scanned: Scans, containers: Iterable[Container] = ()) -> pd.DataFrame:
    """A column that bears one of the index's own names gets `stored_` before it, unless it says the same."""
    columns: dict[str, Any] = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        cells = [row.get(name) for row in rows]
        if name in ("height", "width"):
            found = (scanned[row["filename"]] for row in rows)
            sides = (each.pages[0][name == "width"] if isinstance(each, Scanned) else None for each in found)
            if all(side in (None, cell) for side, cell in zip(sides, cells, strict=True)):
                continue
        if name == "label" and all(cell is None for cell in cells):  # A test set often has no labels at all.
            continue
        series = pd.Series(object_column(cells), dtype=object)
        kinds = set(map(type, cells))
        numeric = kinds <= {int, float} or kinds == {bool} or kinds == {float, type(None)}
        columns[f"stored_{name}" if name in RESERVED else name] = series.infer_objects() if numeric else series
    table = pd.DataFrame(columns).rename(columns={"boxes": "stored_boxes"} if "objects" in columns else {})
    for name, classes in (item for container in containers for item in container.declared.items()):
        note(table, name, "declared", list(dict.fromkeys([*noted(table, name, "declared"), *classes])))
    return table
