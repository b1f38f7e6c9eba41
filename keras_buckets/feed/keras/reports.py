"""Making the losses and metrics that Keras reports count real rows and pixels alone.

Keras hands a step one array of weights, and none to plain metrics. So in the batches that it reads, a weight of zero
always means filler or padding. A real row or pixel without weight gets a mark, which is too small to change any sum.
"""

import functools
import threading
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_buckets.errors import InputError
from keras_buckets.feed.keras import internals
from keras_buckets.load.assemble import Batch
from keras_buckets.load.nested import mapped

_IGNORED, _COUNTS = 1e-35, 1e-25  # The marks of a pixel without a class, and of what the user gave the weight zero.
_BETWEEN_THE_MARKS = 1e-30


def with_marks(batch: Batch) -> Batch:
    """The batch with the marks in its weights."""
    if batch.weights is None or batch.real is None:
        return batch
    marks = batch.real * np.float32(_COUNTS)
    if batch.ignored is not None:
        marks[batch.ignored] = _IGNORED
    # Transposed, so that the first axes meet if `map_batch` has added others.
    return batch._replace(weights=mapped(lambda each: np.where(each.T == 0, marks.T, each.T).T.copy(), batch.weights))


@dataclass(frozen=True)
class TrueReports:
    """The `Change` for batches with gaps. `row_weight` is the factor that `BucketPlan.weights` gives to real rows."""

    row_weight: float
    per_pixel: bool

    def patches(self, model: Any) -> list[internals.Patch]:
        metrics, trackers = internals.compiled_metrics(model), internals.loss_trackers(model)
        compute_metrics, track, latest = model.compute_metrics, trackers[0].update_state, threading.local()
        reductions = {getattr(each, "reduction", None) for each in keras.tree.flatten(getattr(model, "loss", None))}

        def remember(loss: Any, sample_weight: Any = None) -> None:
            latest.loss = loss
            track(loss, sample_weight=sample_weight)

        def with_true_count(x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            if sample_weight is not None:
                # A loss is the mean over all rows, unless its reduction has left out those without weight already.
                loss, surplus = vars(latest).pop("loss", 0.0), self._surplus(keras.tree.flatten(sample_weight)[0])
                track(loss, sample_weight=-surplus)
                for tracker in trackers[1:] if isinstance(loss, float) else ():
                    tracker.update_state(0.0, sample_weight=-surplus)
            return compute_metrics(x, y, y_pred, sample_weight)

        patches: list[internals.Patch] = [(model, "compute_metrics", with_true_count)]
        if reductions == {"mean_with_sample_weight"}:
            patches.append((trackers[0], "update_state", remember))
        if metrics is not None:
            patches.append((metrics, "update_state", functools.partial(self._update, metrics)))
        return patches

    def _surplus(self, weights: Any) -> Any:
        """By how many rows Keras overcounts this batch in the mean of the losses."""
        real = ops.not_equal(weights, 0)
        real = ops.any(real, axis=(1, 2)) if self.per_pixel and len(weights.shape) == 3 else real
        rows = ops.cast(ops.shape(weights)[0], "float32")
        return rows * (1 - self.row_weight * ops.mean(ops.cast(real, "float32")))

    def _update(self, metrics: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        self._refuse_what_cannot_be_weighted(metrics, y_true, y_pred, sample_weight)
        counts = keras.tree.map_structure(
            lambda each: ops.cast(ops.abs(each) > _BETWEEN_THE_MARKS, "float32"), sample_weight
        )
        internals.update_apart(metrics, y_true, y_pred, counts, keras.tree.map_structure(self._own, sample_weight))

    def _own(self, weights: Any) -> Any:
        """The user's own weights, without the factors that make up for filler and padding in the loss."""
        if self.per_pixel and len(weights.shape) == 3:
            weights = weights * ops.mean(ops.cast(ops.not_equal(weights, 0), "float32"), axis=(1, 2), keepdims=True)
        return weights / self.row_weight

    def _refuse_what_cannot_be_weighted(self, metrics: Any, y_true: Any, y_pred: Any, weights: Any) -> None:
        for name, function in internals.plain_metric_functions(metrics, y_true, y_pred):
            if weights is None:
                reason = "the step gives it no sample_weight"
            elif function is not None and len(function().shape) < len(keras.tree.flatten(weights)[0].shape):
                reason = f"it does not give a value for each {'pixel' if self.per_pixel else 'row'}"
            else:
                continue
            raise InputError(
                f"The metric {name!r} would count the filler or padding of these batches, because {reason}. "
                "Use a metric that takes the batch's sample_weight, and list it in weighted_metrics."
            )
