"""Turning labels, as people type them, into the numbers of classes."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from keras_buckets.arrays import IntArray
from keras_buckets.checks import finite_number
from keras_buckets.errors import InputError, counted, listing, warn
from keras_buckets.index.columns import RESERVED, box_columns, image_ids
from keras_buckets.tables.cells import SHEET_ERROR, warn_of_spellings
from keras_buckets.tables.columns import find_column, row_name

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_WHOLE = re.compile(r"([+-]?(?:0|[1-9]\d{0,400}))(\.0*)?", re.ASCII)
# A column with this ending lies beside a column of class names, and gives each class's number.
CLASS_NUMBER = "_class_number"


def class_name(label: Any) -> Any:
    """A label as a plain Python value, without the padding of a cell or the `.0` of a float column."""
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, float) and label.is_integer():
        return int(label)
    return label if isinstance(label, int | float) else unicodedata.normalize("NFC", str(label).strip())


def class_key(label: Any) -> Any:
    """Return a value that is equal for two labels exactly if they are one class.

    Text counts as a number only if it is a whole number, or if Python writes that number in the same way.

    >>> [class_key(label) for label in (90, "90.0", " 90", "007", "None", "3.1", "3.10", "2E1")]
    [90, 90, 90, '007', 'None', 3.1, '3.10', '2E1']
    """
    name = class_name(label)
    if not isinstance(name, str) or not _NUMBER.fullmatch(name):
        return name
    if whole := _WHOLE.fullmatch(name):
        return int(whole[1])
    return float(name) if repr(float(name)) == name else name


def _as_number(key: Any) -> Any:
    """The number that a label such as `0.50` may stand for. A code with leading zeros stands for none."""
    return float(key) if isinstance(key, str) and _NUMBER.fullmatch(key) and not key.isdigit() else key


def class_numbers(labels: Sequence[Any], names: Sequence[Any]) -> list[int | None]:
    """Each label's place among the classes. `0.50` is the class 0.5, with a warning, if no other label is."""
    numbers = {class_key(name): number for number, name in enumerate(names)}
    if len(numbers) < len(names):
        raise InputError(f"class_names lists a class twice: {names}.")
    found = [numbers.get(class_key(label)) for label in labels]
    if None in found:
        free: dict[Any, list[int]] = {}
        for number in sorted(set(numbers.values()).difference(found)):
            free.setdefault(_as_number(class_key(names[number])), []).append(number)
        taken = []
        for position, label in enumerate(labels):
            if found[position] is None and len(alike := free.pop(_as_number(class_key(label)), [])) == 1:
                found[position] = alike[0]
                taken.append(f"{label!r} for {names[alike[0]]!r}")
        if taken and None not in found:
            warn(f"These labels are taken for classes that are written differently:{listing(taken)}")
    return found


def _factorize(cells: "pd.Series[Any]", column: Any, where: Callable[[int], str]) -> tuple[IntArray, list[Any]]:
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:
        raise InputError(
            f'The column {column!r} holds lists or arrays, not classes. Pass label_mode="multi" to get a one for '
            'each class of a row, "boxes" if they are the classes of boxes, or "raw" if they are numbers.'
        ) from None
    labels = [class_name(label) for label in distinct]
    blank = [isinstance(label, str) and (not label or SHEET_ERROR.fullmatch(label) is not None) for label in labels]
    empty = np.array([*blank, True])[codes]
    if empty.any():
        rows = [where(int(row)) for row in np.flatnonzero(empty)]
        raise InputError(
            f"The column {column!r} is empty in {counted(len(rows), 'row')}:{listing(rows)}\n"
            "Fill it in, or remove those rows. A spreadsheet's error, such as #N/A, counts as empty."
        )
    return codes.astype(np.int64), labels


def encode(table: pd.DataFrame, column: Any, class_names: Sequence[Any] | None) -> tuple[IntArray, list[Any]]:
    """Each row's class number, and the classes: those given, in their order, or else the sorted labels.

    The classes of a container keep the order that it states.
    """
    numbers, names = encode_cells(table[column], column, class_names, lambda row: row_name(table, row))
    if class_names is None and f"{column}{CLASS_NUMBER}" in table.columns:
        stated = pd.to_numeric(table[f"{column}{CLASS_NUMBER}"], errors="coerce").groupby(numbers).median()
        order = np.argsort(stated.to_numpy(np.float64), kind="stable")
        return np.argsort(order)[numbers], [names[number] for number in order]
    return numbers, names


def encode_cells(
    cells: "pd.Series[Any]", column: Any, class_names: Any, where: Callable[[int], str], *, warns: bool = True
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
    numbers = class_numbers(labels, names)
    if None in numbers:
        code = numbers.index(None)
        raise InputError(
            f"{where(int(np.argmax(codes == code)))}: the {column} {labels[code]!r} is not among the "
            f"classes {names}. Correct the row, or add the class to class_names."
        )
    if len(set(keys)) < len(keys) and warns:
        ways: dict[Any, dict[str, None]] = {}
        for key, label in zip(keys, labels, strict=True):
            ways.setdefault(key, {})[str(label)] = None
        warn_of_spellings({key: list(each) for key, each in ways.items() if len(each) > 1}, column)
    return np.array(numbers, np.int64)[codes], names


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
            classes = encode_cells(filled, column, None, lambda row: row_name(table, row), warns=False)[0]
    if table[x_col].is_unique:
        return
    images = image_ids(table, x_col, "page", "turn")
    first = np.unique(images, return_index=True)[1][images]
    repeats = np.flatnonzero(first != np.arange(len(table)))

    def pair(row: int) -> str:
        return f"{table[x_col].iloc[row]}: {row_name(table, int(first[row]))} and {row_name(table, row)}"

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


def class_weights(given: Mapping[Any, float], names: list[Any]) -> NDArray[np.float32]:
    """Keys are class numbers, as in Keras; if they cannot be, class names. Other classes weigh 1."""
    keys, values = list(given), [finite_number(f"class_weight[{class_name(key)!r}]", given[key]) for key in given]
    if values and min(values) < 0:
        raise InputError(f"class_weight[{keys[values.index(min(values))]!r}] is {min(values)}. A weight is 0 or more.")

    def weights_at(numbers: list[Any]) -> NDArray[np.float32]:
        weights = np.ones(len(names), np.float32)
        weights[numbers] = values
        return weights

    if not all(not isinstance(key, str) and key in range(len(names)) for key in keys):
        if None in (by_name := class_numbers(keys, names)):
            unknown = keys[by_name.index(None)]
            raise InputError(f"class_weight has the key {unknown!r}. Use the class numbers, or the names {names}.")
        return weights_at(by_name)
    weights, numbers = weights_at([int(key) for key in keys]), {class_key(name): at for at, name in enumerate(names)}
    if all(key in numbers for key in keys) and (weights_at([numbers[key] for key in keys]) != weights).any():
        warn(
            f"The keys of class_weight are read as class numbers, as in Keras, so {keys} mean the labels "
            f"{[names[int(key)] for key in keys]}. To mean the labels themselves, write the keys as text, such as "
            f"{str(keys[0])!r}."
        )
    return weights
