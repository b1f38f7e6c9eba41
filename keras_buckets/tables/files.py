"""Reading and writing tables. The suffix picks the format."""

import io
import json
import os
import re
from collections.abc import Collection, Iterator
from typing import IO, Any

import numpy as np
import pandas as pd

from keras_buckets import files
from keras_buckets.arrays import object_column
from keras_buckets.errors import InputError, check_expansion, limit, optional_module, warn, without_passwords
from keras_buckets.sources import source_for, storage_for
from keras_buckets.tables import pickles, sheets
from keras_buckets.tables.cells import (
    as_column,
    decode_text,
    escape_formula,
    find_column,
    from_column,
    reads_back_as_text,
    with_plain_lists,
)
from keras_buckets.tables.sheets import read_delimited

_LEAST_ROW_BYTES = 64  # What a row costs in Python, even if it is empty.
WRITABLE_SUFFIXES = (".pkl", ".pickle", ".parquet", ".csv", ".json", ".jsonl")
TABLE_SUFFIXES = (*WRITABLE_SUFFIXES, ".tsv", ".txt", ".ndjson", ".xlsx", ".xlsm")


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


def read_table(
    name: str, x_col: str, storage: Any, encoding: Any = None, text_cols: Collection[Any] = (), *, trusted: bool = False
) -> pd.DataFrame:
    """A user's table. Its index holds the rows' numbers in the file, for messages. `text_cols` stay as written."""
    kind = files.suffix(name)
    if kind not in TABLE_SUFFIXES:
        raise InputError(f"{name} is not a table that can be read. Save it as {', '.join(TABLE_SUFFIXES)}.")
    try:
        data = source_for(name, storage).read(name)
        if kind in (".pkl", ".pickle"):
            table = _positional(pickles.load(data, trusted=trusted))
        elif kind == ".parquet":
            table = _positional(read_frame(data))
        elif data.startswith(b"PK\x03\x04"):
            table = sheets.read_workbook(data, x_col, text_cols)
        elif kind in (".json", ".jsonl", ".ndjson"):
            table = _read_json(decode_text(data, name, encoding), x_col)
        else:
            table = read_delimited(decode_text(data, name, encoding), x_col, text_cols)
    except (ImportError, Warning):
        raise
    except Exception as error:  # Unpickling and the spreadsheet libraries raise many kinds.
        cause = files.reason(error).rstrip(".")
        raise InputError(f"{cause}." if cause.startswith(name) else f"{name} cannot be read: {cause}.") from error
    table.index.name = f"{os.path.basename(name)}, {table.index.name}"
    return from_column(table)


def _positional(table: pd.DataFrame) -> pd.DataFrame:
    named = table.index.name is not None and table.index.name not in table.columns
    return table.reset_index(drop=not named).rename_axis("row")


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if members.setdefault(key, value) is not value and members[key] != value:
            raise InputError(f"{key!r} is given twice, as {members[key]!r} and {value!r}. Keep one")
    return members


def _read_json(text: str, x_col: str) -> pd.DataFrame:
    decoder = json.JSONDecoder(object_pairs_hook=_no_repeats)
    values, position, text = [], 0, text.rstrip()
    while position < len(text):  # One document, or one on each line.
        if text[position].isspace():
            position += 1
        else:
            value, position = decoder.raw_decode(text, position)
            values.append(value)
    records = _records(values[0] if len(values) == 1 else values, x_col)
    table = pd.DataFrame(records, dtype=object)
    names = find_column(table, x_col)
    for column in table.columns:
        if column != names:
            table[column] = table[column].infer_objects()
    table.index = pd.RangeIndex(1, len(table) + 1, name="record")
    return table


def _records(document: Any, x_col: str) -> Any:
    """Any of the usual layouts, as records or as columns."""
    if isinstance(document, list):
        if all(isinstance(item, dict) for item in document):
            return document
        if all(isinstance(item, str) for item in document):
            return {x_col: document}
    elif isinstance(document, dict):
        if {"images", "annotations"} <= set(document) and isinstance(document["annotations"], list):
            raise InputError("it is a COCO file. Pass it as build_index(folder, annotations=...), or --annotations")
        values = list(document.values())
        names = find_column(pd.DataFrame(columns=list(document)), x_col)
        if names is not None:
            return document if isinstance(document[names], list | dict) else [document]
        if {"columns", "data"} <= set(document):
            return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
        lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(lists) == 1:
            return _records(lists[0], x_col)
        if all(isinstance(value, dict) for value in values):
            listed = values and find_column(pd.DataFrame(columns=list(values[0])), x_col) is not None
            return values if listed else [{x_col: name, **value} for name, value in document.items()]
        return {x_col: list(document), "label": values}
    raise InputError("expected a list of records, an object of columns, or an object that maps names to labels")


def check_writable(name: str) -> None:
    if files.suffix(name) not in WRITABLE_SUFFIXES:
        raise InputError(f"{name}: the suffix picks the format, and must be one of {', '.join(WRITABLE_SUFFIXES)}.")


def write_table(table: pd.DataFrame, name: str, *, storage_options: files.StorageOptions = None) -> None:
    """Write a table atomically. In a CSV file, no text can be taken for a formula."""
    check_writable(name)
    kind, table = files.suffix(name), with_passwords_removed(table)
    if kind in (".csv", ".json", ".jsonl") and "wxh" in table.columns:
        table = as_column(table)
    if kind == ".parquet":
        optional_module("pyarrow", extra="parquet")
        data = with_plain_lists(table, as_text=False).to_parquet(index=False)
    elif kind == ".csv":
        data = as_csv(table).encode("utf-8", "surrogateescape")
    elif kind in (".json", ".jsonl"):
        records = table.astype(object).where(table.notna(), None).to_dict("records")
        lines = [json.dumps(record, default=_plain) for record in records]
        data = ("[\n" + ",\n".join(lines) + "\n]\n" if kind == ".json" else "\n".join(lines) + "\n").encode()
    else:
        data = pickles.dump(table, name)
    storage_for(name, storage_options).write(name, data)


def with_passwords_removed(table: pd.DataFrame) -> pd.DataFrame:
    """The table without the user names and passwords of its URLs, for writing or printing."""
    for position, (column, cells) in enumerate(table.items()):
        texts = cells.tolist() if cells.dtype.kind == "O" else []
        if any(isinstance(cell, str) and "@" in cell and without_passwords(cell) != cell for cell in texts):
            warn(f"The passwords in {column!r} are left out. To open those URLs, give them in storage_options.")
            texts, table = [without_passwords(cell) if isinstance(cell, str) else cell for cell in texts], table.copy()
            table.isetitem(position, pd.Series(object_column(texts), table.index, object))  # type: ignore[arg-type]
    return table


def as_csv(table: pd.DataFrame) -> str:
    """CSV text in which no cell can be taken for a formula.
    In an index, the name of a column of text that would be read back as something else is put in quotes."""
    table = with_plain_lists(table, as_text=True)
    safe = table.rename(columns=escape_formula)
    for position, dtype in enumerate(table.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            cells = object_column([escape_formula(cell) for cell in table.iloc[:, position].tolist()])
            # As objects, because pandas's own type for text refuses file names that are not valid Unicode.
            safe.isetitem(position, pd.Series(cells, table.index, object))  # type: ignore[arg-type]
    header = safe.head(0).to_csv(index=False, lineterminator="\r\n")
    if "wxh" in table.columns:
        for name, column in table.items():
            if column.dtype.kind == "O" and name not in ("filename", "wxh") and not reads_back_as_text(column):
                header = re.sub(rf"(?<![^,]){re.escape(str(name))}(?=[,\r])", r'"\g<0>"', header, count=1)
    return header + safe.to_csv(index=False, header=False, lineterminator="\r\n")


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
