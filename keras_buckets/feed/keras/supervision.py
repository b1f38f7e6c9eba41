"""What a sequence adds to each step of one `fit`, validation or `evaluate`."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import keras

from keras_buckets.errors import InputError
from keras_buckets.feed.keras.batch_norm import Cure, CureCallback
from keras_buckets.feed.keras.engine import keep_torch_ranks_together
from keras_buckets.feed.keras.reports import TrueReports
from keras_buckets.feed.keras_internals import Change, KerasCall, Steps, batch_norm_layers
from keras_buckets.feed.ranks import Engine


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
