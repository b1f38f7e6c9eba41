"""Cells that hold lists, such as boxes and their classes, in formats that have no lists."""

import ast
import contextlib
import json
import re
import unicodedata
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import object_column

OUTLINE_COLUMNS = ("outlines", "crowds")  # They mix lists and dicts, which Parquet can hold only as text.
# The end of an item and the gap that NumPy leaves in place of a comma; or the type that it writes before an item.
_NUMPY = re.compile(r"""\b(?:np\.\w+|array)(?=\()|('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.\]])(\s++(?![,\])}:]))?""")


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
    """A cell as a list, also if JSON, Python or NumPy wrote it as text, or if it is empty; `None` for a single value.

    >>> as_list('[[1, 2]]'), as_list("['a' 'b c']"), as_list("[1. 0.]"), as_list(None), as_list("[draft]")
    ([[1, 2]], ['a', 'b c'], [1.0, 0.0], [], None)
    """
    if isinstance(cell, str) and (text := cell.strip()).startswith(("[", "(", "{", "set()")):
        for parse in (json.loads, lambda text: ast.literal_eval(_NUMPY.sub(_as_python, text))):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                if isinstance(value := plain(parse(text)), list) and ... not in value:
                    return value
    if is_empty(cell) or (isinstance(cell, str) and not cell.strip()):
        return []
    value = plain(cell)
    return value if isinstance(value, list) else None


def _as_python(found: re.Match[str]) -> str:
    return (found[1] or "") + "," * bool(found[2])


def label_lists(cells: list[Any], separator: str | None, classes: Collection[Any]) -> list[list[Any]]:
    """The labels in each cell. Without a `separator`, that is the one among `,;|` which the cells use.
    A cell that is one of the known `classes` stays whole. Raises `ValueError` if the cells can be read in two ways."""
    lists, known = list(map(as_list, cells)), set(map(str, classes))
    texts = [str(cell).strip() for cell, labels in zip(cells, lists, strict=True) if labels is None]
    if any(isinstance(cell, float) and cell % 1 > 0 and str(cell) not in known for cell in cells):
        raise ValueError("its cells were read as fractions. Keep them as they are written, with text_cols=")
    if cut := next((text for text in texts if text.startswith("[") and "..." in text), None):
        raise ValueError(f"{cut!r:.100} was cut short when it was saved. Save lists, and not arrays")
    brackets, others = "[]" * all(text.startswith("[") for text in texts), set(texts) - known
    marks = [separator] if separator else [mark for mark in ",;|" if any(mark in text for text in others)]
    if len(marks := marks or [","] * bool(brackets)) > 1:
        raise ValueError(f"its cells hold both {marks[0]!r} and {marks[1]!r}. Name one with label_separator=")
    if joined := sorted(text for text in others if not marks and _joins(text, others)):
        raise ValueError(f"{joined[0]!r} may be several classes. Pass label_separator=, or list it in class_names")
    for row, cell in enumerate(cells):
        if lists[row] is None and marks and (separator or str(cell).strip() in others):
            parts = str(class_name(cell)).strip(brackets).split(marks[0].strip() or marks[0])
            lists[row] = [part for part in parts if part.strip()]
    return [[cell] if labels is None else labels for cell, labels in zip(cells, lists, strict=True)]


def _joins(text: str, classes: set[str]) -> bool:
    return len(parts := re.split("[ +/]", text)) > 1 and classes.issuperset(parts)


def class_name(label: Any) -> Any:
    """A label as a plain Python value, without the padding of a cell or the `.0` of a float column."""
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, float) and label.is_integer():
        return int(label)
    return label if isinstance(label, int | float) else unicodedata.normalize("NFC", str(label).strip())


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
