"""Text files as tables: any of the usual separators, and lists of a path and a label on each line."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from typing import Any

import pandas as pd

from keras_buckets.errors import InputError
from keras_buckets.formats.registry import IMAGE_SUFFIXES
from keras_buckets.tables import sheets
from keras_buckets.tables.columns import normalise_column_name

_DELIMITERS = ",;\t|"
_START = 100_000  # The header is looked for in this many characters.
# A whole cell in quotes that holds a doubled quotation mark, or else one of the separators but not both.
_NEEDED_QUOTES = re.compile(r'(?<![^\t\n])"(?:(?:[^"]*+"")++[^"]*+|[^"\t\n]*+(?:\n[^"\t]*+|\t[^"\n]*+))"(?![^\t\r\n])')
_SUFFIX = "(?i:" + "|".join(map(re.escape, sorted({*IMAGE_SUFFIXES, ".npy"}))) + ")"
_PATH_AND_REST = re.compile(rf"\s*([^\t]*?{_SUFFIX})(?:(?: *\t| ++)(.*))?")
_TITLE_LINES = 50  # The header of a list is looked for in this many lines.
_LINE_END = re.compile(r"\r\n|\r|\n")


def read_delimited(text: str, x_col: str, text_cols: Collection[Any] = ()) -> pd.DataFrame:
    """The separator is the one that gives the header most columns."""
    text = text.rstrip("\x1a\0")
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))  # A cell of boxes can be long.
    headers = {
        delimiter: sheets.find_header(_lines(text[:_START], delimiter, strict=False, skipinitialspace=False), x_col)
        or sheets.find_header(_lines(text[:_START], delimiter, strict=False), x_col)
        for delimiter in _DELIMITERS
    }
    delimiter = max(headers, key=lambda candidate: len(headers[candidate] or ()))
    if (header := headers[delimiter]) is None:
        return _read_list(text, x_col, text_cols)
    text_cols = [*text_cols, *_marked_as_text(text, header)]
    is_verbatim = bool(sheets.verbatim(header, text_cols))
    # Spaces after the separator belong to verbatim text, unless the header has them too.
    dialect = {"skipinitialspace": not is_verbatim or any(name.startswith(" ") for name in header)}

    def table(rows: sheets.NumberedRows) -> pd.DataFrame:
        return sheets.as_table(sheets.find_header(rows, x_col) or [], rows, x_col, text_cols, "line", delimiter)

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


def _lines(text: str, delimiter: str, *, strict: bool, **dialect: Any) -> sheets.NumberedRows:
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


def _none_swallowed(rows: sheets.NumberedRows, header: list[str], x_col: str, delimiter: str) -> sheets.NumberedRows:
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
    start = next((at for at, (_, line) in enumerate(lines[:_TITLE_LINES]) if _is_header(line.split(), x_col)), None)
    if start is not None:
        header, lines = lines[start][1].split(), lines[start + 1 :]
    elif lines and _PATH_AND_REST.fullmatch(lines[0][1]):
        labelled = any((found := _PATH_AND_REST.fullmatch(line)) and (found[2] or "").strip() for _, line in lines)
        header = [x_col, *([next(iter(text_cols), "label")] if labelled else [])]
    else:
        raise sheets.no_header(x_col, text.strip()[:200].splitlines()[:1])
    return sheets.as_table(header, _split(lines, len(header)), x_col, text_cols, "line", ",")


def _is_header(words: list[str], x_col: str) -> bool:
    return normalise_column_name(words[0]) == normalise_column_name(x_col)


def _split(lines: list[tuple[int, str]], columns: int) -> Iterator[tuple[int, list[str]]]:
    """The cells of each line. The path may hold spaces, since its suffix shows its end, and so may the last cell."""
    for number, line in lines:
        found = _PATH_AND_REST.fullmatch(line)
        path, rest = (found[1], found[2] or "") if found else (*line.split(None, 1), "")[:2]
        yield number, [path, *([rest] if columns <= 2 else rest.split(None, columns - 2))]
