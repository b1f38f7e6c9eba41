"""What the tasks of keeping_shape.py share: a run's description, and training that is scored against its own clock."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

Curve = list[tuple[float, float]]  # The seconds of training so far and the score, at several points of one run.
POINTS = 6
WARM_UP = 0.05


class Run(NamedTuple):
    """One training. With `validate` it is scored on validation data, and otherwise on test data."""

    way: str
    setting: tuple[tuple[str, Any], ...]
    seed: int
    validate: bool
    share: float = 1  # Of the task's time.

    def get(self, name: str) -> Any:
        return dict(self.setting)[name]


class Stopwatch:
    """Counts the processor time of this process, which includes its loader's, and leaves out that of scoring."""

    def __init__(self, score: Callable[[], float]) -> None:
        self._score, self._start = score, time.process_time()
        self.curve: Curve = []

    def seconds(self) -> float:
        return time.process_time() - self._start

    def add_point(self) -> None:
        seconds = self.seconds()
        self.curve.append((seconds, self._score()))
        self._start = time.process_time() - seconds


def rate_at(share: float, peak: float) -> float:
    """The learning rate rises for the first twentieth of a run, and then falls to zero along a cosine."""
    return peak * min(share / WARM_UP, 1) * (1 + np.cos(np.pi * min(share, 1))) / 2


def fit_for(seconds: float, model: keras.Model, seq: Any, run: Run, score: Callable[[], float]) -> Curve:
    """Train for a time instead of a number of epochs, so that a faster way of batching takes more steps."""
    watch, points = Stopwatch(score), 1 if run.validate else POINTS

    def before(batch: int, logs: Any = None) -> None:
        model.optimizer.learning_rate = rate_at(watch.seconds() / seconds, run.get("rate"))

    def after(batch: int, logs: Any = None) -> None:
        if watch.seconds() >= seconds * (len(watch.curve) + 1) / points:
            watch.add_point()
            model.stop_training = len(watch.curve) == points

    clock = keras.callbacks.LambdaCallback(on_train_batch_begin=before, on_train_batch_end=after)
    model.fit(seq, epochs=10**6, verbose=0, callbacks=[clock])
    return watch.curve
