"""Writing an index, opening one from whatever the user has, and bringing it up to date."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from keras_buckets import files
from keras_buckets.errors import InputError, column_names, without_passwords
from keras_buckets.index import columns
from keras_buckets.index.annotations.objects import with_stated_objects
from keras_buckets.index.annotations.outlines import with_annotations_restored
from keras_buckets.index.build import IndexLike, build, finish, is_table
from keras_buckets.index.classes import check_labels
from keras_buckets.index.measure import is_index, measure
from keras_buckets.index.scan import COLUMNS, DEFAULTS, MIXED, Scanned, ScanOptions, reading_of
from keras_buckets.sources.locations import is_member, location_of
from keras_buckets.tables.cells import from_column, require_column
from keras_buckets.tables.files import read_table, write_table


def write_index(table: pd.DataFrame, path: files.PathLike, *, storage_options: files.StorageOptions = None) -> None:
    """Write an index to a file, which appears only once it is whole.

    File names are stored relative to the index, so you can move a data set together with its index.

    Args:
        table: The index.
        path: The file to write. Its ending chooses the format: `.pkl`, `.parquet`, `.csv`, `.json` or `.jsonl`.
        storage_options: The settings that fsspec needs to open URLs.
    """
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"write_index takes the table first, then the path; got {type(table).__name__} first.")
    name = files.absolute(path)
    column = require_column(table, "filename", "x_col")
    stored = table.reset_index(drop=True)
    columns.make_names_absolute(stored, column, os.getcwd())
    for each in (column, *columns.file_columns(stored, column, os.getcwd())):
        stored[each] = columns.text_column(_relative(stored[each].tolist(), _folder_of(name)), stored)
    write_table(stored, name, storage_options=storage_options)


def _folder_of(name: str) -> str:
    """Return the folder that an index's names are relative to. For a link, that is the folder of its target."""
    return files.parent(os.path.realpath(name) if os.path.islink(name) else name)


def _relative(names: list[Any], folder: str) -> list[Any]:
    before, after = files.affixes(folder)
    folders: dict[str, str] = {}

    def relative(name: Any) -> Any:
        if not isinstance(name, str) or not name:
            return name
        if name.startswith(files.HELD):
            problem = "The table lists images that are held in memory, which an index cannot name for another program."
            raise InputError(f"{problem} Save them as files, or keep them with the table by table.to_pickle.")
        if name.startswith(before) and name.endswith(after) and not files.is_url(name[len(before) :]):
            return name[len(before) : len(name) - len(after)].replace(os.sep, "/")
        if files.is_url(name) or files.is_url(folder):
            return name
        container = location_of(name).container if is_member(name) else name
        head = os.path.dirname(container)
        tail = name[len(head) :].lstrip(os.sep).replace(os.sep, "/")
        if head not in folders:
            try:
                folders[head] = os.path.relpath(head, folder).replace(os.sep, "/")
            except ValueError:  # On Windows, a file on another drive has no relative name.
                folders[head] = head
        return f"{folders[head]}/{tail}"

    return [relative(name) for name in names]


def read_index(
    path: files.PathLike,
    *,
    directory: files.PathLike | None = None,
    trust_pickle: bool = False,
    storage_options: files.StorageOptions = None,
    text_cols: Sequence[str] = (),
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read an index from a file, and return it with absolute file names. Further options are as in `build_index`.

    Args:
        path: A file that `write_index` wrote, or any table with a column `filename`. If the table lacks the sizes, they
            are read from the images.
        directory: The folder in which relative file names are looked up. By default it is the table's own folder.
        trust_pickle: Whether a pickle may hold other types than those of pandas, NumPy and pyarrow. Such a file can run
            any code.
    """
    name = files.absolute(path)
    text_cols = column_names("text_cols", text_cols)
    options = ScanOptions(storage_options=storage_options, encoding=encoding)
    if files.suffix(name) == ".parquet" and not is_table(name, None, options):
        return build(name, None, options, batch_size=None, text_cols=text_cols)
    table = read_table(name, "filename", storage_options, encoding, text_cols, trusted=trust_pickle)
    for column in text_cols:
        require_column(table, column, "text_cols")
    folder = _folder_of(name) if directory is None else files.absolute(directory)
    table = _complete(table, "filename", folder, options, text_cols, sheet=True)
    return table if columns.stored_batches(table) is not None else finish(table, None)


def open_index(
    source: IndexLike, *, x_col: Any, directory: Any, options: ScanOptions, text_cols: Collection[Any] = ()
) -> tuple[pd.DataFrame, str]:
    """An index from anything that `build_index` takes, and the folder that relative names resolve against."""
    base, inside = os.getcwd(), None if x_col == "filename" else x_col
    if isinstance(source, pd.DataFrame):
        table = from_column(source).copy()
    elif isinstance(source, str | os.PathLike) and is_table(name := files.absolute(source), inside, options):
        table = read_table(name, x_col, options.storage_options, None, text_cols)
        base = _folder_of(name)
    else:
        table = build(source, None, options, batch_size=None, directory=directory, x_col=x_col)
        return table.rename(columns={"filename": x_col}), base
    base = base if directory is None else files.absolute(directory)
    return _complete(table, x_col, base, options, text_cols, sheet=not isinstance(source, pd.DataFrame)), base


def _complete(
    table: pd.DataFrame, x_col: Any, folder: str, options: ScanOptions, text_cols: Collection[Any], *, sheet: bool
) -> pd.DataFrame:
    table = with_annotations_restored(table) if sheet else table
    table = table.rename(columns={require_column(table, x_col, "x_col"): x_col})
    columns.make_names_absolute(table, x_col, folder)
    # A column `orientation` that this package did not write may be the user's label, so it is compared with the
    # headers.
    doubtful = "orientation" in table.columns and "file_size" not in table.columns
    if not is_index(table) or table["width"].isna().any() or (doubtful and (table["orientation"] != 1).any()):
        was_index, labels = is_index(table), table.index
        recorded = {name: value for name, value in reading_of(table, x_col).items() if was_index and value != MIXED}
        table = measure(table, x_col, replace(options, **recorded))
        table = table if was_index else with_stated_objects(table, x_col, options)
        if sheet and not was_index:
            check_labels(table, x_col, text_cols)
        table = finish(table, None)
        if not sheet and len(table) == len(labels):
            table.index = labels
    return table.reset_index(drop=True) if sheet else table


def update_index(old: pd.DataFrame, source: IndexLike, options: ScanOptions, **how: Any) -> tuple[pd.DataFrame, Any]:
    """The index of `source` as it is now, and the files that are new, changed or vanished since `old`."""
    same_reading = DEFAULTS | reading_of(old) == {"exif": options.exif, "dpi": options.dpi}
    known, before = _known(old) if same_reading else {}, _stamps(old)
    options = replace(
        options,
        ignore_error=lambda name, error: isinstance(error, FileNotFoundError) and without_passwords(name) in before,
    )
    how["batch_size"] = columns.stored_batch_size(old) if how["batch_size"] is None else how["batch_size"]
    table = build(source, options=options, known=known, **how)
    if table.empty:
        raise InputError("Every file of the index has vanished. If that is right, write a new index without --update.")
    lost = [column for column in old.columns if column not in (*table.columns, "page", *COLUMNS.values())]
    if lost:
        way_out = "Give the labels that the index was made with, or write a new index without --update."
        raise InputError(f"Updating would lose the columns {', '.join(map(repr, lost))}. {way_out}")
    now, sizes_before, sizes_now = _stamps(table), _first_sizes(old), _first_sizes(table)
    new, vanished = [name for name in now if name not in before], [name for name in before if name not in now]
    kept = (name for name in now if name in before)
    changed = [name for name in kept if (before[name], sizes_before[name]) != (now[name], sizes_now[name])]
    return table, {"new": new, "changed": changed, "vanished": vanished}


def _stamps(table: pd.DataFrame) -> dict[str, tuple[int, float]]:
    times = table["file_mtime"].fillna(-1).tolist() if "file_mtime" in table.columns else [-1.0] * len(table)
    stamps = zip(columns.integers(table, "file_size").tolist(), times, strict=True)
    return dict(zip(map(without_passwords, table["filename"]), stamps, strict=True))


def _first_sizes(table: pd.DataFrame) -> dict[str, str]:
    """The size of each file's first row, which changes if the file is read in another way."""
    return dict(zip(map(without_passwords, table["filename"][::-1]), table["wxh"][::-1], strict=True))


def _known(old: pd.DataFrame) -> dict[str, Scanned]:
    """The files that the index describes in full. It may lack pages of a TIFF or PDF, so those are read again."""
    if "turn" in old.columns or "orientation" not in old.columns:
        return {}
    stamps = _stamps(old)
    pages = zip(*(columns.integers(old, name).tolist() for name in ("height", "width", "orientation")), strict=True)
    single = (".png", ".jpg", ".jpeg")
    return {
        name: Scanned(name, *stamps[without_passwords(name)], (page,))
        for name, page in zip(old["filename"], pages, strict=True)
        if page[2] and ("page" not in old.columns or files.suffix(name) in single)
    }
