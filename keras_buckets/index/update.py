"""Indexing again, opening only the files that are new or have changed."""

from dataclasses import replace
from typing import Any

import pandas as pd

from keras_buckets import files
from keras_buckets.errors import InputError
from keras_buckets.index import columns
from keras_buckets.index.build import IndexLike, build
from keras_buckets.index.scan import Scanned, ScanOptions


def update_index(
    old: pd.DataFrame,
    source: IndexLike,
    labels: files.PathLike | None,
    options: ScanOptions,
    *,
    batch_size: int | None,
    **how: Any,
) -> tuple[pd.DataFrame, dict[str, list[str]]]:
    """The index of `source` as it is now, and the files that are new, changed or vanished since `old`."""
    known, before = _known(old), _stamps(old)
    options = replace(options, ignore_error=lambda name, error: isinstance(error, FileNotFoundError) and name in before)
    if batch_size is None:
        batch_size = columns.stored_batch_size(old)
    table = build(source, labels, options, batch_size=batch_size, known=known, **how)
    if table.empty:
        raise InputError("Every file of the index has vanished. If that is right, write a new index without --update.")
    lost = [column for column in old.columns if column not in table.columns and column != "page"]
    if lost:
        raise InputError(
            f"Updating would lose the columns {', '.join(map(repr, lost))}. "
            "Give the labels that the index was made with, or write a new index without --update."
        )
    now = _stamps(table)
    return table, {
        "new": [name for name in now if name not in before],
        "changed": [name for name, stamp in now.items() if before.get(name, stamp) != stamp],
        "vanished": [name for name in before if name not in now],
    }


def _stamps(table: pd.DataFrame) -> dict[str, tuple[int, float]]:
    times = table["file_mtime"].fillna(-1).tolist() if "file_mtime" in table.columns else [-1.0] * len(table)
    stamps = zip(columns.integers(table, "file_size").tolist(), times, strict=True)
    return dict(zip(table["filename"], stamps, strict=True))


def _known(old: pd.DataFrame) -> dict[str, Scanned]:
    """The files that the index describes in full. It may hold only some pages of a TIFF or PDF, so in an
    index with pages those are read again."""
    if "turn" in old.columns or "orientation" not in old.columns:
        return {}
    stamps = _stamps(old)
    pages = zip(*(columns.integers(old, name).tolist() for name in ("height", "width", "orientation")), strict=True)
    single = (".png", ".jpg", ".jpeg")
    return {
        name: Scanned(name, *stamps[name], (page,))
        for name, page in zip(old["filename"], pages, strict=True)
        if page[2] and ("page" not in old.columns or files.suffix(name) in single)
    }
