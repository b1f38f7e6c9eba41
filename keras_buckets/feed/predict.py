"""A model's outputs, back in the table's order."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.errors import InputError
from keras_buckets.load.loader import Loader
from keras_buckets.load.nested import leaves, mapped, to_numpy
from keras_buckets.plan.warp import Size
from keras_buckets.progress import progress_bar


def needs_full_batches(model: Any) -> bool:
    """Whether this is a Keras model whose input fixes the batch size."""
    inputs = getattr(model, "inputs", None) if hasattr(model, "predict_on_batch") else None
    return any(each.shape[0] is not None for each in leaves(inputs or []))


def in_table_order(face: Any, loader: Loader, run: Callable[[Any], Any]) -> Any:
    """`run(x)` over a `face` that gives each row of its `loader` once."""
    count, channels_first = len(loader.table), loader.options.batch.channels_first
    structure: Any = None
    columns: list[list[Any]] = []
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
                        warp = loader.plan.warp(row)
                        before = _axes_before_pixels(value.shape, warp.canvas, channels_first)
                        column[row] = value if before is None else value[(*before, *warp.target.slices())]
            bar.update(sum(row >= 0 for row in rows))
    stacked = map(_stacked, columns)
    return mapped(lambda _: next(stacked), structure)


def _axes_before_pixels(shape: tuple[int, ...], canvas: Size, channels_first: bool) -> tuple[slice, ...] | None:
    """A slice for each axis before the height and width, or `None` if the output does not lie on the pixels."""
    if channels_first and shape[1:] == canvas:
        return (slice(None),)
    return () if shape[:2] == canvas else None


def _stacked(column: list[Any]) -> Any:
    """An array if the shapes agree. A skipped row is NaN in an array, and `None` in a list."""
    shapes = {value.shape for value in column if value is not None}
    if len(shapes) != 1:
        return column
    missing = np.full(shapes.pop(), np.nan, np.float32)
    return np.array([missing if value is None else value for value in column])


def as_table(table: pd.DataFrame, class_names: Any, predict_all: Callable[[], Any]) -> pd.DataFrame:
    """See `Face.predict_table`."""
    if class_names is None or isinstance(class_names, dict):
        raise InputError("predict_table needs one output with classes. Pass class_names, or use predict.")
    if taken := [column for column in ("predicted", "confidence") if column in table.columns]:
        raise InputError(f"The table has a column {taken[0]!r} already. Rename or drop it first.")
    scores = predict_all()
    widths = {len(class_names), 1} if len(class_names) == 2 else {len(class_names)}
    if not isinstance(scores, np.ndarray) or scores.ndim != 2 or scores.shape[1] not in widths:
        raise InputError(
            f"predict_table needs one score for each of the {len(class_names)} classes, but the model gave "
            f"{getattr(scores, 'shape', 'outputs of varying size')}. Use predict."
        )
    known = ~np.isnan(scores).any(axis=1)
    chances = _probabilities(scores[known].astype(np.float64), len(class_names))
    predicted, confidence = np.full(len(table), None, object), np.full(len(table), np.nan)
    predicted[known] = np.array(list(class_names), dtype=object)[chances.argmax(axis=1)]
    confidence[known] = chances.max(axis=1)
    result = table.copy()
    result["predicted"] = pd.Series(predicted, index=table.index, dtype=object)
    result["confidence"] = confidence
    return result.astype({"predicted": result["predicted"].infer_objects().dtype}) if known.all() else result


def _probabilities(scores: Any, classes: int) -> Any:
    """Scores as they are if all are probabilities; otherwise they are logits."""
    bounded = bool(((scores >= 0) & (scores <= 1)).all())
    if scores.shape[1] < classes:
        second = scores if bounded else 0.5 * (1 + np.tanh(scores / 2))
        return np.concatenate([1 - second, second], axis=1)
    if bounded:
        return scores
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)
