"""Text as spreadsheets save it: encodings, numbers, and cells that look like formulas."""

import codecs
import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from keras_buckets.errors import InputError, warn
from keras_buckets.index.numbering import first_true

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FORMULA = re.compile(r"'*[=+\-@\t\r ]")  # A leading space too, which reading would otherwise drop.
_INTEGER = re.compile(r"[+-]?(0|[1-9]\d{0,17})", re.ASCII)
_ACCOUNTING = re.compile(r"\(([\d.,' ]+)\)|([\d.,' ]+)-")
# By the mark of decimals. A code with leading zeros, or one such as 1e5, is no number.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(0|[1-9]\d{{0,14}}|[1-9]\d{{0,2}}([{other}' ]\d{{3}}){{1,4}}|(?=[{mark}]\d))"
        rf"([{mark}]\d*([eE][+-]?\d+)?|[eE][+-]\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}


def decode_text(data: bytes, name: str) -> str:
    """Unicode in any of its encodings; failing that, Windows-1252, with a warning."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    if data[:200].count(0) > len(data[:200]) // 8:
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
    return "'" + cell if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBERS["."].fullmatch(cell) else cell


def unescape_formula(cell: str) -> str:
    """The text that `escape_formula` was given."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def typed(cells: list[str], column: str, places: "pd.Index[Any]", *, delimiter: str) -> Any:
    """A column of text as numbers or booleans if all its cells are such, else as text. Only a cell with
    nothing in it is empty: `NA` and `None` are text."""
    codes, raw = pd.factorize(np.array(cells, dtype=object))
    distinct = [unescape_formula(cell.strip()) for cell in raw]
    plain = [unicodedata.normalize("NFKC", cell).replace("\u2212", "-") for cell in distinct]
    if all(_INTEGER.fullmatch(cell) for cell in plain):
        return np.array([int(cell) for cell in plain], np.int64)[codes]
    if all(cell.lower() in ("true", "false") for cell in plain):
        return np.array([cell.lower() == "true" for cell in plain])[codes]
    if any("." in cell or "," in cell for cell in plain):  # Among whole numbers, (1) and 2- may be grades.
        plain = [f"-{match[1] or match[2]}" if (match := _ACCOUNTING.fullmatch(cell)) else cell for cell in plain]
    with_point, with_comma = (_as_numbers(plain, mark) for mark in ".,")
    if with_point is not None and with_comma is not None:
        # Both fit a cell such as 1,234. It has decimals if that is the mark that goes with the separator.
        code = first_true(np.nan_to_num(with_point - with_comma) != 0)
        if code is not None and ("," in plain[code]) != (delimiter == ";"):
            raise InputError(
                f"{places.name} {places[int(np.argmax(codes == code))]}: {distinct[code]!r} in the column "
                f"{column!r} may have decimals or thousands. Save it with commas between cells, a decimal "
                "point and no thousands separator"
            )
        return (with_comma if delimiter == ";" else with_point)[codes]
    for values in (with_point, with_comma):
        if values is not None:
            return values[codes]
    return pd.Series(np.array([cell or None for cell in distinct], dtype=object)[codes], index=places, dtype=object)


def _as_numbers(cells: list[str], mark: str) -> NDArray[np.float64] | None:
    if not all(_NUMBERS[mark].fullmatch(cell) for cell in cells if cell):
        return None
    bare = str.maketrans({**dict.fromkeys(".,' "), mark: "."})
    return np.array([float(cell.translate(bare)) if cell else np.nan for cell in cells])
