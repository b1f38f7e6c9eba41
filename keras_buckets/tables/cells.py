"""Text as spreadsheets save it: encodings, numbers, and cells that look like formulas."""

import math
import numbers
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from keras_buckets.arrays import first_true
from keras_buckets.errors import InputError, listing, warn
from keras_buckets.tables.lists import is_empty

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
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


def decode_text(data: bytes, name: str) -> str:
    """Unicode in any of its encodings; failing that, Windows-1252, with a warning."""
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    # The library ranks by how tidy the text looks, and would take a valid "€5" for Windows-1252.
    match = min(matches, key=lambda match: match.encoding != "utf_8" or match.chaos >= 1, default=None)
    if match is None:
        raise InputError(f"{name} is neither Unicode nor Windows-1252. Open it where it was made, and save it as UTF-8")
    text = str(match).removeprefix("\ufeff")
    if match.encoding == "cp1252" and (example := re.search(r"\w{0,12}[^\x00-\x7f]\w{0,12}", text)):
        warn(f"{name} is not UTF-8, and was read as Windows-1252. If {example[0]!r} is wrong, save it as UTF-8.")
    return text


def caption(data: bytes, name: str) -> str:
    """A small text file without its last line end. It is too short to tell an encoding by, so it must be UTF-8."""
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8. Open it where it was made, and save it as UTF-8") from None


def whole_or_text(cell: str) -> int | str:
    """A whole number if the text is exactly one, as `7` is and `007` is not."""
    return int(cell) if _INTEGER.fullmatch(cell) and str(int(cell)) == cell else cell


def escape_formula(cell: Any) -> Any:
    """An apostrophe before text that a spreadsheet would run. `unescape_formula` undoes it.

    Anything but a number or an empty cell is written as text, as a path is, so it is text here too.

    >>> escape_formula("=1+1.png"), escape_formula("-90"), unescape_formula(escape_formula("'=a"))
    ("'=1+1.png", '-90', "'=a")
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

    Only a cell with nothing in it, or a spreadsheet's error, is empty: `NA` and `None` are text. Codes such as `3.1`
    and `3.10` stay text, since they would be one number.
    """
    codes, raw = pd.factorize(np.array(cells, dtype=object))
    distinct = [unescape_formula(cell.strip()) for cell in raw]
    distinct = ["" if cell.startswith("#") and SHEET_ERROR.fullmatch(cell) else cell for cell in distinct]
    values = _values(distinct, delimiter)
    if isinstance(values, int):
        raise InputError(
            f"{places.name} {places[int(np.argmax(codes == values))]}: {distinct[values]!r} in the column "
            f"{column!r} may have decimals or thousands. Save it with commas between cells, a decimal "
            "point and no thousands separator"
        )
    if values is not None and not _are_codes(distinct, values, is_label=is_label):
        if is_label:
            warn_of_spellings(_spellings(distinct, values), column)
        return values[codes]
    return pd.Series(np.array([cell or None for cell in distinct], dtype=object)[codes], index=places, dtype=object)


def _values(distinct: list[str], delimiter: str) -> NDArray[Any] | int | None:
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


def _spellings(distinct: list[str], values: NDArray[Any]) -> dict[Any, list[str]]:
    """Find the values that are written in more than one way."""
    ways: dict[Any, dict[str, None]] = {}
    for position in np.flatnonzero(pd.Series(values).duplicated(keep=False) & pd.notna(values)).tolist():
        ways.setdefault(values.item(position), {})[distinct[position]] = None
    return {value: list(each) for value, each in ways.items() if len(each) > 1}


def _are_codes(distinct: list[str], values: NDArray[Any], *, is_label: bool) -> bool:
    if values.dtype.kind != "f":
        return False
    if any(value % 1 or "e" in "".join(ways).lower() for value, ways in _spellings(distinct, values).items()):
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
    return not changed and _values(distinct, ",") is None


def numbers_kept_as_text(cells: list[Any], *, is_label: bool) -> NDArray[Any] | None:
    """The numbers in a column that `typed` has kept as text only because they might be codes; else `None`."""
    codes, distinct = pd.factorize(np.array([cell if isinstance(cell, str) else "" for cell in cells], dtype=object))
    for delimiter in ",;":
        values = _values(distinct.tolist(), delimiter)
        if isinstance(values, np.ndarray):
            all_text = all(isinstance(cell, str) or is_empty(cell) for cell in cells)
            return values[codes] if all_text and _are_codes(distinct.tolist(), values, is_label=is_label) else None
    return None


def to_numbers(cells: "pd.Series[Any]") -> "pd.Series[Any]":
    """A column as numbers, with NaN for the cells that are none."""
    kept = numbers_kept_as_text(cells.tolist(), is_label=True) if cells.dtype.kind == "O" else None
    return pd.to_numeric(cells, errors="coerce") if kept is None else pd.Series(kept, index=cells.index)


def warn_of_spellings(ways: Mapping[Any, list[Any]], column: Any) -> None:
    """Warn of labels that are written differently and are one class all the same."""
    if ways:
        groups = [" and ".join(map(repr, each)) for each in ways.values()]
        warn(
            f"These labels in the column {column!r} are taken for one class:{listing(groups)}\n"
            "If they are, write them alike. If not, give them other names."
        )


def _as_numbers(cells: list[str], mark: str) -> NDArray[np.float64] | None:
    if not all(_NUMBERS[mark].fullmatch(cell) for cell in cells if cell):
        return None
    bare = str.maketrans({**dict.fromkeys(".,' "), mark: "."})
    return np.array([float(cell.translate(bare)) if cell else np.nan for cell in cells])
