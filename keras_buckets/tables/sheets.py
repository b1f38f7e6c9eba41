"""Sheets and text files as people save them, as tables. The header is the first row that names the file column."""

import csv
import io
import itertools
import re
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

import pandas as pd

from keras_buckets.errors import InputError, check_expansion, optional_module
from keras_buckets.formats.registry import IMAGE_SUFFIXES
from keras_buckets.tables.cells import normalise_column_name, typed, unescape_formula

NumberedRows = Iterator[tuple[int, list[str]]]  # Each row comes with its number in the file.
_HEADER_WITHIN = 50
_LABELS = ("label", "rotation", "class", "labels", "classes", "tags")
_TRANSCRIPTS = ("text", "transcript", "transcription", "caption")
_DELIMITERS = ",;\t|"
_START = 100_000  # The header is looked for in this many characters.
# A whole cell in quotes that holds a doubled quotation mark, or else one of the separators but not both.
_NEEDED_QUOTES = re.compile(r'(?<![^\t\n])"(?:(?:[^"]*+"")++[^"]*+|[^"\t\n]*+(?:\n[^"\t]*+|\t[^"\n]*+))"(?![^\t\r\n])')
_SUFFIX = "(?i:" + "|".join(map(re.escape, sorted({*IMAGE_SUFFIXES, ".npy"}))) + ")"
_PATH_AND_REST = re.compile(rf"\s*([^\t]*?{_SUFFIX})(?:(?: *\t| ++)(.*))?")
_TITLE_LINES = 50  # The header of a list is looked for in this many lines.
_LINE_END = re.compile(r"\r\n|\r|\n")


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


def read_delimited(text: str, x_col: str, text_cols: Collection[Any] = ()) -> pd.DataFrame:
    """The separator is the one that gives the header most columns."""
    text = text.rstrip("\x1a\0")
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))  # A cell of boxes can be long.
    headers = {
        delimiter: find_header(_lines(text[:_START], delimiter, strict=False, skipinitialspace=False), x_col)
        or find_header(_lines(text[:_START], delimiter, strict=False), x_col)
        for delimiter in _DELIMITERS
    }
    delimiter = max(headers, key=lambda candidate: len(headers[candidate] or ()))
    if (header := headers[delimiter]) is None:
        return _read_list(text, x_col, text_cols)
    text_cols = [*text_cols, *_marked_as_text(text, header)]
    is_verbatim = bool(verbatim(header, text_cols))
    # Spaces after the separator belong to verbatim text, unless the header has them too.
    dialect = {"skipinitialspace": not is_verbatim or any(name.startswith(" ") for name in header)}

    def table(rows: NumberedRows) -> pd.DataFrame:
        return as_table(find_header(rows, x_col) or [], rows, x_col, text_cols, "line", delimiter)

    # A program that writes tabs quotes all cells, those of the header too; or only cells that need it; or none.
    may_be_bare = delimiter == "\t" and f'"{header[0]}"\t' not in text[:_START]
    if not (may_be_bare and is_verbatim and '"' in _NEEDED_QUOTES.sub("", text)):
        rows = _lines(text, delimiter, strict=True, **dialect)
        try:
            return table(rows if "wxh" in header else _none_swallowed(rows, header, x_col, delimiter))
        except _QuotationError:
            if not may_be_bare:
                raise
    return table(_lines(text, delimiter, strict=True, quoting=csv.QUOTE_NONE, **dialect))


class _QuotationError(InputError):
    """A quotation mark that the program which wrote the file cannot have meant as one."""


def _marked_as_text(text: str, header: list[str]) -> list[str]:
    """In an index, quotes around a name that needs none mark a column of text whose cells look like numbers."""
    first = _LINE_END.split(text[:_START], maxsplit=1)[0].split(",")
    return [name for name in header if f'"{name}"' in first] if "wxh" in first else []


def _lines(text: str, delimiter: str, *, strict: bool, **dialect: Any) -> NumberedRows:
    if strict and "quoting" not in dialect:  # Strict parsing should let pass a space after a closing quote.
        text = re.sub(rf'(?<=[^"{re.escape(delimiter)}\s])" +(?=\r|\n|\Z)', '"', text)
    dialect = {"skipinitialspace": True, **dialect}
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=strict, **dialect)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise _QuotationError(f"line {line}: {error}. Look there for a stray quotation mark") from None


def _none_swallowed(rows: NumberedRows, header: list[str], x_col: str, delimiter: str) -> NumberedRows:
    """The same rows, unless two quotation marks, such as ditto marks, have joined lines that each name a file."""
    column = [normalise_column_name(name) for name in header].index(normalise_column_name(x_col))
    for number, row in rows:
        joined = delimiter.join(row)
        if "\n" in joined or "\r" in joined:
            lines = [line.split(delimiter) for line in _LINE_END.split(joined) if line.strip()]
            names = [cells[column].strip() for cells in lines if len(cells) > max(column, 1)]
            whole = all(len(cells) == len(header) for cells in lines)
            if len(names) > 1 and _are_names(names, "".join(row[column : column + 1]), all_lines=whole):
                raise _QuotationError(
                    f"line {number}: a quotation mark joins {len(lines)} lines that look like rows into one. If it "
                    'stands for "the same as above", write the value out. If it is text, write it as """", or save '
                    "the table with tabs"
                )
        yield number, row


def _are_names(cells: list[str], own: str, *, all_lines: bool) -> bool:
    """Tell whether the lines of a joined row look like rows of their own. They do if a cell other than the row's `own`
    name has an image's suffix. If the names are ids, they do if every line has a word in that column."""
    with_suffix = [_PATH_AND_REST.fullmatch(cell) is not None for cell in (own, *cells)]
    ids = all_lines and not with_suffix[0] and all(len(cell.split()) == 1 for cell in cells)
    return ids or sum(with_suffix[1:]) > with_suffix[0]


def _read_list(text: str, x_col: str, text_cols: Collection[Any]) -> pd.DataFrame:
    """A path on each line, and after a space or a tab its label. A header is needed only for further columns."""
    lines = [(number, line) for number, line in enumerate(_LINE_END.split(text), 1) if line.strip()]
    firsts = [normalise_column_name(line.split()[0]) for _, line in lines[:_TITLE_LINES]]
    start = firsts.index(wanted) if (wanted := normalise_column_name(x_col)) in firsts else None
    if start is not None:
        header, lines = lines[start][1].split(), lines[start + 1 :]
    elif lines and _PATH_AND_REST.fullmatch(lines[0][1]):
        labelled = any((found := _PATH_AND_REST.fullmatch(line)) and (found[2] or "").strip() for _, line in lines)
        header = [x_col, *([next(iter(text_cols), "label")] if labelled else [])]
    else:
        raise no_header(x_col, text.strip()[:200].splitlines()[:1])
    return as_table(header, _split(lines, len(header)), x_col, text_cols, "line", ",")


def _split(lines: list[tuple[int, str]], columns: int) -> Iterator[tuple[int, list[str]]]:
    """The cells of each line. The path may hold spaces, since its suffix shows its end, and so may the last cell."""
    for number, line in lines:
        found = _PATH_AND_REST.fullmatch(line)
        path, rest = (found[1], found[2] or "") if found else (*line.split(None, 1), "")[:2]
        yield number, [path, *([rest] if columns <= 2 else rest.split(None, columns - 2))]
