"""A model's outputs, back in the table's order."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_buckets.errors import InputError
from keras_buckets.fields.restoring import OutputGeometry
from keras_buckets.load.loader import Loader
from keras_buckets.load.patch_layout import by_image
from keras_buckets.nested import leaf_keys, leaves, mapped, to_numpy
from keras_buckets.options import Options
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.plan.step import PlanOptions, Slots
from keras_buckets.progress import progress_bar


def needs_full_batches(model: Any) -> bool:
    """Whether this is a Keras model whose input fixes the batch size."""
    inputs = getattr(model, "inputs", None) if hasattr(model, "predict_on_batch") else None
    return any(each.shape[0] is not None for each in leaves(inputs or []))


def needs_the_crop(model: Any, options: Options) -> bool:
    """Whether this is a Keras model whose input fixes the size of the images at that of `crop`."""
    inputs = getattr(model, "inputs", None) if hasattr(model, "predict_on_batch") else None
    sides = slice(2, 4) if options.batch.channels_first else slice(1, 3)
    return options.sample.output_size is None and any(
        tuple(each.shape[sides]) == options.plan.crop for each in leaves(inputs or [])
    )


def in_table_order(face: Any, loader: Loader, epoch: int, run: Callable[[Any], Any], geometry: OutputGeometry) -> Any:
    """Call `run(x)` on each batch of `face`, which gives each row once, and sort the results by row."""
    count = len(loader.table)
    structure: Any = None
    columns: list[list[Any]] = []
    warps: list[Any] = [None] * count
    with progress_bar(count, "Predicting", unit="image") as bar:
        for index in range(len(face)):
            batch = face[index]
            outputs, rows = run(batch[0] if isinstance(batch, tuple) else batch), face.rows(index)
            slots = loader.plan.step(epoch, index).slots
            rows = (rows if slots is None else rows[slots.token_rows, slots.slots]).tolist()
            if not columns:
                structure, columns = mapped(lambda _: None, outputs), [[None] * count for _ in leaves(outputs)]
            for column, output in zip(columns, leaves(outputs), strict=True):
                output = np.array(to_numpy(output))  # It may be a view of the batch's buffer.
                for row, value in zip(rows, _by_image(output, len(rows), slots, loader.plan.options), strict=False):
                    if row >= 0:
                        column[row] = value
            for row, each in zip(rows, loader.warps(epoch, index), strict=False):
                if row >= 0:
                    warps[row] = each.both()
            bar.update(sum(row >= 0 for row in rows))
    stacked = map(_stacked, geometry.restored(columns, leaf_keys(structure), warps))
    return mapped(lambda _: next(stacked), structure)


def _by_image(output: Pixels, images: int, slots: Slots | None, options: PlanOptions) -> Any:
    if slots is None:
        if output.ndim == 0 or len(output) < images or len(output) % images:
            raise InputError(f"The model gave an output of shape {output.shape} for {images} images.")
        return output
    tokens = options.tokens_per_row or 1
    if (parts := by_image(output, slots, options.patch_size or 1, tokens)) is None:
        raise InputError(
            f"The model gave an output of shape {output.shape}. Under patch packing it must begin with {slots.shape} "
            f"for the slots, as SegmentPooling({slots.shape[1]}) gives, or with {(slots.shape[0], tokens)} "
            "for the tokens."
        )
    return parts


def _stacked(column: list[Any]) -> Any:
    """An array if the shapes agree. A skipped row is NaN in an array, and `None` in a list."""
    shapes = {value.shape for value in column if value is not None}
    if len(shapes) != 1:
        return column
    missing = np.full(shapes.pop(), np.nan, np.float32)
    return np.array([missing if value is None else value for value in column])
