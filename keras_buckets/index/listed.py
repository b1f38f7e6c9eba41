"""A user's table of images, with the names in it made absolute."""

import os
from collections.abc import Sequence
from typing import Any

import pandas as pd

from keras_buckets import files
from keras_buckets.errors import InputError
from keras_buckets.index import columns
from keras_buckets.index.annotations.finder import ImageFinder
from keras_buckets.index.annotations.outlines import with_annotations_restored
from keras_buckets.index.names import NameFinder
from keras_buckets.index.scan import ScanOptions, Scans
from keras_buckets.tables.columns import require_column
from keras_buckets.tables.files import read_table


class Listed:
    """A new table from a DataFrame or a file."""

    def __init__(self, source: Any, x_col: str, options: ScanOptions, text_cols: Sequence[str]) -> None:
        storage = options.storage_options
        if isinstance(source, pd.DataFrame):
            table = source.reset_index(drop=source.index.name is None or source.index.name in source.columns)
            self._base = os.getcwd()
        else:
            path = files.absolute(source)
            table = read_table(path, x_col, storage, options.encoding, text_cols)
            table, self._base = with_annotations_restored(table), files.parent(path)
        self._table, self._column, self._storage = table, require_column(table, x_col, "x_col"), storage
        if self._column != "filename" and "filename" in table.columns:
            raise columns.reserved_error("filename", f"the names are to come from {self._column!r}")

    def of_files(self, directory: files.PathLike | None, folder: str | None) -> pd.DataFrame:
        """The table with absolute names in `filename`. `folder` is that of the images, if it holds their labels."""
        table, column, base = self._table, self._column, self._base
        if directory is not None:
            base = files.absolute(directory)
        elif folder and not _lie_in(folder, columns.absolute_names(table.head(20), column, base), self._storage):
            base = folder
        columns.make_names_absolute(table, column, base)
        return table.rename(columns={column: "filename"})

    def of_members(self, finder: ImageFinder, scanned: Scans) -> pd.DataFrame:
        """The labels of images in containers. A name that fits no image, or several, becomes a fault in `scanned`."""
        table, column, names = self._table, self._column, []
        for row, cell in enumerate(table[column].tolist()):
            name = columns.file_name(table, column, row, cell)
            found = finder.matches(name)[:5]
            if len(found) != 1:
                none = f"there is no such image in {finder.folder}"
                scanned[name] = InputError(f"it could be any of {', '.join(found)}" if found else none)
            names.append(found[0] if len(found) == 1 else name)
        table[column] = columns.text_column(names, table)
        return table.rename(columns={column: "filename"})


def _lie_in(folder: str, names: list[str], storage: files.StorageOptions) -> bool:
    """Tell whether the names lead to files in `folder` when they are looked up beside their own table."""
    finder, before = NameFinder(storage), files.affixes(folder)[0]
    for name in names:
        try:
            found = finder.find(name)
        except InputError:  # It fits several files, which is reported with its row later.
            found = name
        if found.startswith(before) and (files.is_url(found) or finder.exists(found)):
            return True
    return False
