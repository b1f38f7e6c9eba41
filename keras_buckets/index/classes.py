"""Labels as people type them or as folders and captions give them, and the numbers of their classes."""

import collections
import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets import files
from keras_buckets.arrays import FloatArray, IntArray
from keras_buckets.errors import InputError, counted, finite_number, listing, warn
from keras_buckets.index import columns
from keras_buckets.index.columns import RESERVED, box_columns, image_ids
from keras_buckets.index.measure import report_unreadable
from keras_buckets.index.names import SPLIT, NameFinder
from keras_buckets.index.scan import ScanOptions
from keras_buckets.progress import map_files
from keras_buckets.sources import source_for
from keras_buckets.sources.locations import is_member, location_of, member_of
from keras_buckets.tables.cells import (
    SHEET_ERROR,
    as_list,
    caption,
    class_name,
    find_column,
    is_empty,
    missing_numbers,
    note,
    noted,
    row_name,
)

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_WHOLE = re.compile(r"([+-]?(?:0|[1-9]\d{0,400}))(\.0*)?", re.ASCII)
# A column with this ending lies beside a column of class names, and gives each class's number.
CLASS_NUMBER = "_class_number"
_BOXES = "\nIf each row is a box, pass the table as annotations=."
_FEW_CLASSES, _MOST_CLASSES = 100, 100_000
_FORMS_OF_A_LINE = (".bin", ".nrm", ".raw")  # OCR tools put these before the suffix of a line's image.


def class_key(label: Any) -> Any:
    """Return a value that is equal for two labels exactly if they are one class.

    Text counts as a number only if it is a whole number, or if Python writes that number in the same way.
    """
    name = class_name(label)
    if not isinstance(name, str) or not _NUMBER.fullmatch(name):
        return name
    if whole := _WHOLE.fullmatch(name):
        return int(whole[1])
    return float(name) if repr(float(name)) == name else name


def distinct_names(names: Mapping[Any, Any]) -> dict[Any, Any]:
    """Declared classes under their numbers. If two have the same name, their numbers are added to keep them apart."""
    counts = collections.Counter(map(class_key, names.values()))
    return {key: class_name(x) if counts[class_key(x)] == 1 else f"{x} ({key})" for key, x in names.items()}


def class_numbers(labels: Sequence[Any], names: Sequence[Any]) -> list[int | None]:
    """Each label's place among the classes. A label that was read as 3.1 has none if it may have been `3.10`."""
    numbers = {class_key(name): number for number, name in enumerate(names)}
    if len(numbers) < len(names):
        raise InputError(f"class_names lists a class twice: {names}.")
    codes = {float(key) for key in numbers if isinstance(key, str) and "." in key and _NUMBER.fullmatch(key)}
    return [None if isinstance(label, float) and label in codes else numbers.get(class_key(label)) for label in labels]


def _factorize(cells: Any, column: Any, where: Callable[[int], str], known: Any) -> tuple[IntArray, list[Any]]:
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:
        way_out = 'Pass label_mode="multi" for several classes, "boxes" for those of boxes, or "raw" for numbers.'
        raise InputError(f"The column {column!r} holds lists or arrays, not classes. {way_out}") from None
    labels = [class_name(label) for label in distinct]
    missing = {"", *missing_numbers(labels).difference(map(str, known))}
    blank = [label in missing or SHEET_ERROR.fullmatch(str(label)) is not None for label in labels]
    empty = np.array([*blank, True])[codes]
    if empty.any():
        rows = [where(int(row)) for row in np.flatnonzero(empty)]
        raise InputError(
            f"The column {column!r} is empty in {counted(len(rows), 'row')}:{listing(rows)}\n"
            "Fill it in, or remove those rows. #N/A counts as empty, and so does NA among numbers. If those are meant, "
            f'as where a row has no class under "multi", read the table with text_cols=[{column!r}].'
        )
    return codes.astype(np.int64), labels


def declared_classes(table: pd.DataFrame, column: Any) -> list[Any]:
    """Those that the annotations or the container declared. An older index has only the numbers of its own rows."""
    if (declared := noted(table, column, "declared")) or f"{column}{CLASS_NUMBER}" not in table.columns:
        return declared
    stated = pd.to_numeric(table[f"{column}{CLASS_NUMBER}"], errors="coerce").groupby(table[column]).median()
    return list(map(class_name, stated.sort_values(kind="stable").index))


def encode(table: pd.DataFrame, column: Any, class_names: Sequence[Any] | None) -> tuple[IntArray, list[Any]]:
    """Each row's class number, and the classes: those given or declared, in their order, or else the sorted labels."""
    known = [declared_classes(table, column), noted(table, column, "classes")]
    return encode_cells(table[column], column, class_names, lambda row: row_name(table, row), known)


def encode_cells(
    cells: "pd.Series[Any]", column: Any, class_names: Any, where: Callable[[int], str], known: Sequence[list[Any]] = ()
) -> tuple[IntArray, list[Any]]:
    """As `encode`, for any cells. `where` names the place of one in a message.
    Without `class_names`, the first of the `known` lists that has all labels gives the classes."""
    codes, labels = _factorize(cells, column, where, next(iter(known), ()) if class_names is None else class_names)
    if class_names is None:
        names = list({class_key(label): label for label in reversed(labels)}.values())
        numeric = all(not isinstance(name, str) or _NUMBER.fullmatch(name) for name in names)
        names.sort(key=lambda name: (float(name) if numeric else 0, str(name)))
        class_names = next((each for each in known if each and None not in class_numbers(labels, each)), names)
    numbers = class_numbers(labels, names := [class_name(name) for name in class_names])
    if None in numbers:
        code = numbers.index(None)
        raise InputError(
            f"{where(int(np.argmax(codes == code)))}: the {column} {labels[code]!r} is not among the classes {names}. "
            "Correct the row, keep codes as they are written with text_cols=, or add the class to class_names."
        )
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
    """Refuse empty labels and an image with two labels while their lines are known; warn of an image listed twice.
    A column may have empty cells if it has another name than `label` or `rotation`, or if a cell may list several."""
    column = label_column(table, x_col)
    if column is not None and column not in [find_column(table, name) for name in text_cols]:
        cells, named = table[column], column in (find_column(table, "label"), find_column(table, "rotation"))
        named = named and not (cells.isna().any() and cells.dropna().astype(str).str.contains(r"[\[ ,;|]").any())
        filled = cells if named else cells.astype(object).where(cells.notna(), "(empty)")
        if named or not table[x_col].is_unique:
            classes = encode_cells(filled, column, None, lambda row: row_name(table, row))[0]
            refuse_two_labels(table, x_col, column, classes.take)
    if pairs := [_pair(table, x_col, *each) for each in zip(*_repeats(table, x_col), strict=True)]:
        hint = _BOXES * (box_columns(table) is not None)
        warn(f"{counted(len(pairs), 'row')} repeat an image, which will come more often:{listing(pairs)}{hint}")


def refuse_two_labels(table: pd.DataFrame, x_col: Any, column: Any, take: Callable[[IntArray], Any]) -> None:
    """Refuse an image that is listed twice, if `take` gives different labels for its rows."""
    firsts, rows = _repeats(table, x_col)
    parts = (slice(start, start + 1024) for start in range(0, len(rows), 1024))
    differs = [np.any(each) for part in parts for each in take(firsts[part]) != take(rows[part])]
    if clashes := list(zip(firsts[differs].tolist(), rows[differs].tolist(), strict=True)):
        cells = table[column].tolist()
        pairs = [f"{_pair(table, x_col, one, other)}, as {cells[one]!r} and {cells[other]!r}" for one, other in clashes]
        hint = _BOXES if box_columns(table) else ' For several classes, list them in one row, with label_mode="multi".'
        raise InputError(f"Some files have two labels in {column!r}:{listing(pairs)}\nKeep one row of each.{hint}")


def _repeats(table: pd.DataFrame, x_col: Any) -> tuple[IntArray, IntArray]:
    """For each row that repeats an image, the first row of that image, and the row itself."""
    images = np.zeros(0, np.int64) if table[x_col].is_unique else image_ids(table, x_col, "page", "turn", "orientation")
    first = np.unique(images, return_index=True)[1][images]
    rows = np.flatnonzero(first != np.arange(len(images)))
    return first[rows], rows


def _pair(table: pd.DataFrame, x_col: Any, first: int, row: int) -> str:
    return f"{table[x_col].iat[row]}: {row_name(table, first)} and {row_name(table, row)}"


def class_weights(given: Mapping[Any, float], names: list[Any]) -> FloatArray:
    """Keys are class numbers, as in Keras; if they cannot be, class names. Other classes weigh 1."""
    keys, values = list(given), [finite_number(f"class_weight[{class_name(key)!r}]", given[key]) for key in given]
    if values and min(values) < 0:
        raise InputError(f"class_weight[{keys[values.index(min(values))]!r}] is {min(values)}. A weight is 0 or more.")

    def weights_at(numbers: list[Any]) -> FloatArray:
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
        raise InputError(
            f"The keys {keys} of class_weight may be those labels, or the numbers of the classes "
            f"{[names[int(key)] for key in keys]}. Write the labels that you mean as text, such as {str(keys[0])!r}."
        )
    return weights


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


def with_inferred_labels(table: pd.DataFrame, folder: str | None, way_out: str = "") -> pd.DataFrame:
    """Under a folder the class is the first sub-folder, as in Keras; in a list, the file's own folder.

    In containers it is the first folder in which the images differ, since an archive often wraps all in one.
    Failing that, it is the first in which the containers differ.
    """
    if "label" in table.columns:
        raise InputError("The table has a column 'label' already. Leave out labels=\"inferred\", or rename it.")
    names = table["filename"].tolist()
    if all(map(is_member, names)):
        classes = _first_that_differ([member_of(name) for name in names])
        containers = [files.own_path(location_of(name).container) for name in names]
        if len(set(map(tuple, classes))) == 1 < len(set(containers)):
            lie_apart = len(set(map(os.path.dirname, containers))) > 1
            classes = _first_that_differ(containers) if lie_apart else [[]] * len(names)
    elif folder is not None:
        start = len(files.own_path(files.join(folder, "_"))) - 1
        classes = [files.own_path(name)[start:].split("/")[:-1][:1] for name in names]
    else:
        classes = [(member_of(name) if is_member(name) else files.own_path(name)).split("/")[-2:-1] for name in names]
    if loose := [name for name, each in zip(names, classes, strict=True) if not each]:
        raise InputError(f"There must be a sub-folder for each class, but these lie in none:{listing(loose)}{way_out}")
    labels = [each[0] for each in classes]
    splits = sorted(label for label in set(labels) if SPLIT.fullmatch(label.rstrip("0123456789")))
    if len(splits) > 1 or len(splits) == len(set(labels)):
        raise InputError(f"The folders {splits} are splits of the data, and not classes. Index each by itself.")
    return table.assign(label=columns.text_column(labels, table))


def _first_that_differ(paths: list[str]) -> list[list[str]]:
    folders = [path.split("/")[:-1] for path in paths]
    shared = min(len(os.path.commonprefix(folders)), min(map(len, folders)) - 1)  # noqa: RUF071
    return [each[max(shared, 0) :][:1] for each in folders]


def with_captions(table: pd.DataFrame, options: ScanOptions) -> pd.DataFrame:
    """The column `text`, from the file beside each image. In a container those have been read already."""
    names = table["filename"].tolist()
    loose = list(dict.fromkeys(name for name in names if not is_member(name)))
    if "text" in table.columns and len(loose) == len(set(names)):
        raise InputError("The table has a column 'text' already. Leave out labels=\"captions\", or rename it.")
    finder = NameFinder(options.storage_options)

    owners: dict[tuple[str, str], str] = {}

    def read(name: str) -> str | None:
        before, inner, after = files.split_chain(name)
        line, form = os.path.splitext(stem := os.path.splitext(inner)[0])
        stems = [inner, stem, line][: 2 + (form in _FORMS_OF_A_LINE)]
        places = [finder.find(f"{before}{each}{suffix}{after}") for suffix in (".gt.txt", ".txt") for each in stems]
        for beside in [each for each in places if finder.exists(each)] or places:
            with contextlib.suppress(FileNotFoundError):
                text = caption(source_for(beside, options.storage_options).read(beside), beside, options.encoding)
                if (other := owners.setdefault((beside, stem.casefold()), name)) != name:
                    raise InputError(f"{beside} may describe {other} or {name}. Give each its own, as {name}.txt.")
                return text
        return None

    found = dict(zip(loose, map_files(read, loose, "Reading captions", workers=options.workers), strict=True))
    stored = table["text"].tolist() if "text" in table.columns else [None] * len(table)
    texts = [found.get(name, text) for name, text in zip(names, stored, strict=True)]
    missing = [name for name, text in zip(names, texts, strict=True) if not isinstance(text, str)]
    report_unreadable(missing, len(names), options, "cannot be paired with a .txt file", "Add one, even an empty one.")
    return table.assign(text=columns.text_column(texts, table))[[isinstance(text, str) for text in texts]]
