"""A table's columns as checked, plain values. Fields are built from these, so they need no pandas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from keras_buckets.errors import InputError
from keras_buckets.index.classes import encode
from keras_buckets.index.columns import absolute_names, place, require_column
from keras_buckets.index.numbering import IntArray, first_true


class Columns:
    """`folder` is what relative file names resolve against. `argument` is the option that named a column."""

    def __init__(self, table: pd.DataFrame, folder: str) -> None:
        self._table, self._folder = table, folder

    def file_names(self, name: Any) -> list[str]:
        """Absolute names."""
        return absolute_names(self._table, require_column(self._table, name, "y_col"), self._folder)

    def classes(
        self, name: Any, class_names: Sequence[Any] | None, argument: str = "y_col"
    ) -> tuple[IntArray, list[Any]]:
        """Each row's class number, and the classes."""
        return encode(self._table, require_column(self._table, name, argument), class_names)

    def numbers(self, name: Any, argument: str) -> NDArray[Any]:
        """One or several columns as float32. A single column of integers stays as it is."""
        if isinstance(name, list | tuple):
            return np.column_stack([self.numbers(each, argument) for each in name]).astype(np.float32)
        column = require_column(self._table, name, argument)
        cells = self._table[column]
        values: NDArray[Any]
        if pd.api.types.is_scalar(cells.iloc[0]):
            values = pd.to_numeric(cells, errors="coerce").to_numpy()
        else:
            for row, cell in enumerate(cells):
                if np.shape(cell) != np.shape(cells.iloc[0]):
                    raise InputError(f"row {row}: {column!r} holds {cell!r}, which differs in length from row 0.")
            values = np.array(cells.tolist())
        if values.dtype.kind in "iu":
            return values
        values = np.where(pd.isna(values), np.nan, values).astype(np.float32)
        if (bad := first_true(~np.isfinite(values).reshape(len(values), -1).all(axis=1))) is not None:
            raise InputError(
                f"{place(self._table, bad)}: the column {column!r} holds {cells.iloc[bad]!r}, not a finite number. "
                "Correct or remove the row."
            )
        return values
