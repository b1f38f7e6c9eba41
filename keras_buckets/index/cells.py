"""Text as spreadsheets save it: encodings, numbers, and cells that look like formulas."""

import codecs
import re
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.errors import InputError, warn

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FORMULA = re.compile(r"'*[=+\-@\t\r ]")  # A leading space too, which reading would otherwise drop.
_INTEGER = re.compile(r"[+-]?(0|[1-9]\d{0,17})", re.ASCII)
_DECIMAL = re.compile(r"[+-]?((0|[1-9]\d{0,14})([.,]\d*)?|[.,]\d+)([eE][+-]\d+|(?<=[.,]\d)[eE]\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def decode_text(data: bytes, name: str) -> str:
    """Unicode in any of its encodings; failing that, Windows-1252, with a warning."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    if 0 in data[:200]:
        return data.decode("utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        text = data.decode("cp1252")
    example = re.findall(r"\w{0,12}[^\x00-\x7f]\w{0,12}", text)[0]
    warn(f"{name} is not UTF-8, and was read as Windows-1252. If {example!r} is wrong, save the file as UTF-8.")
    return text


def escape_formula(cell: Any) -> Any:
    """An apostrophe before text that a spreadsheet would run. `unescape_formula` undoes it.

    >>> escape_formula("=1+1.png"), escape_formula("-90"), unescape_formula(escape_formula("'=a"))
    ("'=1+1.png", '-90', "'=a")
    """
    return "'" + cell if isinstance(cell, str) and _FORMULA.match(cell) and not _DECIMAL.fullmatch(cell) else cell


def unescape_formula(cell: str) -> str:
    """The text that `escape_formula` was given."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def typed(cells: list[str], column: str, places: "pd.Index[Any]", *, delimiter: str) -> Any:
    """A column of text as numbers or booleans if all its cells are such, else as text. Only a cell with
    nothing in it is empty: `NA` and `None` are text."""
    codes, raw = pd.factorize(np.array(cells, dtype=object))
    distinct = [unescape_formula(cell.strip()) for cell in raw]
    numbers = [cell.replace("\u2212", "-") for cell in distinct]
    filled = [cell for cell in numbers if cell]
    if all(_INTEGER.fullmatch(cell) for cell in numbers):
        return np.array([int(cell) for cell in numbers], np.int64)[codes]
    if all(cell.lower() in ("true", "false") for cell in distinct):
        return np.array([cell.lower() == "true" for cell in distinct])[codes]
    if all(_DECIMAL.fullmatch(cell) for cell in filled):
        commas = [cell for cell in filled if "," in cell]
        points = any("." in cell for cell in filled)
        doubtful = [cell for cell in commas if _THOUSANDS.fullmatch(cell)]
        if doubtful and (points or (delimiter != ";" and doubtful == commas)):
            line = places[int(np.argmax(codes == numbers.index(doubtful[0])))]
            raise InputError(
                f"{places.name} {line}: the comma in {doubtful[0]!r}, column {column!r}, may mark decimals or "
                "thousands. Save the numbers with a decimal point and no thousands separator"
            )
        return np.array([float(cell.replace(",", ".")) if cell else np.nan for cell in numbers])[codes]
    return pd.Series(np.array([cell or None for cell in distinct], dtype=object)[codes], index=places, dtype=object)
