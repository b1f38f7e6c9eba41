"""Training BatchNormalization on batches that are no random samples.

The landscape pages, say, are mostly the turned ones. A layer that is normalised by each batch's own statistics removes
what they have in common, and the model never meets the statistics of all images, which it gets at inference.

So the layers are renormalised (Ioffe, Batch Renormalization, 2017): they normalise by their moving statistics, as at
inference, while part of the gradient still flows through the batch's own, which keeps training stable. That needs no
schedule, so the model matches its log whenever training stops. Freezing the statistics late in training does about as
well if the learning rate has fallen by then, but it can ruin a deep net otherwise.
"""

import functools
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_buckets.checks import finite_number
from keras_buckets.errors import InputError, warn
from keras_buckets.feed.keras import internals

# The statistics span about half of the steps so far, and at most this many, whatever the layer's own momentum. They
# must cover many shapes, and yet keep up with the weights.
_MOST_STEPS = 100
# With the whole gradient, a model could not learn from what the images of one batch have in common.
_THROUGH_THE_BATCH = 0.5
_MOST_RATIO, _MOST_SHIFT = 3.0, 5.0  # The paper's limits, for statistics that lag far behind the weights.


@dataclass(frozen=True)
class Cure:
    """The `Change` that renormalises the `layers`, or freezes them. They stay `trainable`, and keep their variables."""

    layers: tuple[Any, ...]
    frozen: bool = False

    def patches(self, model: Any) -> list[internals.Patch]:
        if self.frozen:
            return [(layer, "call", functools.partial(_as_at_inference, layer)) for layer in self.layers]
        plain = (layer for layer in self.layers if type(layer).call is keras.layers.BatchNormalization.call)
        return [
            (layer, "call", functools.partial(_renormalised, model, layer))
            for layer in plain
            if not getattr(layer, "renorm", False)
        ]


def _as_at_inference(layer: Any, *arguments: Any, **keywords: Any) -> Any:
    return type(layer).call(layer, *arguments, **{**keywords, "training": False})


def _renormalised(model: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    if not (training and layer.trainable):
        return type(layer).call(layer, inputs, training=training, mask=mask)
    dtype = keras.backend.result_type(inputs.dtype, "float32")
    inputs = ops.cast(inputs, dtype)
    mean, variance = internals.batch_moments(layer, inputs, mask)
    own_mean, own_variance = ops.stop_gradient(mean), ops.stop_gradient(variance)
    steps = internals.steps_taken(model)
    share = 1 / (_MOST_STEPS if steps is None else ops.minimum(2 + ops.cast(steps, dtype) / 2, _MOST_STEPS))
    centre, spread = _update_statistics(layer, own_mean, own_variance, share, dtype)
    ratio = ops.clip(ops.sqrt(own_variance + layer.epsilon) / spread, 1 / _MOST_RATIO, _MOST_RATIO)
    shift = ops.clip((own_mean - centre) / spread, -_MOST_SHIFT, _MOST_SHIFT)
    by_batch = ratio * ops.rsqrt(variance + layer.epsilon)
    factor = _THROUGH_THE_BATCH * by_batch + (1 - _THROUGH_THE_BATCH) / spread
    offset = _THROUGH_THE_BATCH * (shift - mean * by_batch) - (1 - _THROUGH_THE_BATCH) * centre / spread
    if layer.scale:
        factor, offset = factor * ops.cast(layer.gamma, dtype), offset * ops.cast(layer.gamma, dtype)
    if layer.center:
        offset = offset + ops.cast(layer.beta, dtype)
    shape = [-1 if axis == layer.axis % len(inputs.shape) else 1 for axis in range(len(inputs.shape))]
    return ops.cast(inputs * ops.reshape(factor, shape) + ops.reshape(offset, shape), layer.compute_dtype)


def _update_statistics(layer: Any, mean: Any, variance: Any, share: Any, dtype: str) -> tuple[Any, Any]:
    """Give a batch its `share` of the moving statistics, and return their mean and deviation before it.

    A new layer starts from its first batch. The variance includes the spread of the batches' means.
    """
    centre, square = ops.cast(layer.moving_mean, dtype), ops.cast(layer.moving_variance, dtype)
    new = ops.all(ops.logical_and(ops.equal(centre, 0), ops.equal(square, 1)))
    centre, square = ops.where(new, mean, centre), ops.where(new, variance, square)
    layer.moving_mean.assign(centre + share * (mean - centre))
    layer.moving_variance.assign(square + share * (variance + (1 - share) * ops.square(mean - centre) - square))
    return centre, ops.sqrt(square + layer.epsilon)


class CureCallback(keras.callbacks.Callback):
    """See `BucketSequence.batch_norm_callback`. Batches that are `random_samples` need no renormalising."""

    def __init__(self, after: float, *, random_samples: bool) -> None:
        super().__init__()
        if not 0 <= finite_number("after", after) <= 1:
            raise InputError(f"after is a share of the training, from 0 to 1, not {after!r}.")
        self._after, self._random_samples = after, random_samples

    def on_train_begin(self, logs: Any = None) -> None:
        self._layers, self._steps = internals.batch_norm_layers(self.model), internals.Steps.of(self.model, "train")
        if not self._layers:
            warn("batch_norm_callback has nothing to do: the model has no trainable BatchNormalization layer.")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        steps = self.params["steps"] or batch + 1
        frozen = self._epoch * steps + batch >= self._after * self.params["epochs"] * steps
        if self._layers and (frozen or not self._random_samples):
            self._steps.change_next_step(Cure(self._layers, frozen))
