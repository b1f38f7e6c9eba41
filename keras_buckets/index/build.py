"""Making an index from a folder, a table or a list of paths."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets import files
from keras_buckets.checks import whole_number
from keras_buckets.errors import InputError, counted, listing, warn
from keras_buckets.formats.header import NotAnImageError, RawPhotoError
from keras_buckets.index import columns
from keras_buckets.index.annotations.attach import annotated_table
from keras_buckets.index.classes import check_labels
from keras_buckets.index.measure import is_index, measure
from keras_buckets.index.scan import DEFAULT_DPI, Scanned, ScanOptions, scan
from keras_buckets.index.tables import TABLE_SUFFIXES, read_table
from keras_buckets.index.walk import IMAGE_SUFFIXES, is_companion, walk
from keras_buckets.sources import source_for

IndexLike = files.PathLike | pd.DataFrame | Iterable[files.PathLike]


def build_index(
    source: IndexLike,
    *,
    labels: files.PathLike | pd.DataFrame | None = None,
    batch_size: int | None = 32,
    directory: files.PathLike | None = None,
    x_col: str = "filename",
    page_col: str | None = None,
    on_error: str = "raise",
    exif: str = "apply",
    dpi: float = DEFAULT_DPI,
    workers: int | None = None,
    storage_options: files.StorageOptions = None,
    annotations: files.PathLike | pd.DataFrame | None = None,
    text_cols: Sequence[str] = (),
) -> pd.DataFrame:
    """Read the size of every image from its header, and group the images into batches of one size.

    Args:
        source: A folder, a DataFrame or table file with a column of file names, or a list of paths.
        labels: For a folder, a table file or DataFrame that lists the images to use. `"inferred"` takes the
            column `label` from class sub-folders. `None` adds no label.
        batch_size: The most rows that share a `batch_idx`.
        directory: What relative names resolve against.
        x_col: The table's column of file names. In the index it is `filename`.
        page_col: The table's column of page numbers, from 0, if its labels are per page.
        on_error: `"skip"` leaves out unreadable files, with a warning that lists them.
        exif: `"ignore"` takes images as they are stored, whatever their orientation tag says.
        dpi: The resolution of PDF pages.
        workers: Threads that read headers. By default many, as soon as the storage proves slow.
        storage_options: Passed to fsspec for URLs.
        annotations: For a folder, its images' boxes: a COCO file, a folder of Pascal VOC or YOLO files, YOLO's
            `data.yaml`, or a table with a row for each box. They become the columns `boxes`, `label` and, if there are
            any, `keypoints`.
        text_cols: Columns that are kept as they are written, such as transcripts, in which `007` is not a number.

    Returns:
        A new DataFrame with absolute names, one row for each page, in the order given.
    """
    options = ScanOptions(on_error, exif, dpi, workers, storage_options)
    return build(
        source,
        labels,
        options,
        batch_size=batch_size,
        directory=directory,
        x_col=x_col,
        page_col=page_col,
        annotations=annotations,
        text_cols=text_cols,
    )


def build(
    source: IndexLike,
    labels: files.PathLike | pd.DataFrame | None,
    options: ScanOptions,
    *,
    batch_size: int | None,
    directory: files.PathLike | None = None,
    x_col: str = "filename",
    page_col: str | None = None,
    annotations: files.PathLike | pd.DataFrame | None = None,
    text_cols: Sequence[str] = (),
    known: Mapping[str, Scanned] | None = None,
) -> pd.DataFrame:
    """`build_index`, which need not open the `known` files unless they have changed."""
    if batch_size is not None:
        whole_number("batch_size", batch_size)
    storage = options.storage_options
    inferred = isinstance(labels, str) and labels == "inferred"
    sheet = None if inferred else labels
    folder = None
    path = files.absolute(source) if isinstance(source, str | os.PathLike) else None
    if path is not None and source_for(path, storage).is_folder(path):
        folder = path
    elif sheet is not None:
        raise InputError(
            f"A label table goes with a folder of images, but {source if isinstance(source, str) else 'source'} "
            "is not a folder. To index the files that a table lists, pass that table as the source."
        )

    text_cols = columns.column_names("text_cols", text_cols)
    if annotations is not None:
        if folder is None or labels is not None or page_col is not None or text_cols:
            raise InputError("annotations go with a folder of images, and without labels, page_col or text_cols.")
        return finish(annotated_table(folder, annotations, options, x_col=x_col, known=known), batch_size)

    scanned = None
    if folder is not None and sheet is None:
        scanned = _images_in(folder, options, known or {})
        table = pd.DataFrame({"filename": pd.Series(list(scanned), dtype=object)})
    else:
        table = _listed(source if sheet is None else sheet, x_col, directory, folder, storage, text_cols)
    if table.empty:
        raise InputError(f"There is no image in {folder or 'the source'}.")
    for column in text_cols:
        columns.require_column(table, column, "text_cols")
    if inferred:
        _infer_labels(table, folder)
    if page_col is not None:
        page_col = columns.require_column(table, page_col, "page_col")
    if "batch_idx" in table.columns and not is_index(table) and batch_size is not None:
        raise columns.reserved_error("batch_idx", "this table is not an index")
    listed = table["filename"].tolist()
    table = measure(table, "filename", options, page_col=page_col, known=known, scanned=scanned)
    if scanned is None:
        check_labels(table, text_cols=text_cols)
    if folder is not None and sheet is not None:
        _report_unlisted(folder, {*listed, *table["filename"]}, storage)
    return finish(table, batch_size)


def finish(table: pd.DataFrame, batch_size: int | None) -> pd.DataFrame:
    """Number the rows and batches of a measured table, and put the index's columns last."""
    table = columns.assign_batches(table.reset_index(drop=True), batch_size=batch_size)
    ours = [column for column in columns.RESERVED if column in table.columns]
    return table[[column for column in table.columns if column not in ours] + ours]


def _images_in(folder: str, options: ScanOptions, known: Mapping[str, Scanned]) -> dict[str, Scanned | Exception]:
    before, after = files.affixes(folder)
    names = [before + name + after for name in walk(folder, options.storage_options)]
    images, strangers = {}, []
    for name, result in zip(names, scan(names, options, known), strict=True):
        if not isinstance(result, NotAnImageError) or files.suffix(name) in IMAGE_SUFFIXES:
            images[name] = result
        elif not is_companion(name):
            strangers.append(f"{name}: {result}" if isinstance(result, RawPhotoError) else name)
    if strangers:
        warn(f"Passed over {counted(len(strangers), 'file')} of no known image format:{listing(strangers)}")
    return images


def _listed(
    source: IndexLike,
    x_col: str,
    directory: files.PathLike | None,
    folder: str | None,
    storage: files.StorageOptions,
    text_cols: Sequence[str],
) -> pd.DataFrame:
    """The user's table or list, as a new table with absolute names in `filename`."""
    base = os.getcwd()
    if isinstance(source, pd.DataFrame):
        table = source.reset_index(drop=source.index.name is None or source.index.name in source.columns)
    elif not isinstance(source, str | os.PathLike):
        table = pd.DataFrame({x_col: pd.Series(list(source), dtype=object)})
    elif files.suffix(path := files.absolute(source)) in TABLE_SUFFIXES or folder is not None:
        table, base = read_table(path, x_col=x_col, storage_options=storage, text_cols=text_cols), files.parent(path)
    elif files.is_url(path) or os.path.exists(path):
        table = pd.DataFrame({x_col: [path]})
    else:
        raise InputError(f"There is no folder or file {path}.")
    column = columns.require_column(table, x_col, "x_col")
    if column != "filename" and "filename" in table.columns:
        raise columns.reserved_error("filename", f"the names are to come from {column!r}")
    if directory is not None:
        base = files.absolute(directory)
    elif folder is not None and not _lie_in(folder, columns.absolute_names(table.head(20), column, base)):
        base = folder
    table[column] = columns.text_column(columns.absolute_names(table, column, base), table)
    return table.rename(columns={column: "filename"})


def _lie_in(folder: str, names: list[str]) -> bool:
    """Whether names, as resolved against their own table's place, already lead to files in `folder`."""
    before, _ = files.affixes(folder)
    names = [name.replace("\\", "/") if os.sep == "/" else name for name in names]
    return any(name.startswith(before) and (files.is_url(name) or os.path.exists(name)) for name in names)


def _infer_labels(table: pd.DataFrame, folder: str | None) -> None:
    """Under a folder the class is the first sub-folder, as in Keras; in a list, the file's own folder."""
    if "label" in table.columns:
        raise InputError("The table has a column 'label' already. Leave out labels=\"inferred\", or rename it.")
    before = files.affixes(folder)[0] if folder else ""
    labels: list[Any] = []
    for name in table["filename"]:
        parts = name[len(before) :].partition("::")[0].replace(os.sep, "/").split("/")
        labels.append(None if len(parts) < 2 else parts[0] if folder else parts[-2])
    loose = table["filename"].to_numpy()[np.array([label is None for label in labels])].tolist()
    if loose:
        raise InputError(
            f'labels="inferred" needs a sub-folder for each class, but these images are in none:{listing(loose)}'
        )
    table["label"] = columns.text_column(labels, table)


def _report_unlisted(folder: str, listed: set[str], storage: files.StorageOptions) -> None:
    before, after = files.affixes(folder)
    names = (before + name + after for name in walk(folder, storage))
    unlisted = [
        name
        for name in names
        if name not in listed and files.suffix(name) in IMAGE_SUFFIXES and files.join(folder, name) not in listed
    ]
    if unlisted:
        warn(f"Left out {counted(len(unlisted), 'image')} that the label table does not list:{listing(unlisted)}")
