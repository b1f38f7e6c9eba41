"""From a table of file names to one with a row per page, and that page's size."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets import files
from keras_buckets.arrays import IntArray, first_true, places_in_runs, starts_of
from keras_buckets.errors import ImageError, InputError, counted, listing, warn
from keras_buckets.index.columns import RESERVED, integers, reserved_error, text_column
from keras_buckets.index.scan import COLUMNS, Scanned, ScanOptions, record_reading, scan
from keras_buckets.tables.cells import row_name


def is_index(table: pd.DataFrame) -> bool:
    """Tell whether the table is an index. No other table has a column `wxh` by accident."""
    return {"width", "height", "wxh"} <= set(table.columns)


def measure(
    table: pd.DataFrame, x_col: Any, options: ScanOptions, page_col: Any = None, known: Any = None, scanned: Any = None
) -> pd.DataFrame:
    """Add what the headers say to a table with absolute names, and a row for each further page.
    Headers are read here unless they are `scanned` already; `known` files only if they have changed."""
    names = table[x_col].tolist()
    if scanned is None:
        scanned = scan(names, options, known or {})
    results = [scanned[name] for name in names]
    found = [result for result in results if isinstance(result, Scanned)]
    if len(found) < len(results):
        _report_rows(table, names, results, options)
        # These rows get a size that occurs anyway. The loader will fail on them, and skip them too.
        if options.keep_rows:
            stand_in = Scanned("", 0, 0.0, found[0].pages[:1])
            pairs = zip(names, results, strict=True)
            found = [result if isinstance(result, Scanned) else stand_in._replace(name=name) for name, result in pairs]
        else:
            table = table.take([row for row, result in enumerate(results) if isinstance(result, Scanned)])

    counts = np.fromiter((len(file.pages) for file in found), np.int64, len(found))
    source, pages = _rows_and_pages(table, counts, page_col)
    flatten = itertools.chain.from_iterable
    every_page = np.fromiter(flatten(flatten(file.pages for file in found)), np.int64).reshape(-1, 3)
    heights, widths, orientations = every_page[starts_of(counts)[source] + pages].T
    result = table.take(source)
    if is_index(table):
        sideways = integers(result, "turn") % 180 != 0
        heights, widths = np.where(sideways, widths, heights), np.where(sideways, heights, widths)
    measured: dict[str, Any] = {
        "width": widths,
        "height": heights,
        "file_size": np.array([file.size for file in found], np.int64)[source],
        "file_mtime": np.array([file.mtime for file in found], np.float64)[source],
        "orientation": orientations,
    }
    if (counts > 1).any() or "page" in table.columns:
        measured["page"] = pages
    _protect_own_columns(result, measured)
    result[x_col] = text_column(np.array([file.name for file in found], dtype=object)[source], result)
    for column, values in measured.items():
        result[column] = values
    record_reading(result, exif=options.exif, dpi=options.dpi)
    return result


def _report_rows(table: pd.DataFrame, names: list[str], results: list[Any], options: ScanOptions) -> None:
    faults = [
        f"{row_name(table, row)}: {names[row]}: {files.reason(error)}"
        for row, error in enumerate(results)
        if isinstance(error, Exception) and not (options.ignore_error and options.ignore_error(names[row], error))
    ]
    way_out = "Relative names resolve against directory= if given, else the folder of the file that lists them."
    all_missing = all(isinstance(result, FileNotFoundError) for result in results)
    report_unreadable(faults, len(names), options, way_out=way_out if all_missing else "Repair them.")


def report_unreadable(
    faults: list[str], total: int, options: ScanOptions, problem: str = "cannot be read", way_out: str = "Repair them."
) -> None:
    """Raise an error that lists the faults of some among `total` files, or under `"skip"` give a warning."""
    if faults and (options.on_error == "raise" or len(faults) == total):
        skip = "" if len(faults) == total else ' Or leave them out with on_error="skip" (--on-error skip).'
        raise ImageError(f"{len(faults):,} of {counted(total, 'file')} {problem}:{listing(faults)}\n{way_out}{skip}")
    if faults:
        warn(f"Left out {counted(len(faults), 'file')} that {problem}:{listing(faults)}")


def _rows_and_pages(table: pd.DataFrame, counts: IntArray, page_col: Any) -> tuple[IntArray, IntArray]:
    """For each row of the result, the table's row that it comes from, and its page."""
    rows = np.arange(len(table), dtype=np.int64)
    if page_col is None and is_index(table) and "page" in table.columns:
        page_col = "page"
    if page_col is None:
        if "page" in table.columns:
            way_out = 'If it gives pages, counted from 0, pass page_col="page" (--page-col page). If not, rename it.'
            raise InputError(f"The column 'page' has a fixed meaning in an index. {way_out}")
        return np.repeat(rows, counts), places_in_runs(counts)
    pages = integers(table[[page_col]].set_axis(["page"], axis=1), "page")
    if (row := first_true((pages >= counts) | (table[page_col].isna().to_numpy() & (counts > 1)))) is not None:
        problem = f"{row_name(table, int(row))}: the column {page_col!r} holds {table[page_col].iloc[row]},"
        raise InputError(f"{problem} but the file has {counted(int(counts[row]), 'page')}. Pages count from 0.")
    return rows, pages


def _protect_own_columns(table: pd.DataFrame, measured: Mapping[str, Any]) -> None:
    """A column with a reserved name is kept only if it already says what the index would say."""
    if is_index(table) and "file_size" in table.columns:
        return
    for column in RESERVED:
        if column not in table.columns or column in ("wxh", "batch_idx"):
            continue
        if column in ("turn", *COLUMNS.values()):
            if not is_index(table):
                raise reserved_error(column, "this table is not an index")
            continue
        own = pd.to_numeric(table[column], errors="coerce").to_numpy(np.float64, na_value=np.nan)
        differs = (own != measured[column]) & table[column].notna().to_numpy()
        if (row := first_true(differs)) is not None:
            held = f"{row_name(table, int(row))} holds {table[column].iloc[row]}"
            raise reserved_error(column, f"{held}, but its file {measured[column][row]}")
