"""An index with turned copies of each page."""

import numpy as np
import pandas as pd

from keras_buckets.arrays import first_true
from keras_buckets.errors import InputError
from keras_buckets.index import columns
from keras_buckets.index.measure import is_index

ANGLES = (0, 90, 180, 270)


def add_rotations(table: pd.DataFrame) -> pd.DataFrame:
    """Return an index with four rows for each upright page of `table`, one for each quarter turn.

    The new column `rotation` is the label, and `turn` tells the loader to turn the page. Both hold 0, 90, 180 and 270
    degrees anticlockwise. No file is written.
    """
    batch_size = columns.stored_batch_size(table)
    if "turn" in table.columns and not is_index(table):
        raise columns.reserved_error("turn", "this table is not an index")
    for column in ("rotation", "turn"):
        if column not in table.columns:
            continue
        if (row := first_true(pd.to_numeric(table[column], errors="coerce").to_numpy() != 0)) is not None:
            problem = f"add_rotations takes upright pages, but row {row} has {column} {table[column].iloc[row]}."
            raise InputError(f"{problem} Keep the rows where it is 0, or rename the column if it means something else.")
    result = table.take(np.repeat(np.arange(len(table)), len(ANGLES))).reset_index(drop=True)
    turns = np.tile(ANGLES, len(table))
    heights, widths = columns.integers(result, "height"), columns.integers(result, "width")
    sideways = turns % 180 != 0
    result["width"], result["height"] = (np.where(sideways, heights, widths), np.where(sideways, widths, heights))
    result["rotation"] = result["turn"] = turns
    return columns.assign_batches(result, batch_size=batch_size)
