"""Images as a dataset of single items."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets import files
from keras_buckets.arrays import IntArray
from keras_buckets.errors import ImageError, InputError
from keras_buckets.fields.collection import SINGLE, Fields
from keras_buckets.fields.columns import Columns
from keras_buckets.index.build import IndexLike
from keras_buckets.index.columns import RESERVED
from keras_buckets.index.file_labels import with_inferred_labels
from keras_buckets.index.measure import report_unreadable
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.load.items.job import Draw, Draws, ImageFetcher, loader_is_reading
from keras_buckets.options import Options
from keras_buckets.rows import Rows
from keras_buckets.sources.locations import warn_if_slow
from keras_buckets.store.writer import decode_all


class ImageDataset:
    """The images of an index one at a time, for `JaxDataLoader` and PyTorch's `DataLoader`.

    `dataset[i]` is `(image, label)`, and the image has the shape (height, width, channels).
    Further options are as in `BucketSequence`.

    Args:
        index: An index, a folder, or a list of paths.
        transform: An albumentations pipeline, or a callable that is called in the same way. It may change the sizes.
        y_col: The column of labels. The default is `label`. If the table has no column of your own, each file's
            folder is its class.
        label_mode: The kind of target, as in `BucketSequence`. With `None`, an item is the image alone.
        color_mode: `"grayscale"`, `"rgb"` or `"rgba"`.
        verify: Whether every image is decoded once at the start, to find damaged pixels before training does.
        on_error: With `"skip"`, unreadable files are left out, and a warning lists them. By default they are an error.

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
        on_error: str = "raise",
        directory: files.PathLike | None = None,
        storage_options: files.StorageOptions = None,
        interpolation: str | None = None,
    ) -> None:
        options = Options.from_keywords(color_mode=color_mode, max_side=max_side, interpolation=interpolation)
        scan = ScanOptions(on_error, storage_options=storage_options)
        table, folder = open_index(index, x_col="filename", directory=directory, options=scan)
        self._listed = len(table)
        if verify and self._listed:
            table = table[_readable(table, scan)].reset_index(drop=True)
        if table.empty:
            raise InputError("There is no readable image in the index.")
        if y_col is None and label_mode is not None:
            y_col = "label"
            if set(table.columns) <= {"filename", *RESERVED}:
                table = with_inferred_labels(table, None, way_out="\nPass y_col=, or label_mode=None.")
        rows = Rows(table, pixels=options.pixels)
        options = replace(options, pixels=rows.survey(storage_options).options(options.pixels))
        options = options.override(y_col=y_col, label_mode=label_mode, class_names=class_names)
        options = options.override(transform=transform, storage_options=storage_options)
        fields = Fields(options, Columns(table, folder, storage_options=storage_options))
        if len(fields.in_workers) > 1:
            raise InputError(f"label_mode={label_mode!r} needs BucketSequence or BucketLoader.")
        fields.refuse_faults()
        warn_if_slow(rows.names)
        self.table, self.class_names = table, fields.class_names
        self._rows, self._targets, self._draws = rows, fields.targets, Draws()
        self._fetcher = ImageFetcher(fields.in_workers, options)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Any:
        """One item. Its augmentation is new for each epoch of the loader, or else for each read."""
        if isinstance(row, Draw) and row.table_length == self._listed != len(self._rows):
            raise ImageError("The sampler counts files that the dataset left out. Use BucketBatchSampler(dataset).")
        rows = np.array([range(len(self._rows))[operator.index(row)]])
        seed, (epoch, _, repeat) = self._draws.draw_for(row, rows.item())
        return self._fetcher.items(*self._task(rows, wide=not loader_is_reading()), seed, epoch, repeat)[0]

    def _task(self, rows: IntArray, *, wide: bool = False) -> tuple[Any, Any]:
        """The images and labels for the fetcher. PyTorch's losses take class numbers only if they are `wide`."""
        labels = {name: field.take(rows) for name, field in self._targets.items()}
        numbered = [name for name, field in self._targets.items() if field.holds_class_numbers]
        labels |= {name: y.astype(np.int64) for name, y in labels.items() if wide and name in numbered}
        return self._rows.take(rows), labels.get(SINGLE, labels or None)


def _readable(table: pd.DataFrame, options: ScanOptions) -> Any:
    rows = Rows(table)
    verdicts = decode_all(rows, workers=None, storage_options=options.storage_options)
    report_unreadable([message for kind, message in verdicts if kind != "ok"], len(verdicts), options)
    return np.array([kind == "ok" for kind, _ in verdicts])[rows.images]
