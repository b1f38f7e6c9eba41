"""What the commands share."""

import os
from argparse import Namespace
from typing import Any, NamedTuple

import pandas as pd

from keras_buckets import files
from keras_buckets.arrays import IntArray
from keras_buckets.errors import InputError
from keras_buckets.index import columns
from keras_buckets.index.classes import encode, label_column
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.options import MEASURES, PixelOptions, PlanOptions
from keras_buckets.plan.base import Plan
from keras_buckets.rows import Rows
from keras_buckets.tables.cells import require_column


class Result(NamedTuple):
    """What to print for a person and for a script."""

    text: str
    values: dict[str, Any]
    status: int = 0


def open_source(source: str, options: Namespace, on_error: str = "raise", **reading: Any) -> pd.DataFrame:
    scan = ScanOptions(on_error, storage_options=options.storage_options, **reading)
    table, _ = open_index(source, x_col="filename", directory=None, options=scan)
    if table.empty:
        raise InputError(f"{source} has no rows.")
    return table


def output_name(options: Namespace, *inputs: str | None) -> str:
    name = files.absolute(options.output)
    if any(os.path.realpath(name) == os.path.realpath(other) for other in inputs if other is not None):
        raise InputError(f"The output {options.output} is also an input. Choose another name.")
    return name


def classes_of(table: pd.DataFrame, y_col: str | None) -> tuple[Any, IntArray | None, list[Any]]:
    column = label_column(table) if y_col is None else require_column(table, y_col, "--y-col")
    if y_col is None and column is not None and (table[column].isna() | table[column].eq("")).any():
        column = None  # The column does not hold classes. It may hold transcripts, for example.
    return (None, None, []) if column is None else (column, *encode(table, column, None))


def plan_for(table: pd.DataFrame, options: Namespace, max_shapes: int | str | None) -> Plan:
    names = ("batch_size", "pixels_per_batch", "remainder", "scales", "crop", "patch_size", "tokens_per_row")
    given = {name: getattr(options, name) for name in names if name in options}
    if given.get("batch_size") is None:
        given["batch_size"] = columns.stored_batch_size(table)
    pixels = PixelOptions(**{name: getattr(options, name) for name in ("max_side", *MEASURES)})
    rows = Rows(table, pixels=pixels)
    wanted = PlanOptions(max_shapes=max_shapes, shape_mode=options.shape_mode, multiple_of=options.multiple_of, **given)
    return rows.make_plan(wanted)
