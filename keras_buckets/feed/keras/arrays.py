"""The Keras sequence of tables in memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_buckets.errors import InputError
from keras_buckets.feed.keras.base import EpochSequence, with_text_as_tensors
from keras_buckets.feed.keras.clock import Consumer
from keras_buckets.feed.keras.reports import TrueReports
from keras_buckets.feed.ranks import Engine, keras_engine
from keras_buckets.load.items.arrays import Arrays
from keras_buckets.load.pipelines import is_random
from keras_buckets.nested import is_text
from keras_buckets.options import PlanOptions
from keras_buckets.plan.base import Plan
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.state import fingerprint


class ArraySequence(EpochSequence):
    """Batches of rows from arrays in memory, for Keras.

    It has no workers, because taking the rows is quicker than handing them over. If several devices train together, the
    batches are divided among them and carry weights, as those of `BucketSequence` do.

    Args:
        x: The inputs, as an array, a memory-mapped array, a DataFrame, or a tuple or dict of those.
        y: The targets in the same form, if there are any.
        batch_size: The most rows in a batch, for each process.
        shuffle: Whether each epoch mixes the rows. `model.predict` always gets them in order.
        seed: Together with the epoch, it decides the order and the transform's `rng`.
        transform: A function that takes a whole batch's `x` and returns the new `x`. It may have a parameter `rng`.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        batch_size: int = 256,
        shuffle: bool = True,
        seed: int = 0,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        self._arrays = Arrays(x, y, transform)
        if not len(self._arrays):
            raise InputError("x has no rows, so there is no batch to give.")
        self._has_text = any(is_text(array) for array in self._arrays.named().values())
        self._options = PlanOptions(batch_size=batch_size, shuffle=shuffle, seed=seed)
        self._set_plan(keras_engine(), 0)

    def _set_plan(self, engine: Engine, epoch: int) -> None:
        self._plan, self._engine = BucketPlan.of_rows(len(self._arrays), self._options, engine.ranks), engine
        self._begin_at_epoch(epoch)

    def _plan_for(self, engine: Engine) -> None:
        self._set_plan(engine, self._cursor.epoch)

    def _fingerprint(self, plan: Plan | None = None) -> str:
        return fingerprint(*(plan or self._plan).identity(), self._arrays.identity())

    def _in_table_order(self, model: Any) -> Plan:
        plan, transform = self._plan.every_row_once(self._engine.ranks, full=False, crop=False), self._arrays.transform
        if plan.weight > 1 or plan.ranks.world_size > 1:
            problem = "These rows are divided among devices, so model.predict would not give each once and in order."
            raise InputError(f"{problem} Give model.predict the arrays themselves.")
        if transform is not None and is_random(transform, self._arrays.trials):
            raise InputError("The transform is random, so the predictions would be too. Leave it out.")
        return plan

    def _reports(self) -> TrueReports | None:
        return TrueReports(self._plan.weight, per_pixel=False) if self._plan.weight > 1 else None

    def _batch_at(self, consumer: Consumer, epoch: int, index: int, upcoming: Sequence[int]) -> Any:
        step = (consumer.ordered or self._cursor.plan_in(epoch) or self._plan).step(epoch, index)
        batch = self._arrays.batch(step.rows, self._options.seed, (epoch, index, self._engine.ranks.rank))
        if self._arrays.y is None:
            return (batch,)
        if not self._plan.may_fill:
            return batch
        x, y = batch
        weights = self._plan.weights(len(step.rows), np.arange(len(step.rows)) < step.real)
        if isinstance(y, dict):
            return x, y, dict.fromkeys(y, weights)
        return x, y, (weights,) * len(y) if isinstance(y, tuple) else weights

    def _for_keras(self, batch: Any) -> Any:
        batch = super()._for_keras(batch)
        return with_text_as_tensors(batch) if self._has_text else batch
