"""Finding a table's columns however their names are typed, naming its rows, and the notes in its `attrs`."""

import json
import re
from typing import Any

import pandas as pd

from keras_buckets.errors import InputError, without_passwords
from keras_buckets.tables.cells import is_empty

NOTES = "whole_table"  # The key in `attrs` of what a table remembers beside its cells, as one JSON string.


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
