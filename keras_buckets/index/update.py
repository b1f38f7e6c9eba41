"""Indexing again, opening only the files that are new or have changed."""

from dataclasses import replace
from typing import Any

import pandas as pd

from keras_buckets import files
from keras_buckets.errors import InputError, without_passwords
from keras_buckets.index import columns
from keras_buckets.index.build import IndexLike, build
from keras_buckets.index.reading import COLUMNS, DEFAULTS, reading_of
from keras_buckets.index.scan import Scanned, ScanOptions


def update_index(old: pd.DataFrame, source: IndexLike, options: ScanOptions, **how: Any) -> tuple[pd.DataFrame, Any]:
    """The index of `source` as it is now, and the files that are new, changed or vanished since `old`."""
    same_reading = DEFAULTS | reading_of(old) == {"exif": options.exif, "dpi": options.dpi}
    known, before = _known(old) if same_reading else {}, _stamps(old)
    options = replace(
        options,
        ignore_error=lambda name, error: isinstance(error, FileNotFoundError) and without_passwords(name) in before,
    )
    how["batch_size"] = columns.stored_batch_size(old) if how["batch_size"] is None else how["batch_size"]
    table = build(source, options=options, known=known, **how)
    if table.empty:
        raise InputError("Every file of the index has vanished. If that is right, write a new index without --update.")
    lost = [column for column in old.columns if column not in (*table.columns, "page", *COLUMNS.values())]
    if lost:
        way_out = "Give the labels that the index was made with, or write a new index without --update."
        raise InputError(f"Updating would lose the columns {', '.join(map(repr, lost))}. {way_out}")
    now, sizes_before, sizes_now = _stamps(table), _first_sizes(old), _first_sizes(table)
    new, vanished = [name for name in now if name not in before], [name for name in before if name not in now]
    kept = (name for name in now if name in before)
    changed = [name for name in kept if (before[name], sizes_before[name]) != (now[name], sizes_now[name])]
    return table, {"new": new, "changed": changed, "vanished": vanished}


def _stamps(table: pd.DataFrame) -> dict[str, tuple[int, float]]:
    times = table["file_mtime"].fillna(-1).tolist() if "file_mtime" in table.columns else [-1.0] * len(table)
    stamps = zip(columns.integers(table, "file_size").tolist(), times, strict=True)
    return dict(zip(map(without_passwords, table["filename"]), stamps, strict=True))


def _first_sizes(table: pd.DataFrame) -> dict[str, str]:
    """The size of each file's first row, which changes if the file is read in another way."""
    return dict(zip(map(without_passwords, table["filename"][::-1]), table["wxh"][::-1], strict=True))


def _known(old: pd.DataFrame) -> dict[str, Scanned]:
    """The files that the index describes in full. It may lack pages of a TIFF or PDF, so those are read again."""
    if "turn" in old.columns or "orientation" not in old.columns:
        return {}
    stamps = _stamps(old)
    pages = zip(*(columns.integers(old, name).tolist() for name in ("height", "width", "orientation")), strict=True)
    single = (".png", ".jpg", ".jpeg")
    return {
        name: Scanned(name, *stamps[without_passwords(name)], (page,))
        for name, page in zip(old["filename"], pages, strict=True)
        if page[2] and ("page" not in old.columns or files.suffix(name) in single)
    }
