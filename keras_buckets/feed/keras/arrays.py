"""The Keras sequence of tables in memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from keras_buckets.errors import InputError
from keras_buckets.feed.keras.base import EpochSequence
from keras_buckets.feed.ranks import Engine, keras_engine
from keras_buckets.feed.state import fingerprint
from keras_buckets.load.items.arrays import ArrayDataset
from keras_buckets.plan.buckets import Plan, PlanOptions


class ArraySequence(EpochSequence):
    """Batches of arrays, memmaps, DataFrames, or tuples and dicts of them, with one indexing call for each.

    Taking rows is quicker than handing them over, so there are no workers. Under a distribution, batches are
    sharded and carry weights, as those of `BucketSequence` do.

    Args:
        x: The inputs.
        y: The targets, if any.
        batch_size: Rows in a batch, on each rank.
        shuffle: Mix the rows anew in each epoch. Pass False for `model.predict`.
        seed: With the epoch, it decides the order and the transform's `rng`.
        transform: A vectorised function from a batch's `x` to the new `x`; it may have a parameter `rng`.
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
        self._data, self._labelled = ArrayDataset(x, y, transform=transform), y is not None
        if not len(self._data):
            raise InputError("x has no rows, so there is no batch to give.")
        self._options = PlanOptions(batch_size, shuffle, seed)
        self._set_plan(keras_engine(), 0)

    def _set_plan(self, engine: Engine, epoch: int) -> None:
        options = replace(self._options, rank=engine.rank, world_size=engine.world_size, devices=engine.devices)
        self._plan, self._engine = Plan.of_rows(len(self._data), options), engine
        self._start_clock(epoch)

    def _plan_for(self, engine: Engine) -> None:
        self._set_plan(engine, self._clock.epoch)

    def _fingerprint(self) -> str:
        return fingerprint(*self._plan.identity(), self._data._sample())

    def __getitem__(self, index: int) -> Any:
        epoch, index, _ = self._hand_out(index)
        rows, real, _, _ = self._plan.batch(epoch, index)
        batch = self._data._batch(rows, self._options.seed, (epoch, index, self._engine.rank))
        if not self._labelled:
            return (batch,)
        if not self._plan.may_fill:
            return batch
        weights = self._plan.weights(len(rows), np.arange(len(rows)) < real)
        x, y = batch
        return (
            x,
            y,
            dict.fromkeys(y, weights)
            if isinstance(y, dict)
            else (weights,) * len(y)
            if isinstance(y, tuple)
            else weights,
        )
