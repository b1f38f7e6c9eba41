"""Making an index from a folder, a table, containers, or a list of paths or images."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from keras_buckets import files
from keras_buckets.errors import InputError, column_names, counted, listing, warn, whole_number
from keras_buckets.formats.registry import IMAGE_SUFFIXES
from keras_buckets.index import columns, gather
from keras_buckets.index.annotations.attach import annotated_table, without_collecting
from keras_buckets.index.annotations.sheet import with_stated_objects
from keras_buckets.index.classes import check_labels
from keras_buckets.index.containers.read import is_named_as_container
from keras_buckets.index.file_labels import with_captions, with_inferred_labels
from keras_buckets.index.gather import Listed
from keras_buckets.index.measure import is_index, measure
from keras_buckets.index.names import ImageFinder, walk
from keras_buckets.index.scan import DEFAULT_DPI, Known, Scanned, ScanOptions
from keras_buckets.sources import storage_for
from keras_buckets.sources.locations import warn_if_slow
from keras_buckets.tables.columns import require_column

# A list may hold paths, and images as bytes, PIL images or arrays.
IndexLike = files.PathLike | pd.DataFrame | Iterable[Any]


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
    encoding: str | None = None,
    bounding_box_format: str | None = None,
) -> pd.DataFrame:
    """Read the size of every image from its header, and return the index.

    The index is a new DataFrame with absolute file names. It has a row for each image or page, in the order given.

    Args:
        source: The images. Give a folder, a glob, or a DataFrame or table file with a column of file names. You can
            also give a Parquet, tar, zip or TFRecord file that holds images, or a list of paths, bytes, PIL images and
            arrays.
        labels: For a folder or an archive, a table file or DataFrame that lists the images to use with their labels.
            `"inferred"` takes the column `label` from the names of sub-folders. `"captions"` takes the column `text`
            from the `.gt.txt` or `.txt` file beside each image.
        batch_size: The most rows that share a `batch_idx`.
        directory: The folder in which relative file names are looked up. With `annotations`, it confirms that the
            images are right although the annotations state another folder.
        x_col: The table's column of file names. For a container, it is the column, feature or ending that holds the
            images. In the index this column is always called `filename`.
        page_col: The table's column of page numbers, counted from 0, if each page has its own label.
        on_error: With `"skip"`, unreadable files are left out, and a warning lists them. By default they are an error.
        exif: With `"ignore"`, images are taken as they are stored, whatever their orientation or resolution.
        dpi: The resolution at which PDF pages are read.
        workers: The number of threads that read headers. By default many are started if the storage proves slow.
        storage_options: The settings that fsspec needs to open URLs.
        annotations: The objects in a folder or an archive. Give a COCO or CVAT file, a folder of Pascal VOC, LabelMe or
            YOLO files, YOLO's `data.yaml`, or a table of boxes. They become the columns `boxes` and `label`, and
            `keypoints`, `outlines` and `crowds` if there are any.
        text_cols: Columns that are kept exactly as they are written, such as transcripts, in which `007` is not a
            number.
        encoding: The encoding of tables, annotations and captions, such as `"cp1250"`. By default it is detected.
        bounding_box_format: How the annotations write a box, under the names that Keras has, such as `"xyxy"` or
            `"rel_center_xywh"`. By default it is the usual way of their format.
    """
    options = ScanOptions(on_error, exif, dpi, workers, storage_options, encoding, bounding_box_format)
    named: dict[str, Any] = {"x_col": x_col, "page_col": page_col, "text_cols": text_cols}
    table = build(source, labels, options, batch_size=batch_size, directory=directory, annotations=annotations, **named)
    warn_if_slow(table["filename"].to_numpy(object))
    return table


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
    known: Known | None = None,
) -> pd.DataFrame:
    """`build_index`, which need not open the `known` files unless they have changed."""
    if batch_size is not None:
        whole_number("batch_size", batch_size)
    storage, text_cols = options.storage_options, column_names("text_cols", text_cols)
    rule = labels if isinstance(labels, str) and labels in ("inferred", "captions") else None
    sheet = None if rule else labels
    described = sheet is not None or annotations is not None
    path = files.absolute(source) if isinstance(source, str | os.PathLike) else None
    folder = path if path is not None and storage_for(path, storage).is_folder(path) else None
    in_folder = [] if folder is None else walk(folder, storage)
    images = [name for name in in_folder if described and files.suffix(name) in IMAGE_SUFFIXES]
    inside = None if x_col == "filename" or described else x_col  # With labels, x_col is their column.

    found = None
    if folder is not None:
        if not described or (len(images) <= gather.MOST_STRAYS and any(map(is_named_as_container, in_folder))):
            found = gather.from_folder(list(gather.placed(in_folder, folder)), inside, options, known or {})
    elif not isinstance(source, pd.DataFrame) and not (path and gather.is_table(path, inside, options)):
        found = gather.from_source(source, inside, directory, options, known or {})
    found = None if described and not (found and found.containers) else found
    finder = found.finder(path or "the containers", directory is not None) if found and described else None

    if annotations is not None:
        if not (folder or finder) or labels is not None or page_col is not None or text_cols:
            raise InputError("annotations go with a folder of images, and without labels, page_col or text_cols.")
        images = images or [name for name in in_folder if files.suffix(name) == ".npy"]
        loose = gather.placed(images, folder or ""), gather.placed(in_folder, folder or "")
        finder = finder or ImageFinder(str(folder), *loose, directory is not None)
        known = {name: x for name, x in found.scanned.items() if isinstance(x, Scanned)} if found else known
        with without_collecting(not files.is_url(finder.folder)):  # Remote files leave their buffers in cycles.
            return finish(annotated_table(finder, annotations, options, x_col, known or {}), batch_size)
    if sheet is not None and not (folder or finder):
        problem = f"A label table goes with a folder of images, but {path or 'the source'} is not a folder."
        raise InputError(f"{problem} To index the files that a table lists, pass that table as the source.")

    if found is None:
        table = Listed(source if sheet is None else sheet, x_col, options, text_cols).of_files(directory, folder)
    elif finder is not None and sheet is not None:
        table = Listed(sheet, x_col, options, text_cols).of_members(finder, found.scanned)
    else:
        table = found.table
    if table.empty:
        raise InputError(f"There is no image in {path or 'the source'}.")
    for column in text_cols:
        if rule != "captions" or column != "text":
            require_column(table, column, "text_cols")
    if page_col is not None:
        page_col = require_column(table, page_col, "page_col")
    if "batch_idx" in table.columns and not is_index(table) and batch_size is not None:
        raise columns.reserved_error("batch_idx", "this table is not an index")

    listed = set(table["filename"].tolist())
    table = measure(table, "filename", options, page_col=page_col, known=known, scanned=found and found.scanned)
    table = with_stated_objects(table, "filename", options)
    if rule is not None and not table.empty:
        table = with_captions(table, options) if rule == "captions" else with_inferred_labels(table, folder)
    if found is None or sheet is not None or not (folder or found.containers):
        check_labels(table, text_cols=[*text_cols, *(["text"] if rule == "captions" else [])])
    if sheet is not None:
        names, listed = finder.paths if finder else gather.placed(images, str(folder)), {*listed, *table["filename"]}
        if unlisted := [name for name in names if name not in listed and files.join("", name) not in listed]:
            warn(f"Left out {counted(len(unlisted), 'image')} that the label table does not list:{listing(unlisted)}")
    return finish(table, batch_size)


def finish(table: pd.DataFrame, batch_size: int | None) -> pd.DataFrame:
    """Number the rows and batches of a measured table, and put the index's columns last."""
    table = columns.assign_batches(table.reset_index(drop=True), batch_size=batch_size)
    ours = [column for column in columns.RESERVED if column in table.columns]
    return table[[column for column in table.columns if column not in ours] + ours]
