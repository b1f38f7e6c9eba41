"""Cells that hold lists, such as boxes and their classes, in formats that have no lists."""

import ast
import json
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import object_column

OUTLINE_COLUMNS = ("outlines", "crowds")  # They mix lists and dicts, which Parquet can hold only as text.


def is_empty(cell: Any) -> bool:
    """Whether a cell holds nothing at all, as `None` and NaN do."""
    return bool(pd.api.types.is_scalar(cell) and pd.isna(cell))


def plain(value: Any) -> Any:
    """Arrays, tuples and sets as lists, at any depth."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return [plain(part) for part in value] if isinstance(value, list | tuple | np.ndarray) else value


def as_list(cell: Any) -> list[Any] | None:
    """A cell as a list, also if it is written as JSON or Python, or is empty; `None` if it is a single value.

    >>> as_list('[[1, 2]]'), as_list("['a', 'b']"), as_list(None), as_list("[draft]")
    ([[1, 2]], ['a', 'b'], [], None)
    """
    if isinstance(cell, str) and cell.startswith("["):
        for parse in (json.loads, ast.literal_eval):
            try:
                return list(plain(parse(cell)))
            except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                continue
    if is_empty(cell) or (isinstance(cell, str) and not cell.strip()):
        return []
    value = plain(cell)
    return value if isinstance(value, list) else None


def with_plain_lists(table: pd.DataFrame, *, as_text: bool) -> pd.DataFrame:
    """For writing: arrays in cells as lists, or with `as_text` as JSON."""

    def convert(cell: Any, *, as_text: bool) -> Any:
        nested = isinstance(cell, np.ndarray) and cell.ndim > 1
        if not nested and not (as_text and isinstance(cell, list | tuple | np.ndarray)):
            return cell
        return json.dumps(plain(cell), ensure_ascii=False, default=str) if as_text else plain(cell)

    result = table.copy()
    for position, dtype in enumerate(table.dtypes):
        if pd.api.types.is_object_dtype(dtype) and pd.api.types.infer_dtype(table.iloc[:, position]) != "string":
            cells, text = table.iloc[:, position].tolist(), as_text or table.columns[position] in OUTLINE_COLUMNS
            result.isetitem(position, object_column([convert(cell, as_text=text) for cell in cells]))
    return result
