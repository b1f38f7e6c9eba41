"""A model's outputs, back in the table's order."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_buckets.errors import InputError
from keras_buckets.feed.batches import Batches
from keras_buckets.feed.ranks import Engine, keras_engine
from keras_buckets.progress import progress_bar


def engine_of(model: Any) -> Engine:
    """The engine that `model` predicts on, unless it cannot give one process all the outputs."""
    engine = keras_engine(getattr(model, "distribute_strategy", None))
    if engine.world_size > 1 and engine.name != "torch":
        raise InputError(
            "Keras cannot fetch predictions that span several processes on this backend. "
            "Save the model, and predict in one process."
        )
    return engine


def predict(sequence: Any, batches: Batches, model: Any) -> Any:
    """Run `model` over a `sequence` that gives each row of `batches` once."""
    count = len(batches.table)
    structure: Any = None
    columns: list[list[Any]] = []
    with progress_bar(count, "Predicting", unit="image") as bar:
        for index in range(len(sequence)):
            batch = sequence[index]
            x = batch[0] if isinstance(batch, tuple) else batch
            rows = sequence.rows(index).tolist()
            shape = batches.plan.batch(sequence._clock.epoch, index).shape
            outputs = model.predict_on_batch(x)
            if structure is None:
                structure, columns = outputs, [[None] * count for _ in keras.tree.flatten(outputs)]
            for column, output in zip(columns, keras.tree.flatten(outputs), strict=True):
                output = np.array(output)  # It may be a view of the batch's buffer.
                if output.ndim == 0 or len(output) % len(rows):
                    raise InputError(f"The model gave an output of shape {output.shape} for {len(rows)} images.")
                per_pixel = output.shape[1:3] == shape
                for position, row in enumerate(rows):
                    if row >= 0:
                        column[row] = (
                            output[position][batches.assembly.region(row, shape)] if per_pixel else output[position]
                        )
            bar.update(sum(row >= 0 for row in rows))
    return keras.tree.pack_sequence_as(structure, [_stacked(column) for column in columns])


def _stacked(column: list[Any]) -> Any:
    """An array if the shapes agree. A skipped row is NaN in an array, and `None` in a list."""
    shapes = {value.shape for value in column if value is not None}
    if len(shapes) != 1:
        return column
    missing = np.full(shapes.pop(), np.nan, np.float32)
    return np.array([missing if value is None else value for value in column])


def as_table(table: pd.DataFrame, class_names: Any, predict_all: Callable[[], Any]) -> pd.DataFrame:
    """See `BucketSequence.predict_table`."""
    if class_names is None or isinstance(class_names, dict):
        raise InputError("predict_table needs one output with classes. Pass class_names, or use predict.")
    for column in {"predicted", "confidence"} & set(table.columns):
        raise InputError(f"The table has a column {column!r} already. Rename or drop it first.")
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
