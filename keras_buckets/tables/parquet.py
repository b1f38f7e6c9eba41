"""Reading Parquet in bounded memory. A few bytes can stand for a long text in each of many rows."""

import io
import json
from collections.abc import Iterator
from typing import IO, Any

import pandas as pd

from keras_buckets.errors import check_expansion, limit, optional_module

_LEAST_ROW_BYTES = 64  # What a row costs in Python, even if it is empty.


def opened(file: IO[bytes]) -> Any:
    return optional_module("pyarrow.parquet", extra="parquet").ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def batches(parquet: Any, size: int, columns: Any = None, most: int = 2**14, group: int | None = None) -> Iterator[Any]:
    """The rows of a file of `size` bytes, a few at a time. No cell is larger than its row group."""
    groups = range(parquet.num_row_groups) if group is None else [group]
    largest, unpacked = max((parquet.metadata.row_group(each).total_byte_size for each in groups), default=0), 0
    check_expansion(largest, size)
    rows = min(most, max(2**26, size * limit("MAX_EXPANSION") // 2) // max(largest, 1) + 1)
    for batch in parquet.iter_batches(rows, groups, columns, use_threads=False):
        check_expansion(unpacked := unpacked + batch.nbytes + _LEAST_ROW_BYTES * batch.num_rows, size)
        yield batch


def read_frame(data: bytes) -> pd.DataFrame:
    """What `pandas.read_parquet` gives."""
    parquet, arrow = opened(io.BytesIO(data)), optional_module("pyarrow", extra="parquet")
    table: pd.DataFrame = arrow.Table.from_batches(batches(parquet, len(data)), parquet.schema_arrow).to_pandas()
    table.attrs = json.loads((parquet.schema_arrow.metadata or {}).get(b"PANDAS_ATTRS", "{}"))
    return table
