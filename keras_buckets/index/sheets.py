"""CSV files and workbooks as people save them. The header is the first row that names the file column."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

import pandas as pd

from keras_buckets.checks import optional_module
from keras_buckets.errors import InputError
from keras_buckets.index.cells import typed, unescape_formula
from keras_buckets.index.columns import normalise_column_name

_Rows = Iterator[tuple[int, list[str]]]
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
# A whole cell in quotes that holds a doubled quotation mark, or else one of the separators but not both.
_NEEDED_QUOTES = re.compile(r'(?<![^\t\n])"(?:(?:[^"]*+"")++[^"]*+|[^"\t\n]*+(?:\n[^"\t]*+|\t[^"\n]*+))"(?![^\t\r\n])')


def read_delimited(text: str, x_col: str, text_cols: Collection[Any] = ()) -> pd.DataFrame:
    """A table with any of the usual separators: the one that gives the header most columns."""
    text = text.rstrip("\x1a\0")
    widths = {}
    for delimiter in _DELIMITERS:
        header = _find_header(_lines(text[:100_000], delimiter, strict=False), x_col)
        if header is not None:
            widths[delimiter] = len(header)
    if not widths:
        raise _no_header(x_col, text.strip()[:200].splitlines()[:1])
    delimiter = max(widths, key=lambda candidate: widths[candidate])
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))  # A cell of boxes can be long.
    header = _find_header(_lines(text[:100_000], delimiter, strict=False, skipinitialspace=False), x_col, strip=False)
    dialect: dict[str, Any] = {}
    if header is not None and _verbatim(header, text_cols):
        # Spaces after the separator belong to the text, unless the header has them too.
        dialect["skipinitialspace"] = any(name.startswith(" ") for name in header)
        if delimiter == "\t" and not _is_quoted(text, header):
            dialect["quoting"] = csv.QUOTE_NONE
    rows = _lines(text, delimiter, strict=True, **dialect)
    return _table(_find_header(rows, x_col) or [], rows, x_col, text_cols, unit="line", delimiter=delimiter)


def _verbatim(header: list[str], text_cols: Collection[Any]) -> list[str]:
    wanted = set(map(normalise_column_name, text_cols))
    return [name for name in header if normalise_column_name(name) in wanted]


def _is_quoted(text: str, header: list[str]) -> bool:
    """Whether the quotation marks in a tab-separated file are the writer's, and not the text's own.

    A writer quotes all cells, those of the header too, or else only cells that need it.
    """
    return f'"{header[0]}"\t' in text[:100_000] or '"' not in _NEEDED_QUOTES.sub("", text)


def _lines(text: str, delimiter: str, *, strict: bool, **dialect: Any) -> _Rows:
    if (
        strict and dialect.get("quoting") != csv.QUOTE_NONE
    ):  # The one thing that strict parsing should let pass is space after a closing quote.
        text = re.sub(rf'(?<=[^"{re.escape(delimiter)}\s])" +(?=\r|\n|\Z)', '"', text)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, strict=strict, **{"skipinitialspace": True, **dialect}
    )
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(f"line {line}: {error}. Look there for a stray quotation mark") from None


def read_workbook(data: bytes, x_col: str, text_cols: Collection[Any] = ()) -> pd.DataFrame:
    """The one visible sheet that has the file column."""
    openpyxl = optional_module("openpyxl", extra="excel")
    workbook = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    tables = {}
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some programs state a smaller range than they fill.
        rows = (
            (number, [_shown(cell, verbatim=bool(text_cols)) for cell in row])
            for number, row in enumerate(sheet.iter_rows(), 1)
        )
        header = _find_header(rows, x_col) if sheet.sheet_state == "visible" else None
        if header is not None:
            tables[sheet.title] = _table(header, rows, x_col, text_cols, unit="row", delimiter="")
    if len(tables) > 1:
        raise InputError(f"the sheets {', '.join(map(repr, tables))} all list files. Save the right one by itself")
    if not tables:
        raise _no_header(x_col, [])
    return next(iter(tables.values()))


def _shown(cell: Any, *, verbatim: bool) -> str:
    """A cell as text. A number formatted as `000`, or for `verbatim` text `0.00`, keeps the zeros that are shown."""
    value = cell.value
    if cell.data_type == "e":  # Such as #N/A, from a failed look-up: no label at all.
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int and re.fullmatch("0+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))
    if type(value) in (int, float) and re.fullmatch(r"0\.0+", cell.number_format or ""):
        padded = f"{value:.{len(cell.number_format) - 2}f}"
        return padded if verbatim and float(padded) == value else str(value)
    return "" if value is None else str(value)


def _find_header(rows: _Rows, x_col: str, *, strip: bool = True) -> list[str] | None:
    for _, row in itertools.islice(rows, _HEADER_WITHIN):
        if any(normalise_column_name(cell) == normalise_column_name(x_col) for cell in row):
            return [unescape_formula(cell.strip().strip("\ufeff")) for cell in row] if strip else row
    return None


def _no_header(x_col: str, first_line: list[str]) -> InputError:
    seen = f" (it begins {first_line[0]!r})" if first_line else ""
    return InputError(
        f"no header row has a column {x_col!r}{seen}. Add one, or name the column of file names with x_col= (--x-col)"
    )


def _table(
    header: list[str], rows: _Rows, x_col: str, text_cols: Collection[Any], *, unit: str, delimiter: str
) -> pd.DataFrame:
    named = [name for name in header if name]
    for name in named:
        if named.count(name) > 1:
            raise InputError(f"the header has {name!r} twice. Rename one")
    end = max(position for position, name in enumerate(header) if name) + 1
    numbers, body = [], []
    for number, row in rows:
        if not "".join(row).strip() or row == header:
            continue
        if len(row) > end and "".join(row[end:]).strip():
            raise InputError(
                f"{unit} {number} has more cells than the header has names: {row}. "
                "Name the column, or put quotes around a value that holds the separator"
            )
        numbers.append(number)
        body.append(row if len(row) >= end else row + [""] * (end - len(row)))
    places = pd.Index(numbers, name=unit)
    columns: dict[str, Any] = {}
    verbatim = _verbatim(named, text_cols)
    for position, name in enumerate(header[:end]):
        cells = [row[position] for row in body]
        if normalise_column_name(name) == normalise_column_name(x_col):
            columns[name] = pd.Series([unescape_formula(cell) for cell in cells], index=places, dtype=object)
        elif name in verbatim:  # Only in an index is an apostrophe known to be a guard against formulas.
            texts = list(map(unescape_formula, cells)) if "wxh" in named else cells
            columns[name] = pd.Series(texts, index=places, dtype=object)
        elif name or (position and "".join(cells).strip()):  # A nameless first column is row numbers.
            columns[name or f"column_{position + 1}"] = typed(cells, name, places, delimiter=delimiter)
    return pd.DataFrame(columns, index=places)
