"""The columns of an index: finding them, checking them, and deriving `wxh` and `batch_idx`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets import files
from keras_buckets.arrays import IntArray, batch_numbers, group_sizes, usable_batches
from keras_buckets.errors import ImageError, InputError, whole_number
from keras_buckets.formats import registry
from keras_buckets.formats.registry import IMAGE_SUFFIXES
from keras_buckets.index import scan
from keras_buckets.sources.locations import is_member
from keras_buckets.sources.memory import HeldName, hold
from keras_buckets.tables.cells import find_column, is_empty, row_name

RESERVED = (*"width height wxh batch_idx file_size file_mtime orientation turn page".split(), *scan.COLUMNS.values())
# For each integer column: the least and greatest value, and what an empty cell or absent column means.
# Empty cells arise when tables are concatenated. Orientation 0 is "as the file says".
_INTEGERS = {"width": (1, 2**31, None), "height": (1, 2**31, None), "file_size": (0, 2**62, -1)}
_INTEGERS |= {"orientation": (1, 8, 0), "turn": (-360, 360, 0), "page": (0, 2**31, 0)}
_BOX_COLUMNS = {
    "xyxy": "xmin ymin xmax ymax, x1 y1 x2 y2, x0 y0 x1 y1, left top right bottom",
    "xywh": "bbox_x bbox_y bbox_width bbox_height, x y w h, x y width height, left top width height, xmin ymin w h, "
    "xmin ymin width height",
    "center_xywh": "x_center y_center w h, x_center y_center width height, cx cy w h, xc yc w h",
}


def box_columns(table: pd.DataFrame) -> tuple[list[Any], str] | None:
    """The four columns of a table that has a row for each box, and the format that their names state."""
    named = ((names.split(), box_format) for box_format, each in _BOX_COLUMNS.items() for names in each.split(","))
    found = (([find_column(table, name) for name in names], box_format) for names, box_format in named)
    return next((each for each in found if None not in each[0]), None)


def reserved_error(column: str, found: str) -> InputError:
    way_out = f"If it is your own column, rename it, for example to 'my_{column}'."
    return InputError(f"The column {column!r} has a fixed meaning in an index, but {found}. {way_out}")


def integers(table: pd.DataFrame, column: str) -> IntArray:
    """One of the index's integer columns, checked, with its default in empty cells."""
    least, greatest, default = _INTEGERS[column]
    if column not in table.columns:
        return np.full(len(table), default, np.int64)
    cells = table[column]
    values = cells.to_numpy()
    empty = np.zeros(len(values), bool)
    if values.dtype.kind not in "iu":
        values = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
        empty = cells.isna().to_numpy() & (default is not None)
    good = (values >= least) & (values <= greatest)
    if values.dtype.kind == "f" or column == "turn":
        good &= values % (90 if column == "turn" else 1) == 0
    if not (good | empty).all():
        row = int(np.argmin(good | empty))
        raise reserved_error(column, f"{row_name(table, row)} holds {cells.iloc[row : row + 1].tolist()[0]!r}")
    return (np.where(empty, default or 0, values) if empty.any() else values).astype(np.int64, copy=False)


def stored_batches(table: pd.DataFrame) -> IntArray | None:
    if "batch_idx" not in table.columns or table["batch_idx"].isna().any():
        return None
    values = pd.to_numeric(table["batch_idx"], errors="coerce").to_numpy(np.float64)
    if not (np.isfinite(values) & (values == np.floor(values))).all():
        raise reserved_error("batch_idx", "it holds other values than whole numbers")
    return values.astype(np.int64)


def stored_batch_size(table: pd.DataFrame) -> int:
    """The batch size that the table's `batch_idx` was made with, or the default."""
    require_sizes(table)
    sizes, _ = group_sizes(integers(table, "height"), integers(table, "width"))
    return usable_batches(stored_batches(table), sizes)[1]


def text_column(values: Iterable[Any], like: pd.DataFrame) -> "pd.Series[Any]":
    """Make a column of strings for the table `like`. Its dtype is object, which saves converting it at every step."""
    return pd.Series(values if isinstance(values, np.ndarray) else list(values), index=like.index, dtype=object)


def absolute_names(table: pd.DataFrame, column: Any, folder: str) -> list[str]:
    """Return the column's names as absolute ones. Images in its cells are copied to memory and given names."""
    names = table[column].tolist()
    if set(map(type, names)) - {str, HeldName} or not all(names):
        names = _with_images_held(table, column, names)
        names = [file_name(table, column, position, name) for position, name in enumerate(names)]
    before, after = files.affixes(folder)
    # Joining by concatenation is ten times faster, and right unless some name needs normalising.
    joined = "\n/" + "\n/".join(names) + "\n"
    if os.sep != "/" or any(mark in joined for mark in ("/./", "/../", ":")):
        return [files.join(folder, name) for name in names]
    return [name if name[0] == "/" else before + name + after for name in names]


def _with_images_held(table: pd.DataFrame, column: Any, cells: list[Any]) -> list[Any]:
    images = {}
    for position, cell in enumerate(cells):
        if not isinstance(cell, str | os.PathLike) and registry.is_image(cell):
            try:
                parts = registry.file_parts(cell)
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                raise ImageError(f"{row_name(table, position)}: the image cannot be used: {error}.") from error
            images[position] = f"{position}{registry.suffix_for(parts[0])}", parts
    held = dict(zip(images, hold(list(images.values())), strict=True)) if images else {}
    return [held.get(position, cell) for position, cell in enumerate(cells)]


def file_columns(table: pd.DataFrame, column: Any, folder: str) -> list[Any]:
    """The other columns that name files, such as masks, judged by their first cell with anything in it."""
    found = []
    for name, cells in table.items() if len(table) else ():
        firsts = ((row, x) for row, x in enumerate(cells) if isinstance(x, str) or not is_empty(x))
        row, cell = next(firsts, (0, None)) if cells.dtype.kind == "O" and name != column else (0, None)
        if isinstance(cell, str | os.PathLike) and files.suffix(text := os.fspath(cell)) in (*IMAGE_SUFFIXES, ".npy"):
            path = files.join(folder, text)
            is_file = "/" in text and files.is_url(folder) if files.is_url(path) else os.path.isfile(path)
            found += [name] * (is_file and (path == text or path != table[column].iloc[row]))
        found += [name] * (isinstance(cell, str) and name not in found and is_member(cell))
    return found


def make_names_absolute(table: pd.DataFrame, column: Any, folder: str) -> None:
    """Resolve the names in `column`, and those of any further files, so that they stay right in a part of the table."""
    table[column] = text_column(absolute_names(table, column, folder), table)
    for other in file_columns(table, column, folder):
        cells = (os.fspath(cell) if isinstance(cell, os.PathLike) else cell for cell in table[other].tolist())
        names = (files.join(folder, cell) if isinstance(cell, str) and cell else cell for cell in cells)
        table[other] = text_column(names, table)


def file_name(table: pd.DataFrame, column: Any, position: int, cell: object) -> str:
    if isinstance(cell, HeldName):
        return cell
    # Hugging Face names an image in this way if it does not hold its bytes.
    if isinstance(cell, Mapping) and cell.get("path"):
        return str(cell["path"])
    if isinstance(cell, int) and not isinstance(cell, bool):
        return str(cell)
    if isinstance(cell, str | os.PathLike) and cell != "":
        return str(os.fspath(cell))
    problem = f"{row_name(table, position)}: the column {column!r} holds {cell!r:.200}, not a file name."
    raise InputError(f"{problem} Fill it in or remove the row.")


def image_ids(table: pd.DataFrame, column: Any, *also: str) -> IntArray:
    """Number the distinct files, or the distinct combinations of a file and integer columns."""
    ids: IntArray = pd.factorize(table[column].to_numpy(object))[0].astype(np.int64)
    for name in also:
        values = integers(table, name)
        if values.any():
            ids = pd.factorize(ids * (int(np.ptp(values)) + 1) + values - values.min())[0].astype(np.int64)
    return ids


def assign_batches(table: pd.DataFrame, *, batch_size: int | None = 32) -> pd.DataFrame:
    """Return a copy of an index with a new `batch_idx`, in which each batch has one size.

    The sizes are numbered in the order in which they first appear, and the rows keep their order.

    Args:
        table: The index.
        batch_size: The most rows in a batch. `None` keeps a stored `batch_idx` whose batches each have one size, and
            otherwise means 32.

    >>> sizes = pd.DataFrame({"width": [300] * 5 + [310, 320, 320], "height": [400] * 5 + [300, 410, 410]})
    >>> assign_batches(sizes, batch_size=4)["batch_idx"].tolist()
    [0, 0, 0, 0, 1, 2, 3, 3]
    """
    require_sizes(table)
    ids, sizes = group_sizes(integers(table, "height"), integers(table, "width"))
    numbers = None
    if batch_size is None:
        numbers, batch_size = usable_batches(stored_batches(table), ids)
    if numbers is None:
        numbers = batch_numbers(ids, batch_size=whole_number("batch_size", batch_size))
    result = table.copy()
    names = np.array([f"{width}x{height}" for height, width in sizes.tolist()], dtype=object)
    result["wxh"] = text_column(names[ids], table)
    result["batch_idx"] = numbers
    return result


def require_sizes(table: object) -> None:
    if not isinstance(table, pd.DataFrame) or not {"width", "height"} <= set(table.columns):
        raise InputError("This needs a DataFrame with the columns 'width' and 'height'. Make one with build_index.")
