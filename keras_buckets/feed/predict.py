"""A model's outputs, back in the table's order."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_buckets.errors import InputError
from keras_buckets.feed.outputs import OutputGeometry
from keras_buckets.load.loader import Loader
from keras_buckets.load.nested import leaf_keys, leaves, mapped, to_numpy
from keras_buckets.progress import progress_bar


def needs_full_batches(model: Any) -> bool:
    """Whether this is a Keras model whose input fixes the batch size."""
    inputs = getattr(model, "inputs", None) if hasattr(model, "predict_on_batch") else None
    return any(each.shape[0] is not None for each in leaves(inputs or []))


def in_table_order(face: Any, loader: Loader, epoch: int, run: Callable[[Any], Any], geometry: OutputGeometry) -> Any:
    """`run(x)` over a `face` that gives each row of its `loader` once."""
    count = len(loader.table)
    structure: Any = None
    columns: list[list[Any]] = []
    warps: list[Any] = [None] * count
    with progress_bar(count, "Predicting", unit="image") as bar:
        for index in range(len(face)):
            batch = face[index]
            outputs, rows = run(batch[0] if isinstance(batch, tuple) else batch), face.rows(index).tolist()
            if not columns:
                structure, columns = mapped(lambda _: None, outputs), [[None] * count for _ in leaves(outputs)]
            for column, output in zip(columns, leaves(outputs), strict=True):
                output = np.array(to_numpy(output))  # It may be a view of the batch's buffer.
                if output.ndim == 0 or len(output) < len(rows) or len(output) % len(rows):
                    raise InputError(f"The model gave an output of shape {output.shape} for {len(rows)} images.")
                for row, value in zip(rows, output, strict=False):
                    if row >= 0:
                        column[row] = value
            for row, each in zip(rows, loader.warps(epoch, index), strict=False):
                if row >= 0:
                    warps[row] = each.both()
            bar.update(sum(row >= 0 for row in rows))
    stacked = map(_stacked, geometry.restored(columns, leaf_keys(structure), warps))
    return mapped(lambda _: next(stacked), structure)


def _stacked(column: list[Any]) -> Any:
    """An array if the shapes agree. A skipped row is NaN in an array, and `None` in a list."""
    shapes = {value.shape for value in column if value is not None}
    if len(shapes) != 1:
        return column
    missing = np.full(shapes.pop(), np.nan, np.float32)
    return np.array([missing if value is None else value for value in column])
