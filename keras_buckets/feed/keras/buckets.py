"""The Keras sequence of same-shape image batches, and its preset for the rotation of scanned pages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import pandas as pd

from keras_buckets import files
from keras_buckets.arrays import IntArray
from keras_buckets.errors import InputError, batch_index
from keras_buckets.feed import keras_internals
from keras_buckets.feed.arrange import arrange
from keras_buckets.feed.base import BaseLoader, open_table
from keras_buckets.feed.keras.base import EpochSequence, with_text_as_tensors
from keras_buckets.feed.keras.batch_norm import CureCallback
from keras_buckets.feed.keras.clock import Consumer
from keras_buckets.feed.keras.supervision import Keras, TrueReports, with_marks
from keras_buckets.feed.ranks import keras_engine
from keras_buckets.index.build import IndexLike
from keras_buckets.index.classes import class_key
from keras_buckets.index.split import ANGLES
from keras_buckets.load.loader import Loader
from keras_buckets.options import Options, options_that_are
from keras_buckets.tables.cells import find_column

_KEYWORDS = frozenset(options_that_are("public"))
_PRESET = {"y_col": "rotation", "color_mode": "grayscale", "rescale": 1 / 255, "shuffle": False, "max_shapes": None}


class BucketSequence(BaseLoader, EpochSequence):
    """Batches in which all images have one shape, for Keras's `fit`, `evaluate` and `predict`.

    `seq[i]` is `(x, y)`. It is `(x, y, weights)` in every batch if any batch can need weights, and it is `x` alone if
    there are no labels. The batches are grouped by shape, so `model.predict(seq)` is refused unless it would give the
    table's order. `seq.predict(model)` always does.

    Args:
        index: An index file or DataFrame, or anything else that `build_index` takes.
        batch_size: The most images in a batch, for each process. `None` keeps the index's `batch_idx`, or means 32.
        directory: The folder in which relative file names are looked up.
        x_col: The column of file names, or a container's column of images.
        y_col: The column of labels. It may be a list of columns for `label_mode="raw"`, or a dict for a model with
            several outputs.
        weight_col: A column with a weight for each image.
        class_weight: A weight for each class. Pass it here and not to `fit`, which refuses it for batches with weights.
        label_mode: The kind of target. `"int"`, `"categorical"` and `"binary"` are for one class, `"multi"` for
            several, and `"raw"` for numbers. The others are `"text"`, `"boxes"`, `"keypoints"`, `"instances"`,
            `"segmentation"`, `"map"` for depth or flow, and `"image"` for a paired image. `None` means no target.
        class_names: The classes, in the order of their numbers. By default they are as declared, or else sorted.
        color_mode: `"grayscale"`, `"rgb"`, `"rgba"`, or a number of bands whose values pass through. Like
            `dtype` and `interpolation`, it may be a dict with an entry for `"image"` and for each further picture.
        dtype: The type of the pixels. `"uint16"` keeps 16-bit samples, and stretches 8-bit ones. Arrays keep their own
            type, unless you name a wider one.
        rescale: A factor for the pixels, such as `1 / 255`. The batches are then float32.
        mean: A number, or one for each channel, that is taken from the pixels after `rescale`.
        std: What they are then divided by, in the same form.
        max_side: Larger images are shrunk until their long side has this many pixels. They keep their aspect.
        interpolation: The filter for resizing. `"fast"`, `"bilinear"`, `"box"`, `"bicubic"` and `"lanczos"` antialias,
            and `"nearest"` does not. The default is the filter that the pack was built with, or else `"fast"`.
        shuffle: Whether each epoch mixes the images of each shape, and the order of the batches.
        seed: Together with the epoch, it decides all shuffling and augmentation.
        on_error: With `"skip"`, an unreadable image gets the weight zero, and you get a warning. By default it is an
            error.
        workers: The number of threads or processes that load images. With 0, your own process loads them. By default
            there is one for each core, up to 16.
        use_multiprocessing: Whether the workers are processes. By default they are, unless there is so little work that
            threads are as fast.
        max_queue_size: The number of batches that are read ahead.
        max_shapes: The images are fitted into at most this many shapes, which are chosen to waste the fewest pixels.
            `"auto"` pads many rare sizes to a few shapes for training, and `None` keeps every size exact.
        shapes: The shapes to use, each as (height, width), if you want to choose them yourself.
        shape_mode: How an image is fitted into its shape: `"pad"`, `"crop"`, `"resize"`, which keeps its aspect and
            cuts the rest, or `"stretch"`, which distorts it.
        pad_value: What the padding holds: `"background"` for the shade of each image's edges, `"repeat"` for repeats of
            the image, or a number in the files' units. The default is `"background"`, or 0 after `mean` and `std`.
        multiple_of: Both sides of every shape are multiples of this number.
        pixels_per_batch: The most pixels in a batch. Large shapes then get fewer images.
        remainder: What happens to the short last batch of each shape. `"keep"` leaves it short, `"drop"` leaves it out,
            and `"fill"` fills it up with repeats that have the weight zero.
        return_mask: Whether `x` is a pair `(images, mask)`. The mask is False on the padding.
        balance: A column whose values are all drawn equally often, a dict with the share of each class, or
            `{column: {value: share}}`. No row is left out, and those of values that are too rare are repeated.
        repeat_col: A column that says how often each row comes in an epoch on average, such as 3, 2.5 or 0.1.
        cache: The memory in which decoded images are kept, as a number of bytes or as a size such as `"2GB"`.
            `"auto"` takes up to a quarter of what is free, and `None` keeps nothing.
        pack: A file made by `build_pack`, from which the decoded images are read.
        transform: An albumentations pipeline, or any callable for which `transform(image=...)["image"]` is the new
            image.
        batch_transform: A callable that changes a whole batch of images, such as a Keras preprocessing layer.
        output_size: The (height, width) that `transform` gives to all images, if it changes their sizes.
        rank: The number of this process, if several train together. By default the running framework is asked.
        world_size: The number of processes that train together. By default the running framework is asked.
        storage_options: The settings that fsspec needs to open URLs.
        data_format: `"channels_last"` or `"channels_first"`. The default is `keras.config.image_data_format()`.
        height: Each image is scaled up or down to this height. It keeps its aspect, and `max_side` still limits it.
            Give at most one of `height`, `min_side` and `area`.
        min_side: Each image is scaled in the same way until its short side has this many pixels.
        area: Each image is scaled in the same way to about this many pixels.
        scales: Factors such as `(0.5, 0.75, 1)`. Each batch is resized by one of them, which is the same in all
            processes.
        crop: The (height, width) of a random window that is cut from each sized image, anew in each epoch. A smaller
            image is padded.
        align: Where an image lies in its shape: `"center"`, `"top_left"` or `"random"`.
        label_separator: For `"multi"`, what separates the classes in a cell. Lists and `,;|` are recognised.
        bounding_box_format: For `"boxes"`, the format of `y`. It takes Keras's names, such as `"yxyx"` or `"rel_xywh"`.
        ignore_class: For `"segmentation"`, the value of pixels that have no class. They get class 0 and weight 0.
        text_stride: For `"text"`, the pixels of width for each step of the model. Narrower lines are padded.
        text_order: With `"visual"`, the codes of a right-to-left text run as its pixels do. `"logical"` leaves them.
        ignore_value: For `"map"`, the value of pixels that have none. Like NaN, they get the value 0 and weight 0.
        map_kind: For `"map"`, what moving does to the values: nothing to `"values"`, while `"flow"` is turned and
            scaled, and a `"density"` keeps its sum.
        mask_stride: For `"instances"`, how many times smaller than the batch the masks are.
        flip_pairs: The pairs of keypoints that change places in a mirror. By default the annotations tell.
        inputs: Columns that the model gets beside the image. `x` is then a dict such as `{"image": ..., "age": ...}`.
            A dict gives each its kind: `"column"`, `"array"`, `"image"`, `"map"` or `"segmentation"`.
        map_batch: A function that takes `(x, y, info)` for a finished batch, and returns `(x, y)` or `(x, y, weights)`.
            `info` has the attributes `rows`, `original_size`, `scale`, `offset` and `rng`.
        patch_size: The images are cut into square patches of this side, and several images share each row of tokens.
            `x` is then a dict of `patches`, `positions` and `segments`, and `batch_size` counts rows of tokens.
        tokens_per_row: With `patch_size`, the number of patches that a row holds.
        images_per_row: With `patch_size`, the most images in a row, which is also the second axis of `y`. By default it
            is as many as the fullest row needs, and `summary().images_per_row` gives that number.
        batch_norm: With `"auto"`, `fit` trains BatchNormalization in a way that batches of one shape cannot mislead.
            `"as_is"` leaves those layers alone.
        exif: How files are read that are not indexed yet, as in `build_index`. The default is that of the index.
        dpi: The same for the resolution of PDF pages.
    """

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
        color_mode: str | int | Mapping[str, str | int] = "rgb",
        dtype: str | Mapping[str, str] = "uint8",
        rescale: float | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        max_side: int | None = None,
        interpolation: str | Mapping[str, str] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        on_error: str = "raise",
        workers: int | None = None,
        use_multiprocessing: bool | None = None,
        max_queue_size: int = 10,
        max_shapes: int | str | None = "auto",
        shapes: Sequence[tuple[int, int]] | IntArray | None = None,
        shape_mode: str = "pad",
        pad_value: float | str | None = None,
        multiple_of: int = 1,
        pixels_per_batch: int | None = None,
        remainder: str = "keep",
        return_mask: bool = False,
        balance: str | Mapping[Any, Any] | None = None,
        repeat_col: str | None = None,
        cache: int | str | None = "auto",
        pack: files.PathLike | None = None,
        transform: Callable[..., Mapping[str, Any]] | None = None,
        batch_transform: Callable[..., Any] | None = None,
        output_size: tuple[int, int] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        storage_options: files.StorageOptions = None,
        data_format: str | None = None,
        height: int | None = None,
        min_side: int | None = None,
        area: int | None = None,
        scales: Sequence[float] | None = None,
        crop: tuple[int, int] | None = None,
        align: str = "center",
        label_separator: str | None = None,
        bounding_box_format: str = "xyxy",
        ignore_class: int | Mapping[str, int] | None = None,
        text_stride: int | None = None,
        text_order: str = "visual",
        ignore_value: float | Mapping[str, float] | None = None,
        map_kind: str | Mapping[str, str] | None = None,
        mask_stride: int = 1,
        flip_pairs: Sequence[Sequence[int]] | None = None,
        inputs: Sequence[str] | Mapping[str, str] | None = None,
        map_batch: Callable[[Any, Any, Any], tuple[Any, ...]] | None = None,
        patch_size: int | None = None,
        tokens_per_row: int | None = None,
        images_per_row: int | None = None,
        batch_norm: str = "auto",
        exif: str | None = None,
        dpi: float | None = None,
    ) -> None:
        keywords = {name: value for name, value in locals().items() if name in _KEYWORDS}
        super().__init__()
        if self._config_only.get("batch_format") is not None:
            raise InputError("The config has a batch_format, which is for BucketLoader. Pass batch_format=None.")
        self._framework = Keras()
        self._open(index, Options.from_keywords(**keywords))

    _begin_at_epoch = EpochSequence._begin_at_epoch

    def _batch_at(self, consumer: Consumer, epoch: int, index: int, upcoming: Sequence[int]) -> Any:
        loader = consumer.ordered or self._bucket_loader
        batch = loader.batch(epoch, index, upcoming=upcoming, plan=self._cursor.plan_in(epoch))
        marks = with_marks if consumer.is_keras and loader.assembler.has_gaps else None
        return arrange(batch, loader.options, marks).as_tuple()

    def _in_table_order(self, model: Any) -> Loader:
        loader = self._loader_for_predicting(self._engine, model)
        plan = loader.plan
        rows = np.concatenate([plan.step(0, index).rows for index in range(len(plan))])
        in_order = len(plan) == len(self) and np.array_equal(rows, np.arange(len(loader.table)))
        if not in_order or loader.options.sample.on_error == "skip" or plan.options.patch_size is not None:
            problem = "model.predict(seq) would lose the table's order, as batches are grouped by shape or filled up."
            raise InputError(f"{problem} Use seq.predict(model) or seq.predict_table(model).")
        return loader

    def _reports(self) -> TrueReports | None:
        assembler = self._bucket_loader.assembler
        return TrueReports(self._plan.weight, assembler.per_pixel) if assembler.has_gaps else None

    def _misleads_batch_norm(self) -> bool:
        return self._options.batch.batch_norm == "auto" and not self._plan.mixes_rows()

    def _refuse_faults(self) -> None:
        self._bucket_loader.fields.refuse_faults()

    def _keras_starts(self, call: keras_internals.KerasCall) -> None:
        super()._keras_starts(call)
        varies = (self._plan.canvases != self._plan.canvases[0]).any()
        if varies and call.kind != "predict" and len(self._plan) == 1 and keras.backend.backend() == "tensorflow":
            problem = "On TensorFlow, Keras fixes the input's size if an epoch is a single batch, so scales cannot act."
            raise InputError(f"{problem} Use a smaller batch_size.")

    def _for_keras(self, batch: Any) -> Any:
        batch = super()._for_keras(batch)
        return with_text_as_tensors(batch) if self._options.fields.inputs else batch

    def _set_workers(self, **changes: Any) -> None:
        self._options = self._options.override(**changes)
        self._bucket_loader.set_workers(**changes)

    @property
    def max_queue_size(self) -> int:
        """The number of batches that are read ahead."""
        return self._options.processes.max_queue_size

    @max_queue_size.setter
    def max_queue_size(self, value: int) -> None:
        self._set_workers(max_queue_size=value)

    def rows(self, index: int) -> IntArray:
        """Return the positions in the table of the rows in batch `index` of this epoch.

        A row that only fills up the batch, or that was skipped, has the position -1.
        """
        consumer, epoch = self._clock.caller()
        loader: Loader = consumer.ordered or self._bucket_loader
        return loader.rows(epoch, batch_index(index, len(self)), self._cursor.plan_in(epoch))

    def batch_norm_callback(self, *, after: float = 1.0) -> Any:
        """Return a callback that does for BatchNormalization what `batch_norm="auto"` does, and can then freeze it.

        You need it only for `after`, or for a `fit` that reads the sequence through `to_tf_dataset`.

        Args:
            after: The share of the steps after which the layers keep their statistics. Freeze them only if the learning
                rate has fallen by then.
        """
        self._has_cure_callback = True
        return CureCallback(after, random_samples=self._plan.mixes_rows())

    def _predictor(self, model: Any) -> tuple[Self, Callable[[Any], Any]]:
        engine = keras_engine(getattr(model, "distribute_strategy", None))
        if engine.ranks.world_size > 1 and engine.name != "torch":
            way_out = "Save the model, and predict in one process."
            raise InputError(f"Keras cannot fetch predictions that span several processes on this backend. {way_out}")

        def run(x: Any) -> Any:
            if not hasattr(model, "predict_on_batch"):
                return model(x)
            return model.predict_on_batch(with_text_as_tensors(x) if isinstance(x, dict) else x)

        return self._predicting(engine, model), run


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
