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

from keras_buckets.arrays import Array
from keras_buckets.errors import InputError
from keras_buckets.feed import keras_internals
from keras_buckets.fields.base import Weights
from keras_buckets.patching import Patch

_IGNORED, _COUNTS = 1e-35, 1e-25  # The marks of a pixel without a class, and of what the user gave the weight zero.
_BETWEEN_THE_MARKS = 1e-30


def with_marks(weights: Array, ours: Weights) -> Array:
    """The weights with a mark in place of each zero that is real."""
    marks = ours.real * np.float32(_COUNTS)
    if ours.ignored is not None:
        marks[ours.ignored] = _IGNORED
    return np.where(weights.T == 0, marks.T, weights.T).T.copy()  # `map_batch` may have added axes at the end.


@dataclass(frozen=True)
class TrueReports:
    """The `Change` for batches with gaps. `row_weight` is the factor that `Plan.weights` gives to real rows."""

    row_weight: float
    per_pixel: bool

    def patches(self, model: Any) -> list[Patch]:
        metrics, tracker = keras_internals.compiled_metrics(model), keras_internals.loss_tracker(model)
        compute_metrics, track, latest = model.compute_metrics, tracker.update_state, threading.local()
        # Such a loss is already the mean over the real rows, so its batch's share of the total must change too.
        losses = keras.tree.flatten(getattr(model, "loss", None))
        normalised = all(getattr(each, "reduction", None) == "mean_with_sample_weight" for each in losses)

        def remember(loss: Any, sample_weight: Any = None) -> None:
            latest.loss = loss
            track(loss, sample_weight=sample_weight)

        def with_true_count(x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            if sample_weight is not None:
                weights, static_rows = keras.tree.flatten(sample_weight)[0], keras.tree.flatten(y_pred)[0].shape[0]
                surplus, rows = self._surplus(weights), ops.cast(ops.shape(weights)[0], "float32")
                track(vars(latest).pop("loss", 0.0), sample_weight=-surplus * rows)
                for each in () if normalised else keras_internals.output_loss_trackers(model):
                    each.update_state(0.0, sample_weight=-surplus * (static_rows or 1))
            return compute_metrics(x, y, y_pred, sample_weight)

        patches: list[Patch] = [(model, "compute_metrics", with_true_count)]
        if normalised:
            patches.append((tracker, "update_state", remember))
        if metrics is not None:
            patches.append((metrics, "update_state", functools.partial(self._update, metrics)))
        return patches

    def _surplus(self, weights: Any) -> Any:
        """The share by which Keras overcounts this batch's rows in the mean of the losses."""
        real = ops.cast(ops.not_equal(weights, 0), "float32")
        return 1 - self.row_weight * ops.mean(ops.max(real, axis=(1, 2)) if self._lie_on_pixels(weights) else real)

    def _lie_on_pixels(self, weights: Any) -> bool:
        return self.per_pixel and len(weights.shape) == 3

    def _update(self, metrics: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        for each in keras_internals.metric_inputs(metrics, y_true, y_pred, sample_weight):
            if each.plain:
                self._refuse_what_cannot_be_weighted(each)
            weights = None if each.weights is None else self._weights_for(each)
            each.metric.update_state(each.y_true, each.y_pred, sample_weight=weights)

    def _weights_for(self, given: keras_internals.MetricInput) -> Any:
        """The weights that the metric would get without filler and padding, or ones if it is plain."""
        weights, real_share = ops.cast(given.weights, "float32"), ops.ones(())
        if self._lie_on_pixels(weights):
            real_share = ops.mean(ops.cast(ops.not_equal(weights, 0), "float32"), axis=(1, 2), keepdims=True)
        own = ops.cast(ops.abs(weights) > _BETWEEN_THE_MARKS, "float32")
        own = own if given.plain else own * weights * real_share / self.row_weight
        # A `Mean` averages each image over its canvas, as a loss does. Other metrics count the pixels.
        return ops.divide_no_nan(own, real_share) if isinstance(given.metric, keras.metrics.Mean) else own

    def _refuse_what_cannot_be_weighted(self, given: keras_internals.MetricInput) -> None:
        if given.weights is None:
            reason = "the step gives it no sample_weight"
        elif (values := given.values()) is not None and len(values.shape) < len(given.weights.shape):
            reason = f"it does not give a value for each {'pixel' if self.per_pixel else 'row'}"
        else:
            return
        problem = f"The metric {given.metric.name!r} would count the filler or padding of batches, because {reason}."
        raise InputError(f"{problem} Use a metric that takes sample_weight, and list it in weighted_metrics.")
