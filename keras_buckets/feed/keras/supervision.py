"""What a sequence checks at the start of one `fit`, validation or `evaluate`, and adds to each of its steps.

Keras hands a step one array of weights, and none to plain metrics. So in the batches that it reads, a weight of zero
always means filler or padding. A real row or pixel without weight gets a mark, which is too small to change any sum.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_buckets.arrays import Array
from keras_buckets.errors import InputError
from keras_buckets.feed import keras_internals
from keras_buckets.feed.arrange import Framework
from keras_buckets.feed.keras.batch_norm import Cure, CureCallback
from keras_buckets.feed.keras_internals import Change, KerasCall, Steps, batch_norm_layers
from keras_buckets.feed.ranks import Engine, keras_engine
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


def refuse_what_keras_gets_wrong(engine: Engine, call: keras_internals.KerasCall) -> None:
    if engine.ranks.world_size == 1:
        return
    if engine.name == "tensorflow":
        problem = "Keras's fit, evaluate and predict fail under MultiWorkerMirroredStrategy, whatever the data."
        raise InputError(f"{problem} Use a custom loop over seq.to_tf_dataset(); see docs/epochs.md.")
    on_torch = engine.name == "torch" and call.model is not None
    if on_torch and not keras_internals.synchronises_torch_ranks(call.model, training=call.kind == "fit"):
        problem = f"Keras {keras.__version__} does not join PyTorch's ranks, so each would train or score on its own."
        raise InputError(f"{problem} Upgrade to Keras 3.16, or use DistributedDataParallel with BucketLoader.")
    # Before 3.16, `fit` permutes the batches with a global generator.
    if call.adapter.shuffle and tuple(int(part) for part in keras.__version__.split(".")[:2]) < (3, 16):
        problem = "This Keras shuffles batches differently on each rank, which would mix shapes within a step."
        raise InputError(f"{problem} Pass shuffle=False to fit; the sequence does its own shuffling.")
    if getattr(keras.distribution.distribution(), "auto_shard_dataset", False):
        problem = "Keras would shard these batches a second time, and mix shapes within a step."
        raise InputError(f"{problem} Use keras.distribution.DataParallel(auto_shard_dataset=False).")


def keep_torch_ranks_together(model: Any, batch_norm_layers: Sequence[Any], steps_done: int) -> None:
    """After a step, average the ranks' moving statistics, which Keras leaves apart, and check their weights."""
    if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
        return
    torch = sys.modules["torch"]
    with torch.no_grad():
        if statistics := [each.value for layer in batch_norm_layers for each in layer.non_trainable_weights]:
            torch.distributed.all_reduce(joined := torch.cat(statistics))
            for each, total in zip(statistics, joined.split([len(each) for each in statistics]), strict=True):
                each.copy_(total / torch.distributed.get_world_size())
        if steps_done.bit_count() == 1 and model.trainable_weights:  # Ranks that drift apart do so early.
            sums = torch.stack([each.value.float().sum() for each in model.trainable_weights])
            torch.distributed.all_reduce(highest := sums.clone(), torch.distributed.ReduceOp.MAX)
            torch.distributed.all_reduce(lowest := sums.clone(), torch.distributed.ReduceOp.MIN)
            if ((highest - lowest) > 1e-6 * highest.abs()).any():
                way_out = "A train_step of your own must call self.ddp_model in place of self, and needs Keras 3.16."
                raise InputError(f"The ranks' weights differ, so each has a model of its own. {way_out}")


class Keras(Framework):
    """Keras as it is set up now. Its defaults compile for each shape on JAX, and on TensorFlow with a GPU."""

    def __init__(self) -> None:
        backend, self.data_format = keras.backend.backend(), keras.config.image_data_format()
        gpus = backend == "tensorflow" and sys.modules["tensorflow"].config.list_physical_devices("GPU")
        self.compiles_each_shape = backend == "jax" or bool(gpus)

    def engine(self) -> Engine:
        return keras_engine()


class Supervision:
    """Takes part in the steps of a `call`.

    Args:
        call: The call of Keras.
        engine: What runs the training.
        reports: What keeps the losses and metrics true, if the batches have gaps.
        misleading: Whether the batches would mislead BatchNormalization.
    """

    def __init__(self, call: KerasCall, engine: Engine, reports: TrueReports | None, *, misleading: bool) -> None:
        self._model, self._reports, self._steps_done = call.model, reports, 0
        self._announced = bool(engine.ranks.rank)  # The first rank speaks for all.
        self._layers: tuple[Any, ...] | None = None
        self._adapter, self._trains = weakref.ref(call.adapter), call.kind == "fit"
        self._cures = self._trains and misleading and not any(isinstance(each, CureCallback) for each in call.callbacks)
        self._joins_ranks = self._trains and engine.name == "torch" and engine.gather is not None

    def begin(self) -> None:
        """Take part in a pass, unless there is nothing to do. A callback may have compiled the model anew."""
        self._layers = None
        cures = self._cures and (not self._model.built or batch_norm_layers(self._model))
        if cures or self._reports is not None or self._joins_ranks:
            steps = Steps.of(self._model, "train" if self._trains else "test")
            steps.serve(self._adapter(), self._step)

    @contextlib.contextmanager
    def _step(self) -> Iterator[list[Change]]:
        if self._layers is None or self._steps_done == 1:  # On TensorFlow, a model may be built during its first step.
            self._layers = batch_norm_layers(self._model)
        changes: list[Change] = [] if self._reports is None else [self._reports]
        if self._cures and self._layers:
            if not self._announced:
                self._announced = True
                sys.stderr.write(
                    "keras_buckets: These batches would mislead BatchNormalization, so it trains with the statistics "
                    'of all batches (batch_norm="as_is" switches that off).\n'
                )
            changes.append(Cure(self._layers))
        yield changes
        self._steps_done += 1
        if self._joins_ranks:
            keep_torch_ranks_together(self._model, self._layers, self._steps_done)


def unknown_keras() -> InputError:
    """The error for a `fit` whose BatchNormalization needs the cure, but which the sequence cannot follow."""
    return InputError(
        "These batches would mislead BatchNormalization, and the sequence cannot take part in this fit: it is wrapped "
        f"in another dataset, or Keras {keras.__version__} is unknown to it. Pass "
        'callbacks=[seq.batch_norm_callback()] to fit, or batch_norm="as_is" to the sequence.'
    )
