"""`TrainingDataGenerator`, a sequence with the defaults for detecting the rotation of scanned pages."""

from typing import Any

import pandas as pd

from keras_buckets.feed.base import open_table
from keras_buckets.feed.keras.buckets import BucketSequence
from keras_buckets.index.build import IndexLike
from keras_buckets.index.classes import class_key
from keras_buckets.index.derive import ANGLES
from keras_buckets.options import Options
from keras_buckets.tables.columns import find_column

_PRESET = {"y_col": "rotation", "color_mode": "grayscale", "rescale": 1 / 255, "shuffle": False, "max_shapes": None}


class TrainingDataGenerator(BucketSequence):
    """A `BucketSequence` whose defaults suit the detection of rotated pages.

    It gives grey float32 images in [0, 1], labelled by the column `rotation`. It keeps the exact sizes and the index's
    `batch_idx`, and does not shuffle, since `fit` shuffles the batches. If all labels are among 0, 90, 180 and 270,
    those four are the classes, so two generators agree even if one lacks an angle.

    Args:
        index: An index file or DataFrame, or anything else that `build_index` takes.
        options: Any option of `BucketSequence`.

    Attributes:
        data_map: The index.
        batch_size: The most images in a batch.
    """

    def __init__(self, index: IndexLike, **options: Any) -> None:
        depth = {"rescale": 1 / 65535} if options.get("dtype") == "uint16" else {}
        super().__init__(index, **{**_PRESET, **depth, **options})

    def _start_with_table(self, table: pd.DataFrame, folder: str, options: Options, *, epoch: int) -> None:
        super()._start_with_table(table, folder, options, epoch=epoch)
        self.data_map: pd.DataFrame = self._bucket_loader.table.copy()
        self.batch_size: int | None = self._plan.batch_size

    def _options_for(self, table: pd.DataFrame) -> Options:
        options = super()._options_for(table)
        fields = options.fields
        column = find_column(table, fields.y_col) if isinstance(fields.y_col, str) else None
        inferred = fields.class_names is None and fields.label_mode in ("int", "categorical")
        if inferred and column is not None and set(map(class_key, table[column].unique())) <= set(ANGLES):
            return options.override(class_names=list(ANGLES))
        return options

    @property
    def total_batches(self) -> int:
        """The number of batches in an epoch, which `len()` gives too."""
        return len(self)

    def preprocess_metadata_map(self) -> None:
        """Plan the batches again, after you have changed `data_map` or `batch_size`."""
        before, options = self._bucket_loader, self._options.override(batch_size=self.batch_size)
        table, folder = open_table(self.data_map, options.override(directory=before.folder))
        self._start_with_table(table, folder, options, epoch=self._cursor.epoch)
        before.close()
