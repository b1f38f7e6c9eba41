"""Freezing BatchNormalization during `fit`.

A batch of one shape is no random sample: the landscape pages, say, are mostly the turned ones. A model that is
normalised by each batch's own statistics never learns to cope with those of all images, which it gets at inference.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_buckets.checks import finite_number
from keras_buckets.errors import InputError, warn
from keras_buckets.load.nested import leaves, mapped, to_numpy


class FreezeBatchNorm(keras.callbacks.Callback):
    """See `BucketSequence.batch_norm_callback`. `inputs` gives the `x` of some batches that stand for all.

    The layers stay `trainable`, so the model keeps its variables and the optimizer its state. Only their `call` is
    replaced, and only while `fit` runs.
    """

    def __init__(self, inputs: Callable[[], Iterable[Any]], after: float) -> None:
        super().__init__()
        if not 0 <= finite_number("after", after) <= 1:
            raise InputError(f"after is a share of the epochs, from 0 to 1, not {after!r}.")
        self._inputs, self._after, self._frozen = inputs, after, False
        self._layers: list[Any] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self._thaw()  # An earlier `fit` may have ended in an error.
        every = self.model._flatten_layers()
        self._layers = [each for each in every if isinstance(each, keras.layers.BatchNormalization) and each.trainable]
        if not self._layers:
            warn("batch_norm_callback has nothing to do: the model has no trainable BatchNormalization layer.")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch >= self._first_frozen_epoch() and self._layers and not self._frozen:
            if epoch == self._first_frozen_epoch():  # A run that resumes later has been measured already.
                self._measure()
            self._frozen = True
            _set_mode(self._layers, training=False)
            _trace_again(self.model)

    def on_train_end(self, logs: Any = None) -> None:
        if self._layers and self._first_frozen_epoch() == self.params["epochs"]:
            self._measure()
        self._thaw()

    def _first_frozen_epoch(self) -> int:
        return round(self._after * int(self.params["epochs"]))

    def _thaw(self) -> None:
        if self._frozen:
            self._frozen = False
            _set_mode(self._layers, training=None)
            _trace_again(self.model)

    def _measure(self) -> None:
        """Give each layer the mean and variance of all batches together, which includes the spread of their means."""
        layers = [layer for layer in self._layers if not getattr(layer, "renorm", False)]
        variables = [variable for layer in layers for variable in (layer.moving_mean, layer.moving_variance)]
        sums, rows = [np.zeros(variable.shape) for variable in variables], 0
        with _keeping_only_the_last_batch(layers):
            forward = _forward_pass(self.model, variables)
            for x in self._inputs():
                values, count = [np.asarray(to_numpy(each), np.float64) for each in forward(x)], len(leaves(x)[0])
                for at in range(0, len(values), 2):
                    sums[at] += count * values[at]
                    sums[at + 1] += count * (values[at + 1] + values[at] ** 2)
                rows += count
        for at in range(0, len(variables) if rows else 0, 2):
            variables[at].assign(mean := sums[at] / rows)
            variables[at + 1].assign(np.maximum(sums[at + 1] / rows - mean**2, 0))


def _set_mode(layers: list[Any], *, training: bool | None) -> None:
    """Make the layers behave as in training or as at inference, whatever they are told. `None` undoes that."""

    def forced(layer: Any) -> Any:
        return lambda *arguments, **keywords: type(layer).call(layer, *arguments, **{**keywords, "training": training})

    for layer in layers:
        vars(layer).pop("call", None)
        if training is not None:
            vars(layer)["call"] = forced(layer)


@contextlib.contextmanager
def _keeping_only_the_last_batch(layers: list[Any]) -> Iterator[None]:
    momenta = [layer.momentum for layer in layers]
    try:
        _set_mode(layers, training=True)
        for layer in layers:
            layer.momentum = 0.0
        yield
    finally:
        _set_mode(layers, training=None)
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum


def _forward_pass(model: Any, variables: list[Any]) -> Callable[[Any], list[Any]]:
    """A function that runs the model without dropout, and gives the values that `variables` would then have."""
    weights = [
        [variable.value for variable in each] for each in (model.trainable_variables, model.non_trainable_variables)
    ]
    places = {id(variable): at for at, variable in enumerate(model.non_trainable_variables)}

    def run(weights: Any, x: Any) -> list[Any]:
        mode = {"training": False} if model._call_has_training_arg else {}
        _, updated = model.stateless_call(*weights, x, **mode)
        return [updated[places[id(variable)]] for variable in variables]

    if keras.backend.backend() == "jax":
        import jax

        compiled = jax.jit(run)
        return lambda x: list(compiled(weights, x))

    def eagerly(x: Any) -> list[Any]:
        with _without_gradients():
            return run(weights, mapped(keras.ops.convert_to_tensor, x))

    return eagerly


def _without_gradients() -> Any:
    if keras.backend.backend() != "torch":
        return contextlib.nullcontext()
    import torch

    return torch.no_grad()


def _trace_again(model: Any) -> None:
    """Make Keras compile its steps again, because a compiled step keeps the layers' earlier behaviour.

    JAX would find its old trace again by the step's method, so that method is replaced by a new function.
    """
    own = vars(model).get("train_step")
    vars(model)["train_step"] = functools.partial(model.train_step)
    try:
        model.make_train_function(force=True)
    finally:
        del vars(model)["train_step"]
        vars(model).update({} if own is None else {"train_step": own})
