"""Columns and cells as spreadsheets save them: names, encodings, numbers, lists, and text like a formula."""

import ast
import contextlib
import json
import numbers
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import Any

import chardet
import numpy as np
import pandas as pd

from keras_buckets.arrays import Array, FloatArray, first_true, object_column
from keras_buckets.errors import InputError, without_passwords

OUTLINE_COLUMNS = ("outlines", "crowds")  # They mix lists and dicts, which Parquet can hold only as text.
# The end of an item and the gap that NumPy leaves in place of a comma; or the type that it writes before an item.
_NUMPY = re.compile(r"""\b(?:np\.\w+|array)(?=\()|('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.\]])(\s++(?![,\])}:]))?""")
# These hide other letters in ASCII, so plain text could be taken for them.
_ESCAPED = ["utf-7", "hz", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "iso2022_kr"]
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
_NO_NUMBER = {"na", "n/a", "n.a.", "nan", "<na>", "null"}
# What a spreadsheet shows where a formula has failed, in its commonest languages.
SHEET_ERROR = re.compile(
    r"#(N/[ADB]|NV|N\.A\.|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|ERROR|WERT|BEZUG|ZAHL|VALEUR|NOMBRE|¡?VALOR|¡REF)!|NAME\?|NOM\?)"
)
_FORMULA = re.compile(r"'*[=+\-@\t\r ]")  # A leading space is guarded too, because reading would otherwise drop it.
_INTEGER = re.compile(r"[+-]?(0|[1-9]\d{0,17})", re.ASCII)
_ACCOUNTING = re.compile(r"\(([\d.,' ]+)\)|([\d.,' ]+)-")
# The patterns of numbers, for each decimal mark. Codes such as 007 and 1e5 do not match them.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(0|[1-9]\d{{0,14}}|[1-9]\d{{0,2}}([{other}' ]\d{{3}}){{1,4}}|(?=[{mark}]\d))"
        rf"([{mark}]\d*([eE][+-]?\d+)?|[eE][+-]\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
NOTES = "whole_table"  # The key in `attrs` of what a table remembers beside its cells, as one JSON string.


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
    """A cell as a list, also if JSON, Python or NumPy wrote it as text, or it is empty. `None` for one value."""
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


def decode_text(data: bytes, name: str, encoding: str | None, *, is_short: bool = False) -> str:
    """A file's text. One that `is_short`, as a caption is, has too few letters to tell more than Unicode by."""
    among: dict[str, Any] = {"include_encodings": _UNICODE if is_short else None, "exclude_encodings": _ESCAPED}
    found = encoding or chardet.detect(data, max_bytes=len(data) + 1, no_match_encoding="utf-8", **among)["encoding"]
    try:
        return data.decode(found or "utf-8").removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(f"{name} is not {found or 'text'}: {error}. Pass encoding=, or save it as UTF-8") from None


def caption(data: bytes, name: str, encoding: str | None) -> str:
    """A small text file without its last line end."""
    return decode_text(data, name, encoding, is_short=True).replace("\r\n", "\n").rstrip("\n")


def missing_numbers(cells: Iterable[Any]) -> set[str]:
    """The words for a missing value, such as NA, if all other cells are numbers."""
    texts = {str(cell).strip() for cell in cells} - {""}
    words = {text for text in texts if text.lower() in _NO_NUMBER}
    return words if words and words != texts and _values(list(texts - words), ",") is not None else set()


def whole_or_text(cell: str) -> int | str:
    """A whole number if the text is exactly one, as `7` is and `007` is not."""
    return int(cell) if _INTEGER.fullmatch(cell) and str(int(cell)) == cell else cell


def escape_formula(cell: Any) -> Any:
    """An apostrophe before text that a spreadsheet would run. `unescape_formula` undoes it.

    Anything but a number or an empty cell is written as text, as a path is, so it is text here too.
    """
    if not isinstance(cell, str):
        if isinstance(cell, numbers.Number | np.bool_) or is_empty(cell):
            return cell
        cell = str(cell)
    return "'" + cell if _FORMULA.match(cell) and not _NUMBERS["."].fullmatch(cell) else cell


def unescape_formula(cell: str) -> str:
    """The text that `escape_formula` was given."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def typed(cells: list[str], column: str, places: "pd.Index[Any]", *, delimiter: str, is_label: bool = False) -> Any:
    """A column of text as numbers or booleans if all its cells are such, else as text.

    A spreadsheet's error is an empty cell, and so is `NA` among numbers. Cells stay text if they may be codes, as `3.1`
    and `3.10` may, or several labels, as `1,2` and `12 105` may.
    """
    codes, raw = pd.factorize(np.array(cells, dtype=object))
    distinct = [unescape_formula(cell.strip()) for cell in raw]
    distinct = ["" if cell.startswith("#") and SHEET_ERROR.fullmatch(cell) else cell for cell in distinct]
    if missing := missing_numbers(distinct):
        distinct = ["" if cell in missing else cell for cell in distinct]
    several = re.compile(r"\d*|\d+( \d+)+" if delimiter == ";" else r"\d*|\d+([, ]\d+)+")
    are_lists = is_label and all(map(several.fullmatch, distinct)) and not "".join(distinct).isdigit()
    values = None if are_lists and any(distinct) else _values(distinct, delimiter)
    if isinstance(values, int):
        raise InputError(
            f"{places.name} {places[int(np.argmax(codes == values))]}: {distinct[values]!r} in the column "
            f"{column!r} may have decimals or thousands. Save it with commas between cells, a decimal "
            "point and no thousands separator"
        )
    if values is not None and not _are_codes(distinct, values, is_label=is_label):
        return values[codes]
    return pd.Series(np.array([cell or None for cell in distinct], dtype=object)[codes], index=places, dtype=object)


def _values(distinct: list[str], delimiter: str) -> Array | int | None:
    """Parse the cells. Return their values, or the position of a cell with two readings, or `None` if one is text."""
    plain = [unicodedata.normalize("NFKC", cell).replace("\u2212", "-") for cell in distinct]
    if all(_INTEGER.fullmatch(cell) for cell in plain):
        return np.array([int(cell) for cell in plain], np.int64)
    if all(cell.lower() in ("true", "false") for cell in plain):
        return np.array([cell.lower() == "true" for cell in plain])
    if any("." in cell or "," in cell for cell in plain):  # Among whole numbers, (1) and 2- may be grades.
        plain = [f"-{match[1] or match[2]}" if (match := _ACCOUNTING.fullmatch(cell)) else cell for cell in plain]
    with_point, with_comma = (_as_numbers(plain, mark) for mark in ".,")
    if with_point is None or with_comma is None:
        return with_comma if with_point is None else with_point
    # A cell such as 1,234 fits both readings. It is read with decimals if the file's separator implies that decimal
    # mark.
    code = first_true(np.nan_to_num(with_point - with_comma) != 0)
    if code is not None and ("," in plain[code]) != (delimiter == ";"):
        return code
    return with_comma if delimiter == ";" else with_point


def _are_codes(distinct: list[str], values: Array, *, is_label: bool) -> bool:
    if values.dtype.kind != "f":
        return False
    written = dict(zip(distinct, values.tolist(), strict=True))
    twice = pd.Series(written).dropna().duplicated(keep=False)
    if any(written[cell] % 1 or "e" in cell.lower() for cell in twice.index[twice]):
        return True
    # Measurements have a fixed number of decimals, or no zeros at their end. Codes such as 3.2 and 3.10 have neither.
    decimals = [found[1] for cell in distinct if is_label and (found := re.fullmatch(r"\d+\.(\d+)", cell))]
    return len(set(map(len, decimals))) > 1 and any(each.endswith("0") and each.strip("0") for each in decimals)


def reads_back_as_text(cells: "pd.Series[Any]") -> bool:
    """False for a column of strings that `typed` would change, such as `90`, `true`, or text that ends in a space."""
    if pd.api.types.infer_dtype(cells.astype(object), skipna=True) != "string":
        return True
    distinct = cells.dropna().unique().tolist()
    changed = any(not cell or cell != cell.strip() or SHEET_ERROR.fullmatch(cell) for cell in distinct)
    return not changed and _values(distinct, ",") is None and not missing_numbers(distinct)


def to_numbers(cells: "pd.Series[Any]") -> "pd.Series[Any]":
    """A column as numbers, also if `typed` has kept it as text, with NaN for the cells that are none."""
    if cells.dtype.kind == "O":
        codes, distinct = pd.factorize(cells.astype(object).where(cells.notna(), "").map(str))
        if isinstance(values := _values(distinct.tolist(), ","), np.ndarray):
            return pd.Series(values[codes], index=cells.index)
    return pd.to_numeric(cells, errors="coerce")


def _as_numbers(cells: list[str], mark: str) -> FloatArray | None:
    if not all(_NUMBERS[mark].fullmatch(cell) for cell in cells if cell):
        return None
    bare = str.maketrans({**dict.fromkeys(".,' "), mark: "."})
    return np.array([float(cell.translate(bare)) if cell else np.nan for cell in cells])


def normalise_column_name(name: object) -> str:
    """Remove the differences between column names that people do not intend, such as letter case."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", str(name)).casefold()


def find_column(table: pd.DataFrame, name: Any) -> Any:
    if name in table.columns:
        return name
    alike = [column for column in table.columns if normalise_column_name(column) == normalise_column_name(name)]
    return alike[0] if len(alike) == 1 else None


def require_column(table: pd.DataFrame, name: Any, argument: str) -> Any:
    """As `find_column`, but an absent column is an error that names `argument`."""
    column = find_column(table, name)
    if column is None:
        problem = f"{_file_of(table) or 'The table'} has no column {name!r}; it has {list(table.columns)}."
        raise InputError(f"{problem} Name the right one with {argument}=.")
    if not isinstance(table[column], pd.Series):
        raise InputError(f"The table has several columns named {column!r}. Rename all but one.")
    return column


def row_name(table: pd.DataFrame, position: int) -> str:
    """Name a row for a message. A table that was just read from a file has the file's line numbers as its index."""
    return f"{table.index.name} {table.index[position]}" if _file_of(table) else f"row {position}"


def _file_of(table: pd.DataFrame) -> str:
    name, _, unit = str(table.index.name).rpartition(", ")
    return name if unit in ("line", "row", "record") else ""


def noted(table: pd.DataFrame, column: Any, kind: str) -> list[Any]:
    """What the table remembers of a column: its `"declared"` classes and their `"ids"`, its `"flip_pairs"`, or what it
    had before it was split, which are its `"classes"`, its `"characters"`, and the `"items"` of its lists."""
    return list(json.loads(table.attrs.get(NOTES, "{}")).get(str(column), {}).get(kind, ()))


def note(table: pd.DataFrame, column: Any, kind: str, values: list[Any]) -> None:
    """Let the table remember `values`. As one string, pandas passes them on to derived tables without copying."""
    if values:
        notes = json.loads(table.attrs.get(NOTES, "{}"))
        notes.setdefault(str(column), {})[kind] = values
        table.attrs = {**table.attrs, NOTES: without_passwords(json.dumps(notes))}


def as_column(table: pd.DataFrame) -> pd.DataFrame:
    """For formats without `attrs`: the table with what it remembers in the first cell of a further column."""
    if NOTES not in table.attrs or table.empty:
        return table
    return table.assign(**{NOTES: pd.Series([table.attrs[NOTES], *[None] * (len(table) - 1)], table.index, object)})


def from_column(table: pd.DataFrame) -> pd.DataFrame:
    """The inverse of `as_column`."""
    if NOTES not in table.columns or "wxh" not in table.columns:
        return table
    cells, table = [cell for cell in table[NOTES].tolist() if not is_empty(cell) and cell], table.drop(columns=NOTES)
    if cells:
        table.attrs = {**table.attrs, NOTES: cells[0] if isinstance(cells[0], str) else json.dumps(cells[0])}
    return table
