"""Training BatchNormalization on batches that are no random samples.

The landscape pages, say, are mostly the turned ones. A layer that is normalised by each batch's own statistics removes
what they have in common, and the model never meets the statistics of all images, which it gets at inference.

So the layers are renormalised (Ioffe, Batch Renormalization, 2017): they normalise by their moving statistics, as at
inference, while part of the gradient still flows through the batch's own, which keeps training stable. The model
therefore matches its log whenever training stops. As a schedule lowers the learning rate, the statistics come to rest.
Freezing them at a fixed point of the training would ruin a deep net whose learning rate is still high.
"""

import functools
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_buckets.arrays import to_numpy
from keras_buckets.errors import InputError, finite_number, warn
from keras_buckets.feed import keras_internals
from keras_buckets.patching import Patch

# At the full learning rate, the statistics span half of the steps so far, and at most this many. They must cover many
# shapes, and yet keep up with the weights.
_MOST_STEPS = 100
# With the whole gradient, a model cannot learn from what the images of one batch have in common, and it overfits. Below
# a half it learns slowly.
_THROUGH_THE_BATCH = 0.6
_MOST_RATIO, _MOST_SHIFT = 3.0, 5.0  # The paper's limits, for statistics that lag far behind the weights.
_KERAS_CALL = keras.layers.BatchNormalization.call


@dataclass(frozen=True)
class Cure:
    """The `Change` that renormalises the `layers`, or freezes them. They stay `trainable`, and keep their variables."""

    layers: tuple[Any, ...]
    frozen: bool = False

    def patches(self, model: Any) -> list[Patch]:
        if self.frozen:
            return [(layer, "call", functools.partial(_as_at_inference, layer)) for layer in self.layers]
        pace = _Pace(keras_internals.stepping_optimizer(model))
        cured = [layer for layer in self.layers if not getattr(layer, "renorm", False)]

        def call(layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
            if training and layer.trainable and layer in cured:
                return _renormalised(pace, layer, inputs, mask)
            return _KERAS_CALL(layer, inputs, training=training, mask=mask)

        if any(type(layer).call is not _KERAS_CALL for layer in cured):  # A subclass reaches Keras's call by super().
            return [(keras.layers.BatchNormalization, "call", call)]
        return [(layer, "call", functools.partial(call, layer)) for layer in cured]


class _Pace:
    """How much a step's batch counts, which follows the optimizer within the compiled step."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._schedule = None if optimizer is None else keras_internals.schedule_of(optimizer)
        if self._schedule is not None:
            steps = sorted({int(1.25**power) - 1 for power in range(70)})  # A warm-up may take millions of steps.
            rates = [float(to_numpy(self._schedule(step))) for step in steps]
            self._peak, self._peak_step = max(rates), steps[rates.index(max(rates))]

    def now(self) -> tuple[Any, Any]:
        """The batch's share of the moving statistics, and the share of the gradient that flows through its own."""
        if self._optimizer is None:
            return 1 / _MOST_STEPS, _THROUGH_THE_BATCH
        steps = ops.cast(self._optimizer.iterations, "float32")
        share = 1 / ops.minimum(2 + steps / 2, _MOST_STEPS)
        if self._schedule is None or not self._peak:
            return share, _THROUGH_THE_BATCH
        rate = ops.cast(self._optimizer.learning_rate, "float32")
        left = ops.where(steps < self._peak_step, 1.0, ops.minimum(rate / self._peak, 1.0))
        return share * left, _THROUGH_THE_BATCH * left


def _as_at_inference(layer: Any, *arguments: Any, **keywords: Any) -> Any:
    return type(layer).call(layer, *arguments, **{**keywords, "training": False})


def _renormalised(pace: _Pace, layer: Any, inputs: Any, mask: Any) -> Any:
    dtype = keras.backend.result_type(inputs.dtype, "float32")
    inputs = ops.cast(inputs, dtype)
    mean, variance = keras_internals.batch_moments(layer, inputs, mask)
    own_mean, own_variance = ops.stop_gradient(mean), ops.stop_gradient(variance)
    share, through = pace.now()
    centre, spread = _update_statistics(layer, own_mean, own_variance, share, dtype)
    ratio = ops.clip(ops.sqrt(own_variance + layer.epsilon) / spread, 1 / _MOST_RATIO, _MOST_RATIO)
    shift = ops.clip((own_mean - centre) / spread, -_MOST_SHIFT, _MOST_SHIFT)
    by_batch = ratio * ops.rsqrt(variance + layer.epsilon)
    factor = through * by_batch + (1 - through) / spread
    offset = through * (shift - mean * by_batch) - (1 - through) * centre / spread
    if layer.scale:
        factor, offset = factor * ops.cast(layer.gamma, dtype), offset * ops.cast(layer.gamma, dtype)
    if layer.center:
        offset = offset + ops.cast(layer.beta, dtype)
    shape = [-1 if axis == layer.axis % len(inputs.shape) else 1 for axis in range(len(inputs.shape))]
    return ops.cast(inputs * ops.reshape(factor, shape) + ops.reshape(offset, shape), layer.compute_dtype)


def _update_statistics(layer: Any, mean: Any, variance: Any, share: Any, dtype: str) -> tuple[Any, Any]:
    """Give a batch its `share` of the moving statistics, and return their mean and deviation before it.
    A new layer starts from its first batch. The variance includes the spread of the batches' means."""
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
        self._layers = keras_internals.batch_norm_layers(self.model)
        self._steps = keras_internals.Steps.of(self.model, "train")
        if not self._layers:
            warn("batch_norm_callback has nothing to do: the model has no trainable BatchNormalization layer.")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        steps = self.params["steps"] or batch + 1
        frozen = self._epoch * steps + batch >= self._after * self.params["epochs"] * steps
        if self._layers and (frozen or not self._random_samples):
            self._steps.change_next_step(Cure(self._layers, frozen))
