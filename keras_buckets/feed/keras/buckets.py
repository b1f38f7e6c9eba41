"""The Keras sequence of same-shape image batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_buckets import files
from keras_buckets.checks import batch_index
from keras_buckets.errors import InputError
from keras_buckets.feed.face import Face
from keras_buckets.feed.keras.base import EpochSequence
from keras_buckets.feed.keras.batch_norm import FreezeBatchNorm
from keras_buckets.feed.keras.clock import EpochClock
from keras_buckets.feed.keras.engine import compiles_each_shape
from keras_buckets.feed.keras.text import with_text_as_tensors
from keras_buckets.feed.ranks import Engine, keras_engine
from keras_buckets.index.build import IndexLike
from keras_buckets.index.numbering import IntArray
from keras_buckets.load.fields.options import FieldOptions
from keras_buckets.load.options import BatchOptions, Options, RankOptions, StoreOptions, TableOptions
from keras_buckets.load.pixels.options import PixelOptions
from keras_buckets.load.pool.pool import WorkerOptions
from keras_buckets.load.sample import SampleOptions
from keras_buckets.plan.advice import advise
from keras_buckets.plan.step import PlanOptions

_MEASURED_BATCHES = 200


class BucketSequence(Face, EpochSequence):
    """Batches in which all images have one shape, for `fit`, `evaluate` and `predict`.

    `seq[i]` is `(x, y)`; with weights `(x, y, weights)`; without labels `x`. Batches are grouped by shape, so
    `model.predict(seq)` is not in the table's order: use `seq.predict(model)`.

    Args:
        index: An index file or DataFrame; also anything else that `build_index` takes.
        batch_size: Rows in a batch, on each rank. `None` keeps the index's `batch_idx`, or means 32.
        directory: What relative names resolve against.
        x_col: The column of file names, or a container's column of images.
        y_col: The label column; a list of columns for `label_mode="raw"`; or a dict of several outputs.
        weight_col: A column of sample weights.
        class_weight: As in `fit`, which refuses its own when batches carry weights.
        label_mode: `"int"`, `"categorical"` or `"binary"` for one class; `"multi"` for several; `"raw"` for numbers;
            `"text"`; `"boxes"`; `"keypoints"`; `"segmentation"`; `"image"` for a paired image; or `None`.
        class_names: The classes in order. By default the sorted labels.
        color_mode: `"grayscale"`, `"rgb"` or `"rgba"`. Arrays that are no pictures keep their own channels.
        dtype: `"uint16"` keeps 16-bit samples, and stretches 8-bit ones. Arrays keep their own, or take a wider one.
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
        shape_mode: How an image gets its shape: `"pad"`, `"crop"` or `"resize"`.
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
        data_format: `"channels_last"` or `"channels_first"`. By default `keras.config.image_data_format()`.
        height: Scale each image, up or down, to this height. It keeps the aspect, and `max_side` still caps it.
        min_side: The same, to this short side.
        area: The same, to about this many pixels. Give at most one of these three.
        scales: Factors such as `(0.5, 0.75, 1)`. Each batch is resized by one of them, the same on all ranks.
        crop: After sizing, a random window of this (height, width), new in each epoch. A smaller image is padded.
        align: Where an image lies in its shape: `"center"`, `"top_left"` or `"random"`.
        label_separator: For `"multi"`, what separates the classes in a cell. Lists need none.
        bounding_box_format: For `"boxes"`, the format of `y`, by Keras's names, such as `"yxyx"` or `"rel_xywh"`.
        ignore_class: For `"segmentation"`, the value of pixels that have no class. They get class 0 and weight 0.
        text_stride: For `"text"`, the pixels of width for each step of the model. Narrow lines get a warning.
        inputs: Columns that join the image, so that `x` is a dict such as `{"image": ..., "age": ...}`.
        map_batch: A function of `(x, y, info)` that returns `(x, y)` or `(x, y, weights)`. `info` has `rows`,
            `original_size`, `scale`, `offset` and `rng`.
        patch_size: Cut the images into square patches of this side, and pack several images into each row of tokens.
            `x` is then a dict of `patches`, `positions` and `segments`, and `batch_size` counts rows of tokens.
        tokens_per_row: With `patch_size`, the patches that a row holds.
        images_per_row: With `patch_size`, the most images in a row, and the second axis of `y`. By default as many as
            the fullest row needs; `summary().images_per_row` tells.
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
        color_mode: str | int = "rgb",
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
        data_format: str | None = None,
        height: int | None = None,
        min_side: int | None = None,
        area: int | None = None,
        scales: Sequence[float] | None = None,
        crop: tuple[int, int] | None = None,
        align: str = "center",
        label_separator: str | None = None,
        bounding_box_format: str = "xyxy",
        ignore_class: int | None = None,
        text_stride: int | None = None,
        inputs: Sequence[str] | None = None,
        map_batch: Callable[[Any, Any, Any], tuple[Any, ...]] | None = None,
        patch_size: int | None = None,
        tokens_per_row: int | None = None,
        images_per_row: int | None = None,
    ) -> None:
        super().__init__()
        options = Options(
            TableOptions(directory, x_col, storage_options),
            FieldOptions(
                y_col,
                weight_col,
                class_weight,
                label_mode,
                class_names,
                label_separator,
                bounding_box_format,
                ignore_class,
                text_stride,
                inputs,
            ),
            PixelOptions(color_mode, max_side, interpolation, dtype, height, min_side, area),
            SampleOptions(transform, output_size, pad_value, rescale, on_error),
            BatchOptions(batch_transform, return_mask, data_format, map_batch),
            PlanOptions(
                batch_size,
                shuffle,
                seed,
                max_shapes,
                shapes,
                shape_mode,
                multiple_of,
                pixels_per_batch,
                remainder,
                balance,
                scales,
                crop,
                align,
                patch_size,
                tokens_per_row,
                images_per_row,
            ),
            StoreOptions(cache, pack),
            WorkerOptions(workers, use_multiprocessing, max_queue_size),
            RankOptions(rank, world_size),
        )
        self._open(index, options)

    def _find_engine(self) -> Engine:
        return keras_engine()

    def _default_data_format(self) -> str:
        return str(keras.config.image_data_format())

    def _begin_at_epoch(self, epoch: int) -> None:
        self._clock, self._agreed = EpochClock(len(self._plan), epoch), False

    def _advise(self) -> None:
        advise(self._plan, compiling=compiles_each_shape())

    def _plan_for(self, engine: Engine) -> None:
        self._bucket_loader.close()
        self._build_loader(self._bucket_loader.table, self._bucket_loader.folder, engine, self._clock.cursor.epoch)

    def _fingerprints(self) -> Sequence[str]:
        return self._bucket_loader.fingerprints

    def _batch_at(self, epoch: int, index: int, upcoming: Sequence[int]) -> Any:
        return self._bucket_loader.batch(epoch, index, upcoming=upcoming).as_tuple()

    def _keras_starts(self, adapter: Any) -> None:
        super()._keras_starts(adapter)
        varies = (self._plan.canvases != self._plan.canvases[0]).any()
        if varies and len(self._plan) == 1 and keras.backend.backend() == "tensorflow":
            raise InputError(
                "On TensorFlow, Keras fixes the input's size if an epoch is a single batch, so scales cannot change "
                "it. Use a smaller batch_size."
            )

    def _for_keras(self, batch: Any) -> Any:
        batch = super()._for_keras(batch)
        return with_text_as_tensors(batch) if self._bucket_loader.targets.inputs else batch

    def _read_ahead(self) -> int:
        return self._options.workers.max_queue_size

    def _set_workers(self, **changes: Any) -> None:
        self._options = self._options.override(**changes)
        self._bucket_loader.set_workers(**changes)

    @property
    def max_queue_size(self) -> int:
        """Batches that are read ahead."""
        return self._options.workers.max_queue_size

    @max_queue_size.setter
    def max_queue_size(self, value: int) -> None:
        self._set_workers(max_queue_size=value)

    def rows(self, index: int) -> IntArray:
        """The positions in the table of batch `index`'s rows in this epoch; -1 marks a filler row."""
        return self._bucket_loader.rows(self._clock.epoch_of_caller(), batch_index(index, len(self._plan)))

    def batch_norm_callback(self, *, after: float = 0.6) -> Any:
        """A callback for `fit` that cures BatchNormalization of batches that each have one shape.

        Once the share `after` of the epochs has passed, it measures each layer's statistics over all shapes. The rest
        of the training uses those, as inference will. The optimizer keeps its state, and the model is left as it was.
        """
        return FreezeBatchNorm(self._sample_of_inputs, after)

    def _sample_of_inputs(self) -> Iterator[Any]:
        """Batches from all over this epoch. Several ranks get none, and so keep their moving averages."""
        if self._engine.ranks.world_size == 1:
            for index in range(0, len(self), -(-len(self) // _MEASURED_BATCHES)):
                (batch,) = self._peek([index])
                yield keras.utils.unpack_x_y_sample_weight(self._for_keras(batch))[0]

    def predict(self, model: Any, *, original_size: bool = False) -> Any:
        """One prediction for each row of the table, in its order, whatever the options.

        The result is an array, or a list where outputs differ in size; for a model with several outputs, those
        in the model's own structure. The padding is cut from outputs that lie on the pixels, at any whole scale.
        With `original_size`, masks, images, boxes and keypoints come back in the pixels of the files.
        """
        engine = keras_engine(getattr(model, "distribute_strategy", None))
        if engine.ranks.world_size > 1 and engine.name != "torch":
            raise InputError(
                "Keras cannot fetch predictions that span several processes on this backend. "
                "Save the model, and predict in one process."
            )
        epoch = self._clock.cursor.epoch

        def run(x: Any) -> Any:
            if not hasattr(model, "predict_on_batch"):
                return model(x)
            return model.predict_on_batch(with_text_as_tensors(x) if isinstance(x, dict) else x)

        return self._predicting(engine, model, epoch)._outputs(run, original_size, epoch)
