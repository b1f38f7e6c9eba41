"""Images as a dataset of single items."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets import files
from keras_buckets.arrays import IntArray
from keras_buckets.errors import ImageError, InputError, counted, listing, warn
from keras_buckets.fields.base import Field
from keras_buckets.fields.collection import SINGLE, Fields
from keras_buckets.fields.columns import Columns
from keras_buckets.index.build import IndexLike
from keras_buckets.index.classes import label_column
from keras_buckets.index.file_labels import with_inferred_labels
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.load.items.draws import Draw, Draws, loader_is_reading
from keras_buckets.load.items.job import ImageFetcher
from keras_buckets.options import Options
from keras_buckets.rows import Rows
from keras_buckets.sources.locations import warn_if_slow
from keras_buckets.store.verify import decode_all
from keras_buckets.tables.columns import find_column

_WAY_OUT = "To leave it out of the batches, give the sampler the dataset itself: BucketBatchSampler(dataset)."


class ImageDataset:
    """The images of an index one at a time, for `JaxDataLoader` and PyTorch's `DataLoader`.

    `dataset[i]` is `(image, label)`, and the image has the shape (height, width, channels).

    Args:
        index: An index, a folder, or a list of paths.
        transform: An albumentations pipeline, or a callable that is called in the same way. It may change the sizes.
        y_col: The column of labels. The default is `label`. If there is no such column, each file's folder is its
            class.
        label_mode: The kind of target, as in `BucketSequence`. With `None`, an item is the image alone.
        class_names: The classes, in the order of their numbers. By default they are the sorted labels.
        color_mode: `"grayscale"`, `"rgb"` or `"rgba"`.
        max_side: Larger images are shrunk until their long side has this many pixels.
        verify: Whether every image is decoded once at the start, so that files with damaged pixels are left out. Files
            with unreadable headers are always left out. A warning lists them all.
        directory: The folder in which relative file names are looked up.
        storage_options: The settings that fsspec needs to open URLs.
        interpolation: The filter for `max_side`, as in `BucketSequence`.

    Attributes:
        table: The index of the images that were kept.
        class_names: The classes, in the order of their numbers.
    """

    def __init__(
        self,
        index: IndexLike,
        *,
        transform: Callable[..., Mapping[str, Any]] | None = None,
        y_col: Any = None,
        label_mode: str | None = "int",
        class_names: Sequence[Any] | None = None,
        color_mode: str = "rgb",
        max_side: int | None = None,
        verify: bool = True,
        directory: files.PathLike | None = None,
        storage_options: files.StorageOptions = None,
        interpolation: str | None = None,
    ) -> None:
        options = Options.from_keywords(color_mode=color_mode, max_side=max_side, interpolation=interpolation)
        scan = ScanOptions("skip", storage_options=storage_options)
        table, folder = open_index(index, x_col="filename", directory=directory, options=scan)
        listed = table["filename"].tolist()
        readable = _readable(table, storage_options) if verify and len(table) else np.ones(len(table), bool)
        if verify:
            table = table[readable].reset_index(drop=True)
        if table.empty:
            raise InputError("There is no readable image in the index.")
        if y_col is None and label_mode is not None:
            y_col = "label"
            if find_column(table, y_col) is None:
                table = _labelled_by_folder(table)
        rows = Rows(table, pixels=options.pixels)
        options = replace(options, pixels=rows.pixel_options(options.pixels, storage_options))
        options = options.override(y_col=y_col, label_mode=label_mode, class_names=class_names)
        options = options.override(transform=transform, storage_options=storage_options)
        fields = Fields(options, Columns(table, folder, storage_options=storage_options))
        if len(fields.in_workers) > 1:
            raise InputError(f"label_mode={label_mode!r} needs BucketSequence or BucketLoader.")
        fields.refuse_faults()
        warn_if_slow(rows.names)
        self.table, self.class_names = table, fields.class_names
        self._images = Images(rows, fields.targets, ImageFetcher(fields.in_workers, options), listed, readable)

    def __len__(self) -> int:
        return len(self._images.rows)

    def __getitem__(self, row: int) -> Any:
        """One item. Its augmentation is new for each epoch of the loader, or else for each read."""
        return self._images.item(row)

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        """A batch's items, for PyTorch. A sampler may count rows that this dataset has left out; they are dropped."""
        return [self[row] for row in self._images.renumbered(rows)]


def images_of(dataset: ImageDataset) -> "Images":
    """What a loader or sampler reads in place of the dataset."""
    return dataset._images


class Images:
    """The rows behind an `ImageDataset`. `listed` holds all names, including those that are not `readable`."""

    def __init__(
        self, rows: Rows, targets: dict[str, Field], fetcher: ImageFetcher, listed: list[str], readable: Any
    ) -> None:
        self.rows, self.fetcher, self._targets, self._draws = rows, fetcher, targets, Draws()
        self._left_out = {row: listed[row] for row in np.flatnonzero(~readable).tolist()}
        self._new_numbers = np.cumsum(readable) - 1

    def task(self, rows: IntArray, seed: int, epoch: int) -> tuple[Any, ...]:
        """The arguments of `fetcher.items`."""
        return self.rows.take(rows), self._labels(rows), seed, epoch

    def _labels(self, rows: IntArray, *, wide: bool = False) -> Any:
        labels = {
            name: field.take(rows).astype(np.int64) if wide and field.holds_class_numbers else field.take(rows)
            for name, field in self._targets.items()
        }
        return labels.get(SINGLE, labels or None)

    def item(self, key: int) -> Any:
        if self._counts_left_out(key):
            names = listing(list(self._left_out.values()))
            raise ImageError(f"The sampler counts a file that the dataset cannot read:{names}\n{_WAY_OUT}")
        rows = np.array([range(len(self.rows))[operator.index(key)]])
        seed, (epoch, _, repeat) = self._draws.draw_for(key, rows.item())
        labels = self._labels(rows, wide=not loader_is_reading())  # PyTorch's losses take class numbers only as int64.
        return self.fetcher.items(self.rows.take(rows), labels, seed, epoch, repeat)[0]

    def renumbered(self, keys: Sequence[Any]) -> Sequence[int]:
        """A sampler's rows as this dataset numbers them."""
        if not len(keys) or not self._counts_left_out(keys[0]):
            return keys
        kept = [key for key in keys if key not in self._left_out]
        if not kept:
            names = listing([self._left_out[key] for key in keys])
            raise ImageError(f"The sampler made a batch of nothing but what cannot be read:{names}\n{_WAY_OUT}")
        return [Draw(self._new_numbers[key], key.seed, key.epoch, key.repeat, len(self.rows)) for key in kept]

    def _counts_left_out(self, key: Any) -> bool:
        return bool(self._left_out) and isinstance(key, Draw) and key.table_length == len(self._new_numbers)


def _labelled_by_folder(table: pd.DataFrame) -> pd.DataFrame:
    if (column := label_column(table)) is not None:
        warn(
            f"The table has no column 'label', so each image's folder is taken for its class. "
            f"If the column {column!r} holds the labels, pass y_col={column!r}."
        )
    return with_inferred_labels(table, None, way_out="\nPass y_col=, or label_mode=None.")


def _readable(table: pd.DataFrame, storage_options: files.StorageOptions) -> Any:
    """Whether each row's image can be decoded."""
    rows = Rows(table)
    verdicts = decode_all(rows, workers=None, storage_options=storage_options)
    faults = [message for kind, message in verdicts if kind != "ok"]
    if faults:
        warn(f"Left out {counted(len(faults), 'image')} that cannot be read:{listing(faults)}")
    return np.array([kind == "ok" for kind, _ in verdicts])[rows.images]
