"""The classes and characters of a whole table, which its parts remember so that all number them alike."""

import contextlib
from collections.abc import Collection, Iterable
from typing import Any

import pandas as pd

from keras_buckets.errors import InputError
from keras_buckets.index.classes import encode, label_column
from keras_buckets.index.columns import RESERVED
from keras_buckets.tables.columns import note, noted
from keras_buckets.tables.lists import as_list, class_name, is_empty

_FEW_CLASSES, _MOST_CLASSES = 100, 100_000


def remember_whole(table: pd.DataFrame, parts: Iterable[pd.DataFrame], *, labels: Collection[Any]) -> None:
    """Give the `parts` what some of them lack of the table's columns. `labels` are known to hold classes.
    Another column counts if its values repeat or are few. One of identifiers or captions does not."""
    parts, labels = list(parts), [*labels, label_column(table)]
    for column in table.columns.drop_duplicates(keep=False):
        if column in ("filename", *RESERVED) or table[column].dtype.kind not in "Oiufb":
            continue
        most = _MOST_CLASSES if column in labels else min(max(len(table) // 2, _FEW_CLASSES), _MOST_CLASSES)
        whole, in_parts = _contents(table[column], most), [_contents(part[column], most) for part in parts]
        for kind, values in whole.items():
            before = noted(table, column, kind)
            if any(each.get(kind) != values for each in in_parts) and not values <= set(before):
                ordered = sorted(values, key=str)
                with contextlib.suppress(InputError):  # Only cells that may list several classes can be empty.
                    ordered = encode(table, column, None)[1] if kind == "classes" else ordered
                for part in parts:
                    note(part, column, kind, ordered)


def _contents(cells: "pd.Series[Any]", most: int) -> dict[str, set[Any]]:
    """What `noted` would give for these cells."""
    if cells.dtype.kind == "O" and pd.api.types.infer_dtype(cells).startswith("mixed"):
        distinct = [cell for cell in cells.tolist() if not is_empty(cell)]
    else:
        distinct = cells.dropna().unique().tolist()
    found: dict[str, set[Any]] = {"classes": set(), "items": set(), "characters": set()}
    for cell in distinct:
        if isinstance(cell, str):
            found["characters"].update(cell)
        if isinstance(cell, str | int | float) and len(found["classes"]) <= most:
            found["classes"].add(class_name(cell))
        if getattr(cell, "ndim", 1) == 1 and not isinstance(cell, int | float) and len(found["items"]) <= most:
            found["items"].update(class_name(item) for item in as_list(cell) or () if isinstance(item, str | int))
    return {kind: values for kind, values in found.items() if values and (kind == "characters" or len(values) <= most)}
