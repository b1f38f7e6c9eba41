"""The short way in, for detecting the rotation of scanned pages."""

from typing import Any

import pandas as pd

from keras_buckets.feed.face import open_table
from keras_buckets.feed.keras.buckets import BucketSequence
from keras_buckets.index.build import IndexLike
from keras_buckets.index.classes import class_key
from keras_buckets.index.columns import find_column
from keras_buckets.index.derive import ANGLES
from keras_buckets.load.options import Options

_PRESET = {"y_col": "rotation", "color_mode": "grayscale", "rescale": 1 / 255, "shuffle": False}


class TrainingDataGenerator(BucketSequence):
    """A `BucketSequence` of grayscale float32 in [0, 1], labelled by `rotation`, unshuffled (`fit` shuffles).

    The classes are 0, 90, 180 and 270 whenever the labels are among them, so two generators agree even if one
    lacks an angle. Any option of `BucketSequence` may be given.

    Attributes:
        data_map: The index.
        batch_size: The most rows in a batch.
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
        """The same as `len()`."""
        return len(self)

    def preprocess_metadata_map(self) -> None:
        """Plan again from `data_map` and `batch_size` as they now are."""
        before, options = self._bucket_loader, self._options.override(batch_size=self.batch_size)
        table, folder = open_table(self.data_map, options.override(directory=before.folder))
        self._start_with_table(table, folder, options, epoch=self._clock.cursor.epoch)
        before.close()
