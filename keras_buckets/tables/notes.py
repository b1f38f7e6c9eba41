"""What a table remembers beside its cells. It lies in its `attrs`, as one JSON string."""

import json

import pandas as pd

from keras_buckets.tables.lists import is_empty

KEY = "whole_table"


def as_column(table: pd.DataFrame) -> pd.DataFrame:
    """For formats without `attrs`: the table with what it remembers in the first cell of a further column."""
    if KEY not in table.attrs or table.empty:
        return table
    return table.assign(**{KEY: pd.Series([table.attrs[KEY], *[None] * (len(table) - 1)], table.index, object)})


def from_column(table: pd.DataFrame) -> pd.DataFrame:
    """The inverse of `as_column`."""
    if KEY not in table.columns or "wxh" not in table.columns:
        return table
    cells, table = [cell for cell in table[KEY].tolist() if not is_empty(cell) and cell], table.drop(columns=KEY)
    if cells:
        table.attrs = {**table.attrs, KEY: cells[0] if isinstance(cells[0], str) else json.dumps(cells[0])}
    return table
