"""Making an index from a folder, a table, containers, or a list of paths or images."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from keras_buckets import files
from keras_buckets.arrays import object_column
from keras_buckets.errors import InputError, column_names, counted, listing, warn, whole_number
from keras_buckets.formats.base import NotAnImageError, RawPhotoError
from keras_buckets.formats.registry import IMAGE_SUFFIXES, file_parts, is_image
from keras_buckets.index import columns
from keras_buckets.index.annotations.attach import annotated_table, without_collecting
from keras_buckets.index.annotations.objects import with_stated_objects
from keras_buckets.index.annotations.outlines import with_annotations_restored
from keras_buckets.index.classes import check_labels, with_captions, with_inferred_labels
from keras_buckets.index.containers.base import Container
from keras_buckets.index.containers.read import as_table, is_named_as_container, parquet_holds_images, read_containers
from keras_buckets.index.measure import is_index, measure
from keras_buckets.index.names import ImageFinder, NameFinder, in_order, is_companion, walk
from keras_buckets.index.scan import DEFAULT_DPI, Known, Scanned, ScanOptions, Scans, scan
from keras_buckets.sources import exists, storage_for
from keras_buckets.sources.base import is_hidden_or_system_file
from keras_buckets.sources.locations import is_member, location_of, member_of, warn_if_slow
from keras_buckets.tables.cells import require_column
from keras_buckets.tables.files import TABLE_SUFFIXES, read_table

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_MOST_IN_A_RANGE = 1_000_000
MOST_STRAYS = 20  # So many loose images beside containers may be previews.
# A list may hold paths, and images as bytes, PIL images or arrays.
IndexLike = files.PathLike | pd.DataFrame | Iterable[Any]


class Gathered(NamedTuple):
    """A table with `filename` and any columns of the `containers`, and what the header of each file says."""

    table: pd.DataFrame
    scanned: Scans
    containers: Collection[Container] = ()

    def finder(self, source: str, any_folder: bool) -> ImageFinder:
        """For the images in the containers. Of several containers, each counts as a folder."""

        def paths(names: Iterable[str]) -> dict[str, str]:
            return {name: folders[location_of(name).container] + member_of(name) for name in filter(is_member, names)}

        stems = {each.name: os.path.basename(files.own_path(each.name)).partition(".")[0] for each in self.containers}
        several = len(set(stems.values())) > 1
        folders = {name: f"{stem}/" * several for name, stem in stems.items()}
        sidecars = (name for each in self.containers for name in each.sidecars)
        return ImageFinder(source, paths(self.table["filename"]), paths(sidecars), any_folder)


def is_table(path: str, x_col: str | None, options: ScanOptions) -> bool:
    """Whether `path` is a table that names images, and not a glob or a Parquet file that holds them."""
    if files.suffix(path) not in TABLE_SUFFIXES:
        return False
    if files.suffix(path) != ".parquet":
        return True
    return _expanded(path, options.storage_options) is None and not parquet_holds_images(path, x_col, options)


def placed(names: list[str], folder: str) -> dict[str, str]:
    before, after = files.affixes(folder)
    return {before + name + after: name for name in names}


def from_source(source: Any, x_col: str | None, directory: Any, options: ScanOptions, known: Known) -> Gathered:
    """From one path, a glob, one image, or a list of any of those."""
    if isinstance(source, str | os.PathLike):
        name = files.absolute(source)
        if (matches := _expanded(name, options.storage_options)) is not None:
            return _with_containers(matches, scan(matches, options, known), x_col, options, named=False)
        if not files.is_url(name) and not is_member(name) and not os.path.exists(name):
            raise InputError(f"There is no folder or file {name}.")
        return _with_containers([name], scan([name], options, known), x_col, options, named=True)
    axes = len(getattr(source, "shape", ()))
    if axes in (2, 3):
        shape = tuple(source.shape)
        raise InputError(f"An array of shape {shape} may be one image or several. Pass [array] or list(array).")
    if not axes and not is_image(source) and not isinstance(source, Iterable):
        raise InputError(f"The source must be a path, a DataFrame or a list, not {type(source).__name__}.")
    is_one = not axes and is_image(source)
    items = [source] if is_one else list(source if axes or isinstance(source, list | tuple) else map(_copied, source))
    cells = pd.DataFrame({"filename": pd.Series(object_column(items), dtype=object)})
    base = os.getcwd() if directory is None else files.absolute(directory)
    names = columns.absolute_names(cells, "filename", base)
    return _with_containers(names, scan(names, options, known), x_col, options, named=True)


def _copied(item: Any) -> Any:
    """An iterator may put each image into the same object. One that cannot be copied is reported with its row."""
    with contextlib.suppress(OSError, ValueError, TypeError, RuntimeError):
        return b"".join(file_parts(item)) if not isinstance(item, str | os.PathLike) and is_image(item) else item
    return item


def _of_files(scanned: Scans, names: list[str]) -> Gathered:
    return Gathered(pd.DataFrame({"filename": pd.Series(names, dtype=object)}), scanned)


def _is_stranger(name: str, result: Scanned | Exception) -> bool:
    return isinstance(result, NotAnImageError) and files.suffix(name) not in IMAGE_SUFFIXES


def _pass_over(names: list[str], scanned: Scans) -> None:
    others = ((name, scanned[name]) for name in names if not is_companion(name))
    strangers = [f"{name}: {error}" if isinstance(error, RawPhotoError) else name for name, error in others]
    if strangers:
        warn(f"Passed over {counted(len(strangers), 'file')} of no known image format:{listing(strangers)}")


def from_folder(names: list[str], x_col: str | None, options: ScanOptions, known: Known) -> Gathered:
    """The images among a folder's files. Arrays count only if there is no other image, and containers only if they
    hold more than the loose ones, which may then be no more than strays."""
    scanned = scan(names, options, known)
    images = [name for name in names if files.suffix(name) != ".npy" and not _is_stranger(name, scanned[name])]
    if not images:
        return _with_containers(names, scanned, x_col, options, named=False)
    others = in_order(set(names).difference(images))
    _pass_over([name for name in others if not is_named_as_container(name)], scanned)
    found, passed = _of_files(scanned, images), list(filter(is_named_as_container, others))
    if passed := [name for name in passed if not is_table(name, x_col, options)]:
        stored = sum(storage_for(name, options.storage_options).stat(name)[0] for name in passed)
        if len(images) <= MOST_STRAYS or stored > 10 * sum(getattr(scanned[name], "size", 0) for name in images):
            inside = _with_containers(passed, scanned, x_col, options, named=False)
            found, passed = (inside, images) if len(inside.table) > len(images) else (found, passed)
        warn(f"Passed over {counted(len(passed), 'file')}, as a folder gives images or containers:{listing(passed)}")
    return found


def _with_containers(names: list[str], scanned: Scans, x_col: Any, options: ScanOptions, *, named: bool) -> Gathered:
    """Images and containers. A file of another kind is a fault if it was `named`, and is otherwise passed over."""
    strangers = {name: None for name in names if _is_stranger(name, scanned[name]) and not is_member(name)}
    candidates = [name for name in strangers if named or is_named_as_container(name) or not is_companion(name)]
    inside, members = read_containers(candidates, x_col, options) if candidates else ({}, {})
    if not named:
        _pass_over([name for name in strangers if name not in inside], scanned)
        names = [name for name in names if name in inside or name not in strangers]
    if not inside:
        return _of_files(scanned, names)
    rows = [row for name in names for row in (inside[name].rows if name in inside else [{"filename": name}])]
    scanned = scanned | members
    table = as_table(rows, scanned, inside.values()) if rows else _of_files({}, []).table
    return Gathered(table, scanned, list(inside.values()))


def _expanded(name: str, storage: files.StorageOptions) -> list[str] | None:
    """The files of a glob or of a range such as `{000..099}`. An existing file is neither, whatever its name."""
    if not any(mark in name for mark in "*?[{") or exists(name, storage):
        return None
    if (found := _RANGE.search(name)) is not None:
        numbers = range(int(found[1]), int(found[2]) + 1)
        if not 0 < len(numbers) <= _MOST_IN_A_RANGE:
            raise InputError(f"The range in {name} must count upwards, through at most {_MOST_IN_A_RANGE:,} files.")
        names = (f"{name[: found.start()]}{number:0{len(found[1])}}{name[found.end() :]}" for number in numbers)
        return [match for each in names for match in _expanded(each, storage) or [each]]
    fixed = re.split(r"[*?[]", files.own_path(name))[0].rfind("/") + 1
    matches = storage_for(name, storage).glob(name)
    parts = {each: files.own_path(each)[fixed:].split("/") for each in matches}
    matches = [each for each in matches if not any(map(is_hidden_or_system_file, parts[each]))]
    if not matches:
        raise InputError(f"There is no folder or file {name}, and no file matches it as a pattern.")
    return in_order(matches)


class Listed:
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
        if not described or (len(images) <= MOST_STRAYS and any(map(is_named_as_container, in_folder))):
            found = from_folder(list(placed(in_folder, folder)), inside, options, known or {})
    elif not isinstance(source, pd.DataFrame) and not (path and is_table(path, inside, options)):
        found = from_source(source, inside, directory, options, known or {})
    found = None if described and not (found and found.containers) else found
    finder = found.finder(path or "the containers", directory is not None) if found and described else None

    if annotations is not None:
        if not (folder or finder) or labels is not None or page_col is not None or text_cols:
            raise InputError("annotations go with a folder of images, and without labels, page_col or text_cols.")
        images = images or [name for name in in_folder if files.suffix(name) == ".npy"]
        loose = placed(images, folder or ""), placed(in_folder, folder or "")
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
        names, listed = finder.paths if finder else placed(images, str(folder)), {*listed, *table["filename"]}
        if unlisted := [name for name in names if name not in listed and files.join("", name) not in listed]:
            warn(f"Left out {counted(len(unlisted), 'image')} that the label table does not list:{listing(unlisted)}")
    return finish(table, batch_size)


def finish(table: pd.DataFrame, batch_size: int | None) -> pd.DataFrame:
    """Number the rows and batches of a measured table, and put the index's columns last."""
    table = columns.assign_batches(table.reset_index(drop=True), batch_size=batch_size)
    ours = [column for column in columns.RESERVED if column in table.columns]
    return table[[column for column in table.columns if column not in ours] + ours]
