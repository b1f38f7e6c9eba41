"""All that the package needs of Keras's internals. Look here first if a new Keras breaks the tests.

Keras tells a sequence neither who reads it nor why, so that is read from the frames of the call stack. It also has no
hook inside a step. So `Steps` takes the place of a model's step function, and changes attributes only during a step.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol

import keras

from keras_buckets.patching import Patch, outwards, patched

_ADAPTER_MODULE = "keras.src.trainers.data_adapters.py_dataset_adapter"
_LOOPS = ("fit", "evaluate", "predict")


def _in_keras(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("keras.")


def _loop_frames(innermost: FrameType) -> Iterator[FrameType]:
    return (frame for frame in outwards(innermost) if frame.f_code.co_name in _LOOPS and _in_keras(frame))


def _adapter_in(frame: FrameType) -> Any:
    return getattr(frame.f_locals.get("epoch_iterator"), "data_adapter", None)


def calling_adapter() -> Any:
    """The object through which the calling `fit`, validation, `evaluate` or `predict` reads, if one is calling."""
    for frame in outwards(sys._getframe(1)):
        if frame.f_globals.get("__name__") == _ADAPTER_MODULE and "self" in frame.f_code.co_varnames:
            return frame.f_locals["self"]
    return None


def is_training(adapter: Any) -> bool:
    """Whether a `fit` that is running now, in any thread, takes its training batches from `adapter`."""
    frames = (frame for innermost in sys._current_frames().values() for frame in _loop_frames(innermost))
    return adapter is not None and any(f.f_code.co_name == "fit" and _adapter_in(f) is adapter for f in frames)


class KerasCall(NamedTuple):
    adapter: Any
    # `"fit"`, `"evaluate"`, which includes validation, or `"predict"`. It is `None` for another consumer.
    kind: str | None = None
    model: Any = None
    callbacks: Sequence[Any] = ()  # Those that the user gave.
    validation: Any = None  # What `fit` got as `validation_data`.


def starting_call() -> KerasCall | None:
    """Return the call whose adapter is being made by the caller, if one is. Each call begins by making one."""
    frames = (frame for frame in outwards(sys._getframe(1)) if frame.f_globals.get("__name__") == _ADAPTER_MODULE)
    if (made := next(frames, None)) is None or made.f_code.co_name != "__init__":
        return None
    adapter = made.f_locals["self"]
    if (frame := next(_loop_frames(made), None)) is None:
        return KerasCall(adapter)
    found, kind = frame.f_locals, frame.f_code.co_name
    callbacks = getattr(found.get("callbacks"), "callbacks", found.get("callbacks"))
    kind = "evaluate" if "epoch_iterator" in found else kind  # `fit` makes the adapter of its validation second.
    return KerasCall(adapter, kind, found["self"], keras.tree.flatten(callbacks), found.get("validation_data"))


def calling_model() -> Any:
    """The model whose `fit` is the caller, found by any means, or `None`."""
    frames = (frame for frame in outwards(sys._getframe(1)) if frame.f_code.co_name == "fit" and _in_keras(frame))
    return next((each for frame in frames for each in frame.f_locals.values() if isinstance(each, keras.Model)), None)


class Progress(NamedTuple):
    """Where a `fit` is. `steps` are those of one of its epochs."""

    epoch: int
    steps: int
    steps_per_execution: int


def progress() -> Progress | None:
    """Where the calling `fit` is, if it has begun its first epoch and is not validating."""
    frame = next(_loop_frames(sys._getframe(1)), None)
    if frame is None or not {"epoch", "epoch_iterator"} <= (found := frame.f_locals).keys():
        return None
    return Progress(found["epoch"], found["epoch_iterator"].num_batches, found["epoch_iterator"].steps_per_execution)


def skip_shuffles(adapter: Any, epochs: int) -> None:
    """Make `fit` shuffle the batches as if so many of its epochs had gone before. Before 3.16 it has no such seed."""
    if hasattr(adapter, "_epoch"):
        adapter._epoch += epochs


class Change(Hashable, Protocol):
    """A way in which a step differs from Keras's own. Equal changes share their compiled programs."""

    def patches(self, model: Any) -> list[Patch]: ...


class Steps:
    """A model's `train_function` or `test_function`, with other changes for each call of Keras.

    Between two steps the model is as Keras made it, so nothing is left to undo after an error or Ctrl-C. A call that
    reads other data gets Keras's own step.
    """

    def __init__(self, model: Any, phase: str) -> None:
        self._model, self._phase = model, phase
        own = getattr(model, f"{phase}_function")
        self._made: dict[tuple[Change, ...], tuple[Any, list[Patch]]] = {} if own is None else {(): (own, [])}
        self._served: weakref.WeakKeyDictionary[Any, Callable[[], contextlib.AbstractContextManager[list[Change]]]]
        self._served = weakref.WeakKeyDictionary()
        self._once: list[Change] = []

    @classmethod
    def of(cls, model: Any, phase: str) -> "Steps":
        """Put one in place for the `phase` `"train"` or `"test"`, unless it is there."""
        if not isinstance(steps := getattr(model, f"{phase}_function"), cls):
            setattr(model, f"{phase}_function", steps := cls(model, phase))
        return steps

    def serve(self, adapter: Any, around: Callable[[], contextlib.AbstractContextManager[list[Change]]]) -> None:
        """Run each step of the call that reads through `adapter` within `around()`, which gives its changes."""
        self._served[adapter] = around

    def change_next_step(self, change: Change) -> None:
        self._once = [change]

    def __call__(self, *arguments: Any) -> Any:
        caller, once, self._once = sys._getframe(1), self._once, []
        methods = (each for each in outwards(caller) if _in_keras(each) and "self" in each.f_code.co_varnames)
        frame = next(methods, caller)
        adapter = _adapter_in(frame)
        with self._served[adapter]() if adapter in self._served else contextlib.nullcontext([]) as served:
            if (changes := (*served, *once)) not in self._made:
                patches = [patch for each in changes for patch in each.patches(self._model)]
                self._made[changes] = self._new_function(arguments[0]), patches
            function, patches = self._made[changes]
            with patched(patches):
                return function(*arguments)

    def _new_function(self, state: Any) -> Any:
        """Make Keras trace anew. JAX would find an old trace by the step's method, so it gets a new one."""
        model, step, function = self._model, f"{self._phase}_step", f"{self._phase}_function"
        own = getattr(model, step)

        def on_jax(state: Any, data: Any) -> Any:
            """A training step gets the optimizer's variables as its state. Here they show those values, too."""
            has_them = step == "train_step" and not _has_own_step(model)
            variables = zip(model.optimizer.variables, state[2], strict=True) if has_them else ()
            with patched([(variable, "_value", value) for variable, value in variables]):
                return own(state, data)

        patches: list[Patch] = []
        if keras.backend.backend() == "jax":  # Keras has moved the values into the state, but asks for their sharding.
            optimizer = model.optimizer.variables if step == "train_step" else []
            variables = [*model.trainable_variables, *model.non_trainable_variables]
            variables += [*optimizer, *model.metrics_variables]
            values = zip(variables, (value for part in state for value in part), strict=True)
            patches = [(model, step, on_jax), *((variable, "_value", value) for variable, value in values)]
        try:
            with patched(patches):
                getattr(model, f"make_{function}")(force=True)
            return getattr(model, function)
        finally:
            setattr(model, function, self)


def _has_own_step(model: Any) -> bool:
    return type(model).train_step is not keras.Model.train_step


def stepping_optimizer(model: Any) -> Any:
    """The optimizer, whose `iterations` and `learning_rate` a step can read; or `None` if the step is the user's."""
    return None if _has_own_step(model) else getattr(model.optimizer, "inner_optimizer", model.optimizer)


def schedule_of(optimizer: Any) -> Any:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule) else None


def batch_norm_layers(model: Any) -> tuple[Any, ...]:
    """The BatchNormalization layers that learn their statistics, in nested models too."""
    layers = model._flatten_layers()
    return tuple(each for each in layers if isinstance(each, keras.layers.BatchNormalization) and each.trainable)


def batch_moments(layer: Any, inputs: Any, mask: Any) -> tuple[Any, Any]:
    """The mean and the variance that a BatchNormalization layer would take from this batch."""
    mean, variance = layer._moments(inputs, mask)
    return keras.ops.reshape(mean, (-1,)), keras.ops.reshape(variance, (-1,))


def compiled_metrics(model: Any) -> Any:
    """The object that updates the `metrics` and `weighted_metrics` of `compile`, or `None` if there are none."""
    return model._compile_metrics


class MetricInput(NamedTuple):
    """One of the `compiled_metrics`, with its output's part of a batch. A `plain` one is not in `weighted_metrics`."""

    metric: Any
    plain: bool
    y_true: Any
    y_pred: Any
    weights: Any

    def values(self) -> Any:
        """What the metric takes the mean of, if it wraps a function, or else `None`."""
        if not isinstance(self.metric, keras.metrics.MeanMetricWrapper):
            return None
        return self.metric._fn(self.y_true, self.y_pred, **self.metric._fn_kwargs)


def metric_inputs(metrics: Any, y_true: Any, y_pred: Any, weights: Any) -> Iterator[MetricInput]:
    """Deal a batch out to each of the `compiled_metrics`."""
    if not metrics.built:
        metrics.build(y_true, y_pred)
    truths, outputs, weights = (metrics._flatten_y(each) for each in (y_true, y_pred, weights))
    weights = weights if len(weights) >= len(truths) else weights[:1] * len(truths)
    for plain, lists in ((True, metrics._flat_metrics), (False, metrics._flat_weighted_metrics)):
        for listed, *parts in zip(lists, truths, outputs, weights, strict=False):
            yield from (MetricInput(each, plain, *parts) for each in (listed.metrics if listed else ()))


def loss_tracker(model: Any) -> Any:
    """The `Mean` of the loss, in which each batch counts by its rows."""
    return model._loss_tracker


def output_loss_trackers(model: Any) -> list[Any]:
    """The `Mean` of each output's loss, if there are several. A batch counts by its rows if their number is static."""
    return list(model._compile_loss.metrics if model._compile_loss else ())


def synchronises_torch_ranks(model: Any, *, training: bool) -> bool:
    """Whether Keras joins the gradients and metrics of several PyTorch processes, or the user's own step may."""
    return hasattr(model, "ddp_model") or (training and _has_own_step(model))


def made_by(output: Any) -> Iterator[Any]:
    """The chain of operations with one input that led to a symbolic tensor, last first, in nested models too."""
    while (history := getattr(output, "_keras_history", None)) is not None:
        operation, node, index = history
        if isinstance(operation, keras.Model) and (inner := symbolic_outputs(operation)):
            output = inner[index]
            continue
        yield operation
        inputs = operation._inbound_nodes[node].input_tensors
        output = inputs[0] if len(inputs) == 1 else None


def symbolic_outputs(model: Any) -> list[Any]:
    """The outputs of a functional or sequential model. A subclassed model has none."""
    try:
        return list(model.outputs or ())
    except (AttributeError, ValueError):
        return []
