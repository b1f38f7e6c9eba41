"""Labels as people type them, to class numbers."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.errors import InputError, counted, listing, warn
from keras_buckets.index.columns import RESERVED, box_columns, find_column, image_ids, place
from keras_buckets.index.numbering import IntArray

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_PADDED = re.compile(r"0\d+")


def class_name(label: Any) -> Any:
    """A label as a plain Python value, without the padding of a cell or the `.0` of a float column."""
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, float) and label.is_integer():
        return int(label)
    return label if isinstance(label, int | float) else unicodedata.normalize("NFC", str(label).strip())


def class_key(label: Any) -> Any:
    """What makes two labels one class. A code with leading zeros is text, not a number.

    >>> [class_key(label) for label in (90, "90.0", " 90", "007", "None")]
    [90, 90, 90, '007', 'None']
    """
    name = class_name(label)
    if isinstance(name, str) and _NUMBER.fullmatch(name) and not _PADDED.fullmatch(name):
        return int(name) if name.lstrip("+-").isdigit() else class_name(float(name))
    return name


def _factorize(cells: "pd.Series[Any]", column: Any, where: Callable[[int], str]) -> tuple[IntArray, list[Any]]:
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:
        raise InputError(
            f'The column {column!r} holds lists or arrays, not classes. Pass label_mode="multi" for several classes, '
            '"boxes" for those of boxes, or "raw" to use numbers as they are.'
        ) from None
    labels = [class_name(label) for label in distinct]
    empty = np.array([label == "" for label in labels] + [True])[codes]
    if empty.any():
        rows = [where(int(row)) for row in np.flatnonzero(empty)]
        raise InputError(
            f"The column {column!r} is empty in {counted(len(rows), 'row')}:{listing(rows)}\n"
            "Fill it in, or remove those rows."
        )
    return codes.astype(np.int64), labels


def encode(table: pd.DataFrame, column: Any, class_names: Sequence[Any] | None) -> tuple[IntArray, list[Any]]:
    """Each row's class number, and the classes: those given, in their order, or else the sorted labels."""
    return encode_cells(table[column], column, class_names, lambda row: place(table, row))


def encode_cells(
    cells: "pd.Series[Any]", column: Any, class_names: Sequence[Any] | None, where: Callable[[int], str]
) -> tuple[IntArray, list[Any]]:
    """As `encode`, for any cells. `where` names the place of one in a message."""
    codes, labels = _factorize(cells, column, where)
    keys = [class_key(label) for label in labels]
    if class_names is None:
        names = list(dict(zip(reversed(keys), reversed(labels), strict=True)).values())
        numeric = all(not isinstance(name, str) or _NUMBER.fullmatch(name) for name in names)
        names.sort(key=lambda name: (float(name) if numeric else 0, str(name)))
    else:
        names = [class_name(name) for name in class_names]
    numbers = {class_key(name): number for number, name in enumerate(names)}
    if len(numbers) < len(names):
        raise InputError(f"class_names lists a class twice: {names}.")
    for code, key in enumerate(keys):
        if key not in numbers:
            raise InputError(
                f"{where(int(np.argmax(codes == code)))}: the {column} {labels[code]!r} is not among the "
                f"classes {names}. Correct the row, or add the class to class_names."
            )
    return np.array([numbers[key] for key in keys], np.int64)[codes], names


def label_column(table: pd.DataFrame, x_col: Any = "filename") -> Any:
    """The column that is evidently the label: `label`, `rotation`, or the user's only one; else `None`."""
    own = [column for column in table.columns if column != x_col and column not in RESERVED]
    named = [column for name in ("label", "rotation") if (column := find_column(table, name)) is not None]
    column = named[0] if named else own[0] if len(own) == 1 else None
    if column is None or table.empty or not pd.api.types.is_scalar(table[column].iloc[0]):
        return None
    return column


def check_labels(table: pd.DataFrame, x_col: Any = "filename", text_cols: Collection[Any] = ()) -> None:
    """Refuse empty labels and an image with two labels; warn of an image that is listed twice.

    A column of another name than `label` or `rotation` may have empty cells, since it need not hold classes.
    """
    column, classes = label_column(table, x_col), None
    if column is not None and column not in [find_column(table, name) for name in text_cols]:
        named = column in (find_column(table, "label"), find_column(table, "rotation"))
        filled = table[column] if named else table[column].astype(object).where(table[column].notna(), "(empty)")
        if named or not table[x_col].is_unique:
            classes = encode_cells(filled, column, None, lambda row: place(table, row))[0]
    if table[x_col].is_unique:
        return
    images = image_ids(table, x_col, "page", "turn")
    first = np.unique(images, return_index=True)[1][images]
    repeats = np.flatnonzero(first != np.arange(len(table)))

    def pair(row: int) -> str:
        return f"{table[x_col].iloc[row]}: {place(table, int(first[row]))} and {place(table, row)}"

    # Each row of a table of boxes names its image again.
    hint = "" if box_columns(table) is None else "\nIf each row is a box, pass the table as annotations=."
    if classes is not None:
        cells = table[column].tolist()
        clashes = [
            f"{pair(row)}, as {cells[first[row]]!r} and {cells[row]!r}"
            for row in np.flatnonzero(classes != classes[first]).tolist()
        ]
        if clashes:
            raise InputError(f"Some files are listed with two labels:{listing(clashes)}\nKeep one row of each.{hint}")
    if len(repeats):
        warn(
            f"{counted(len(repeats), 'row')} repeat an image, which will come that much more often:"
            f"{listing([pair(row) for row in repeats[:20].tolist()])}{hint}"
        )
