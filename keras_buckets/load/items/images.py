"""Images as a dataset of single items."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets import files
from keras_buckets.errors import InputError, counted, listing, warn
from keras_buckets.index.build import IndexLike
from keras_buckets.index.columns import find_column
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.index.targets import LabelOptions, Targets
from keras_buckets.load.job import ImageJob, SampleOptions
from keras_buckets.load.pixels.decode import Decoder
from keras_buckets.load.rows import Rows
from keras_buckets.load.spec import PixelOptions
from keras_buckets.load.verify import decode_all


class ImageDataset:
    """`dataset[i]` is `(image, label)`, the image as (height, width, channels). For `JaxDataLoader`.

    Args:
        index: A list of paths, a folder, or an index.
        transform: An albumentations pipeline, or a callable in its convention. It may change sizes.
        y_col: The label column. By default `label`, or if there is none, the name of each file's folder.
        label_mode: As in `BucketSequence`. With `None`, an item is the image alone.
        class_names: The classes in order. By default the sorted labels.
        color_mode: `"rgb"`, `"grayscale"` or `"rgba"`.
        max_side: Shrink larger images to this long side.
        verify: Decode every image once, so that truncated files are left out too. Without it only files
            with unreadable headers are. Those left out are listed in a warning.
        directory: What relative names resolve against.
        storage_options: Passed to fsspec for URLs.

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
    ) -> None:
        if label_mode == "segmentation":
            raise InputError('label_mode="segmentation" needs BucketSequence.')
        options = PixelOptions(color_mode, max_side)
        self._job = ImageJob(Decoder(options, storage_options), SampleOptions(transform))
        scan = ScanOptions("skip", storage_options=storage_options)
        table, _ = open_index(index, x_col="filename", directory=directory, options=scan)
        if verify and len(table):
            table = _readable(table, storage_options)
        if table.empty:
            raise InputError("There is no readable image in the index.")
        if y_col is None and label_mode is not None:
            y_col = "label"
            if find_column(table, y_col) is None:
                table[y_col] = [name.partition("::")[0].replace("\\", "/").split("/")[-2] for name in table["filename"]]
        self.table = table
        self._targets = Targets(table, LabelOptions(y_col, label_mode=label_mode, class_names=class_names))
        self.class_names = self._targets.class_names
        self._sources = Rows(table, "filename", options.max_side)

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, row: int) -> Any:
        """One item, augmented as with seed 0 in epoch 0. A loader supplies its own seed and epoch."""
        rows = np.array([range(len(self))[operator.index(row)]])
        return self._job.items(self._sources.take(rows), self._targets.take(rows), 0, 0)[0]


def _readable(table: pd.DataFrame, storage_options: files.StorageOptions) -> pd.DataFrame:
    sources = Rows(table, "filename", None)
    verdicts = decode_all(sources, workers=None, storage_options=storage_options)
    faults = [message for kind, message in verdicts if kind != "ok"]
    if faults:
        warn(f"Left out {counted(len(faults), 'image')} that cannot be read:{listing(faults)}")
    kept: pd.DataFrame = table[np.array([kind == "ok" for kind, _ in verdicts])[sources.images]]
    return kept.reset_index(drop=True)
