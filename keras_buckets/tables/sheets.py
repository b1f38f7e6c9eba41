"""Sheets as people save them: rows of cells as a table. The header is the first row that names the file column."""

import io
import itertools
import re
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

import pandas as pd

from keras_buckets.errors import InputError, check_expansion, optional_module
from keras_buckets.tables.cells import typed, unescape_formula
from keras_buckets.tables.columns import normalise_column_name

NumberedRows = Iterator[tuple[int, list[str]]]  # Each row comes with its number in the file.
_HEADER_WITHIN = 50
_LABELS = ("label", "rotation", "class", "labels", "classes", "tags")
_TRANSCRIPTS = ("text", "transcript", "transcription", "caption")


def verbatim(header: list[str], text_cols: Collection[Any]) -> list[str]:
    """The names in `header` that are among `text_cols`."""
    wanted = set(map(normalise_column_name, text_cols))
    return [name for name in header if normalise_column_name(name) in wanted]


def read_workbook(data: bytes, x_col: str, text_cols: Collection[Any] = ()) -> pd.DataFrame:
    """The one visible sheet that has the file column."""
    openpyxl = optional_module("openpyxl", extra="excel")
    check_expansion(sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()), len(data))
    workbook = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    tables = {}
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some programs state a smaller range than they fill.
        shown = ([_shown(cell, verbatim=bool(text_cols)) for cell in row] for row in sheet.iter_rows())
        rows = enumerate(shown, 1)
        header = find_header(rows, x_col) if sheet.sheet_state == "visible" else None
        if header is not None:
            tables[sheet.title] = as_table(header, rows, x_col, text_cols, "row", "")
    if len(tables) > 1:
        raise InputError(f"the sheets {', '.join(map(repr, tables))} all list files. Save the right one by itself")
    if not tables:
        raise no_header(x_col, [])
    return next(iter(tables.values()))


def _shown(cell: Any, *, verbatim: bool) -> str:
    """A cell as text. A number formatted as `000` or `0.00` keeps the zeros that are shown, but a whole number
    keeps its decimals only in `verbatim` text."""
    value = cell.value
    if cell.data_type == "e":  # An error such as #N/A comes from a failed look-up, and means that there is no label.
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int and re.fullmatch("0+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))
    if type(value) in (int, float) and re.fullmatch(r"0\.0+", cell.number_format or ""):
        padded = f"{value:.{len(cell.number_format) - 2}f}"
        return padded if (verbatim or type(value) is float) and float(padded) == value else str(value)
    return "" if value is None else str(value)


def find_header(rows: NumberedRows, x_col: str) -> list[str] | None:
    """The header's cells as they are written. `rows` then goes on after it."""
    for _, row in itertools.islice(rows, _HEADER_WITHIN):
        if any(normalise_column_name(cell) == normalise_column_name(x_col) for cell in row):
            return row
    return None


def no_header(x_col: str, first_line: list[str]) -> InputError:
    seen = f" (it begins {first_line[0]!r})" if first_line else ""
    if not seen.isascii():
        seen += ". If that looks garbled, save it as UTF-8"
    way_out = "Add one, or name the column of file names with x_col= (--x-col)"
    return InputError(f"no header row has a column {x_col!r}{seen}. {way_out}")


def as_table(
    header: list[str], rows: NumberedRows, x_col: str, text_cols: Collection[Any], unit: str, delimiter: str
) -> pd.DataFrame:
    """`unit` is what messages call a row. `delimiter` is the separator, which hints at the mark of decimals."""
    written, header = header, [unescape_formula(cell.strip().strip("\ufeff")) for cell in header]
    named = [name for name in header if name]
    for name in named:
        if named.count(name) > 1:
            raise InputError(f"the header has {name!r} twice. Rename one")
    end = max(position for position, name in enumerate(header) if name) + 1
    numbers, body, ragged = [], [], []
    for number, row in rows:
        if not "".join(row).strip() or row in (written, header):  # Joined files repeat their header.
            continue
        if len(row) > end and "".join(row[end:]).strip():
            way_out = "Name the column, or put quotes around a value that holds the separator"
            raise InputError(f"{unit} {number} has more cells than the header has names: {row}. {way_out}")
        numbers.append(number)
        if len(row) > len(header) and delimiter not in ("", "\t"):
            ragged.append(number)
        body.append(row if len(row) >= end else row + [""] * (end - len(row)))
    if 0 < len(ragged) < len(body) and verbatim(header[-1:], [*text_cols, *_TRANSCRIPTS]):
        raise InputError(f"{unit} {ragged[0]} ends in {delimiter!r}. Remove that, or put quotes around the text")
    places = pd.Index(numbers, name=unit)
    columns: dict[str, Any] = {}
    as_written = verbatim(named, text_cols)
    for position, name in enumerate(header[:end]):
        cells = [row[position] for row in body]
        if normalise_column_name(name) == normalise_column_name(x_col):
            columns[name] = pd.Series([unescape_formula(cell) for cell in cells], index=places, dtype=object)
        elif name in as_written:  # Only in an index is an apostrophe known to be a guard against formulas.
            is_padded = position and len(cells) > 1 and all(cell[:1] in ("", " ") for cell in cells)
            texts = [unescape_formula(x) if "wxh" in named else x.lstrip(" ") if is_padded else x for x in cells]
            columns[name] = pd.Series(texts, index=places, dtype=object)
        elif name or (position and "".join(cells).strip()):  # A nameless first column is row numbers.
            is_label = len(named) == 2 or normalise_column_name(name) in _LABELS
            values = typed(cells, name, places, delimiter=delimiter, is_label=is_label)
            columns[name or f"column_{position + 1}"] = values
    return pd.DataFrame(columns, index=places)
