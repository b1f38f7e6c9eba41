"""Samplers with explicit keys."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from keras_buckets.arrays import IntArray
from keras_buckets.errors import InputError, optional_module, whole_number

jax = optional_module("jax", extra="jax")


def typed_key(rng_key: Any) -> Any:
    """Return a typed JAX key, whether the user gave a typed key or a legacy one."""
    dtype, shape = getattr(rng_key, "dtype", None), getattr(rng_key, "shape", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return rng_key
    if dtype == np.uint32 and shape is not None and len(shape) == 1:
        return jax.random.wrap_key_data(rng_key)
    raise InputError(f"rng_key must be one JAX key, such as jax.random.key(0), not {rng_key!r}.")


def seed_of(rng_key: Any) -> int:
    return int.from_bytes(np.asarray(jax.random.key_data(typed_key(rng_key)), ">u4").tobytes(), "big")


class SequentialSampler:
    """Gives the rows of the dataset `data_source` in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def _order(self) -> IntArray:
        return np.arange(len(self), dtype=np.int64)

    def __iter__(self) -> Iterator[int]:
        rows: list[int] = self._order().tolist()
        return iter(rows)


class RandomSampler(SequentialSampler):
    """Gives the rows of a dataset in a new order for each pass.

    Args:
        data_source: The dataset. Only its length is used.
        rng_key: A JAX key. Each pass does `key, subkey = jax.random.split(key)`, and then
            `jax.random.permutation(subkey, n)`.
    """

    def __init__(self, data_source: Sized, rng_key: Any) -> None:
        super().__init__(data_source)
        self._first = self._key = typed_key(rng_key)
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next pass."""
        if whole_number("epoch", epoch, minimum=0) < self._epoch:
            self._key, self._epoch = self._first, 0
        while self._epoch < epoch:
            self._split()

    def _split(self) -> Any:
        (self._key, subkey), self._epoch = jax.random.split(self._key), self._epoch + 1
        return subkey

    def _order(self) -> IntArray:
        return np.asarray(jax.random.permutation(self._split(), len(self)), np.int64)


class BatchSampler:
    """Groups the rows that another sampler gives into arrays.

    Args:
        sampler: Gives the rows one at a time.
        batch_size: The most rows in an array.
        drop_last: Whether a short last array is left out.
    """

    def __init__(self, sampler: Iterable[int], batch_size: int, drop_last: bool = False) -> None:
        self.sampler, self.batch_size, self.drop_last = (sampler, whole_number("batch_size", batch_size), drop_last)

    def __len__(self) -> int:
        rows = len(self.sampler)  # type: ignore[arg-type]
        return rows // self.batch_size if self.drop_last else -(-rows // self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Pass `epoch` on to the inner sampler, if that has epochs."""
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[IntArray]:
        size = self.batch_size
        if type(self.sampler).__iter__ is SequentialSampler.__iter__ and isinstance(self.sampler, SequentialSampler):
            order = self.sampler._order()
            batches = (order[start : start + size] for start in range(0, len(order), size))
        else:
            rows = iter(self.sampler)
            batches = (np.array(list(itertools.islice(rows, size)), np.int64) for _ in itertools.count())
        return itertools.takewhile(lambda batch: len(batch) >= (size if self.drop_last else 1), batches)
