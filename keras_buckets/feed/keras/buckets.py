"""The Keras sequence of same-shape image batches."""

import copy
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import pandas as pd

from keras_buckets import files
from keras_buckets.feed import predictions
from keras_buckets.feed.batches import Batches
from keras_buckets.feed.keras.base import EpochSequence
from keras_buckets.feed.options import Options, make_config, options_like, part
from keras_buckets.feed.ranks import Engine, compiles_each_shape, keras_engine
from keras_buckets.index.build import IndexLike
from keras_buckets.index.numbering import IntArray
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.index.targets import LabelOptions
from keras_buckets.load.pool.pool import WorkerOptions
from keras_buckets.load.store.writer import chosen_filter
from keras_buckets.plan.advice import advise
from keras_buckets.plan.summary import Summary

# Beside what a config holds, `like` keeps how the images are reached and read.
_KEPT = ("workers", "use_multiprocessing", "max_queue_size", "cache", "storage_options", "rank", "world_size")


class BucketSequence(EpochSequence):
    """Batches in which all images have one shape, for `fit`, `evaluate` and `predict`.

    `seq[i]` is `(x, y)`; with weights `(x, y, weights)`; without labels `x`. Batches are grouped by shape, so
    `model.predict(seq)` is not in the table's order: use `seq.predict(model)`.

    Args:
        index: An index file or DataFrame; also any table of file names, a folder, or a list of paths.
        batch_size: Rows in a batch, on each rank. `None` keeps the index's `batch_idx`, or means 32.
        directory: What relative names resolve against.
        x_col: The column of file names.
        y_col: The label column; a list of columns for `label_mode="raw"`; or a dict of several outputs.
        weight_col: A column of sample weights.
        class_weight: As in `fit`, which refuses its own when batches carry weights.
        label_mode: `"int"`, `"categorical"`, `"binary"`, `"raw"`, `"segmentation"` or `None`.
        class_names: The classes in order. By default the sorted labels.
        color_mode: `"grayscale"`, `"rgb"` or `"rgba"`.
        dtype: `"uint16"` keeps 16-bit samples, and stretches 8-bit ones.
        rescale: A factor such as `1 / 255`, which makes the batches float32.
        max_side: Shrink larger images to this long side, keeping their aspect.
        interpolation: `"fast"`, `"bilinear"`, `"box"`, `"bicubic"` or `"lanczos"`, all antialiased; or `"nearest"`.
            By default the filter that the pack was built with, or else `"fast"`.
        shuffle: Mix the rows of each shape, and the order of batches, anew in each epoch.
        seed: With the epoch, it decides all shuffling and augmentation.
        on_error: `"skip"` gives an unreadable row weight zero, with a warning.
        workers: Threads or processes; 0 loads in the caller. By default one for each core, up to 16.
        use_multiprocessing: By default processes, unless there is too little work to repay their start.
        max_queue_size: Batches that are read ahead.
        max_shapes: Use at most this many shapes, chosen to waste least on this table.
        shapes: The shapes to use, as (height, width).
        shape_mode: How an image gets its shape: `"pad"`, `"crop"` or `"resize"`, always about its centre.
        pad_value: In pixel units, before `rescale`.
        multiple_of: Both sides of every shape are multiples of this.
        pixels_per_batch: Give large shapes fewer rows, so that no batch has more pixels.
        remainder: What becomes of each shape's short last batch: `"keep"`, `"drop"` or `"fill"`.
        return_mask: Make `x` a pair `(images, mask)`; the mask is False on padding.
        balance: A column whose values are drawn equally often, by repeating rows of the rarer ones.
        cache: Keep decoded images in memory, up to a size such as `"2GB"`.
        pack: Read decoded images from a file made by `build_pack`.
        transform: An albumentations pipeline, or a callable `transform(image=...)["image"]`.
        batch_transform: A callable on the whole batch, such as a Keras preprocessing layer.
        output_size: The (height, width) that `transform` gives to all images, if it changes sizes.
        rank: This process's number. By default found from the running engine, as is `world_size`.
        world_size: The number of processes that share each step.
        storage_options: Passed to fsspec for URLs.
    """

    _labels_optional = False

    def __init__(
        self,
        index: IndexLike,
        *,
        batch_size: int | None = None,
        directory: files.PathLike | None = None,
        x_col: str = "filename",
        y_col: str | Sequence[str] | Mapping[str, Any] | None = "label",
        weight_col: str | None = None,
        class_weight: Mapping[Any, float] | None = None,
        label_mode: str | Mapping[str, str] | None = "int",
        class_names: Sequence[Any] | Mapping[str, Any] | None = None,
        color_mode: str = "rgb",
        dtype: str = "uint8",
        rescale: float | None = None,
        max_side: int | None = None,
        interpolation: str | None = None,
        shuffle: bool = True,
        seed: int = 0,
        on_error: str = "raise",
        workers: int | None = None,
        use_multiprocessing: bool | None = None,
        max_queue_size: int = 10,
        max_shapes: int | None = None,
        shapes: Sequence[tuple[int, int]] | IntArray | None = None,
        shape_mode: str = "pad",
        pad_value: float = 0,
        multiple_of: int = 1,
        pixels_per_batch: int | None = None,
        remainder: str = "keep",
        return_mask: bool = False,
        balance: str | None = None,
        cache: int | str | None = None,
        pack: files.PathLike | None = None,
        transform: Callable[..., Mapping[str, Any]] | None = None,
        batch_transform: Callable[..., Any] | None = None,
        output_size: tuple[int, int] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        storage_options: files.StorageOptions = None,
    ) -> None:
        arguments = locals()
        super().__init__()
        self._open(index, {name: arguments[name] for name in DEFAULTS})

    def _open(self, index: IndexLike, options: Options, *, epoch: int = 0) -> None:
        scan = ScanOptions(options["on_error"], storage_options=options["storage_options"], keep_rows=True)
        table, self._folder = open_index(index, x_col=options["x_col"], directory=options["directory"], options=scan)
        options = {**options, "interpolation": chosen_filter(options["interpolation"], options["pack"])}
        self._options, self._ranks = options, (options["rank"], options["world_size"])
        self._set_batches(table, keras_engine().overridden(*self._ranks), epoch)
        advise(self._plan, compiling=compiles_each_shape())

    def _set_batches(self, table: pd.DataFrame, engine: Engine, epoch: int) -> None:
        self._use(Batches(table, self._folder, self._options_for(table), engine), epoch)

    def _options_for(self, table: pd.DataFrame) -> Options:
        """The options that apply to this table. One made by `like` need not have labels: it is to be predicted."""
        options = dict(self._options)
        if self._labels_optional and not part(LabelOptions, options).present_in(table):
            options.update(y_col=None, label_mode=None, weight_col=None, class_weight=None)
        return options

    def _use(self, batches: Batches, epoch: int) -> None:
        self._batches, self._plan, self._engine = batches, batches.plan, batches.engine
        self._start_clock(epoch)

    def _plan_for(self, engine: Engine) -> None:
        self._batches.close()
        self._set_batches(self._batches.table, engine, self._clock.epoch)

    def _fingerprint(self) -> str:
        return self._batches.fingerprint

    def _configure_workers(self, **changes: Any) -> None:
        self._batches.loader.workers = part(WorkerOptions, self._options, **changes)
        self._options = {**self._options, **changes}
        self._batches.loader.stop_workers()

    @property
    def max_queue_size(self) -> int:
        """Batches that are read ahead."""
        return int(self._options["max_queue_size"])

    @max_queue_size.setter
    def max_queue_size(self, value: int) -> None:
        self._configure_workers(max_queue_size=value)

    @property
    def class_names(self) -> Any:
        """The classes, in the order of their numbers; a dict of them for several outputs; or `None`."""
        return copy.copy(self._batches.targets.class_names)

    def __getitem__(self, index: int) -> Any:
        return self._batches.get(*self._hand_out(index, self._options["max_queue_size"]))

    def rows(self, index: int) -> IntArray:
        """The positions in the table of batch `index`'s rows in this epoch; -1 marks a filler row."""
        return self._batches.rows(self._clock.epoch, self._checked(index))

    def summary(self) -> Summary:
        """Shapes, batches, fill and padding, with attributes for each figure. It prints as a table."""
        return self._batches.summary()

    def predict(self, model: Any) -> Any:
        """One prediction for each row of the table, in its order, whatever the options.

        The result is an array, or a list where outputs differ in size; for a model with several outputs, those
        in the model's own structure. Per-pixel outputs are cut back to each image's size.
        """
        view = copy.copy(self)  # A subclass's own __getitem__ is part of the preprocessing.
        view._use(self._batches.every_row_once(predictions.engine_of(model)), self._clock.epoch)
        try:
            return predictions.predict(view, view._batches, model)
        finally:
            view._batches.close(keep_workers=True)

    def predict_table(self, model: Any) -> pd.DataFrame:
        """A copy of the table with `predicted`, a class name, and `confidence`, that class's probability."""
        return predictions.as_table(self._batches.table, self.class_names, lambda: self.predict(model))

    def get_config(self) -> dict[str, Any]:
        """Classes, colour, scale, sizes and shapes as versioned JSON values, for `from_config`."""
        found = {
            "class_names": self.class_names,
            "batch_size": self._plan.batch_size,
            "shapes": self._plan.chosen,
        }
        return make_config({**self._options, **found})

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | files.PathLike, index: IndexLike, **overrides: Any) -> Self:
        """`like`, from the result of `get_config` or a JSON file that holds it."""
        sequence = cls.__new__(cls)
        sequence._labels_optional = "y_col" not in overrides
        sequence.__init__(index, **options_like(config, overrides))  # type: ignore[misc]
        return sequence

    def like(self, index: IndexLike, **overrides: Any) -> Self:
        """A sequence for validation or serving, which sees the images of `index` as this one sees its own.

        It keeps classes, colour, scale, sizes and shapes. It drops shuffling, `balance`, `class_weight`,
        `remainder="drop"` and the pack. If there is a transform, say which to use, `None` included. `index`
        need not have labels. A subclass's own attributes are carried over.
        """
        for name in overrides.keys() - DEFAULTS.keys():
            raise TypeError(f"like() got an unexpected keyword argument {name!r}")
        kept = {name: self._options[name] for name in _KEPT}
        if not (isinstance(index, str | os.PathLike) and os.path.isdir(index)):
            kept["directory"] = self._options["directory"]
        other = copy.copy(self)
        other._labels_optional = "y_col" not in overrides
        other._open(index, {**DEFAULTS, **kept, **options_like(self.get_config(), overrides)})
        return other

    def close(self) -> None:
        """End the workers and free the cache. Reading again starts them anew."""
        self._batches.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


DEFAULTS: Options = {
    name: parameter.default
    for name, parameter in inspect.signature(BucketSequence.__init__).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}
