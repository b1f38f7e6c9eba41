"""A data loader for JAX loops."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from keras_buckets.errors import InputError, one_of, whole_number
from keras_buckets.feed.compiled import make_room, refuse_too_many_programs
from keras_buckets.feed.jax.device import one_ahead
from keras_buckets.feed.jax.samplers import BatchSampler, RandomSampler, SequentialSampler, jax, seed_of
from keras_buckets.feed.ranks import torch_engine
from keras_buckets.feed.trainers import EpochSetter, is_under_a_trainer
from keras_buckets.load.items.arrays import ArrayDataset, ImageDataset
from keras_buckets.load.items.job import DatasetJob, ItemFetcher, stack_collate, unpack
from keras_buckets.options import PlanOptions, ProcessOptions
from keras_buckets.plan.base import Plan
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.state import Cursor, Resumable, fingerprint
from keras_buckets.workers.pool import Closing, Pool


class JaxDataLoader(Resumable, Closing):
    """Batches of NumPy arrays from any dataset, for a JAX loop. Each pass over it is the next epoch.

    Args:
        dataset: Any object with `__len__` and `__getitem__`, such as an `ImageDataset`, an `ArrayDataset` or a PyTorch
            dataset.
        rng_key: A JAX key. Together with the epoch, it decides the order and the augmentation.
        batch_size: The most items in a batch. With `None`, whatever the sampler gives goes to the dataset as it is. For
            a `BatchSampler`, that is an array of rows.
        shuffle: Whether each epoch has a new order, from a `RandomSampler` with the key. For an `ArrayDataset`, and
            with `group_by_shape`, NumPy shuffles with a seed from the key, which is much faster.
        collate_fn: A function that turns a list of items into a batch.
        num_workers: The number of worker processes. An `ArrayDataset` is always read in your own process, which is
            faster.
        drop_last: Whether the short last batch is left out. With `group_by_shape`, that applies to each shape.
        sampler: An object that gives the rows, in place of `shuffle`.
        group_by_shape: Whether the images of an `ImageDataset` are batched by their size.
        device: A device or a sharding. Each batch is put there before you ask for it.
        use_multiprocessing: With False, the workers are threads.
        max_queue_size: The number of batches that the workers read ahead.
    """

    def __init__(
        self,
        dataset: Any,
        rng_key: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        collate_fn: Callable[[list[Any]], Any] = stack_collate,
        num_workers: int = 0,
        drop_last: bool = False,
        *,
        sampler: Iterable[Any] | None = None,
        group_by_shape: bool = False,
        device: Any = None,
        use_multiprocessing: bool = True,
        max_queue_size: int = 10,
    ) -> None:
        if not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
            raise InputError(f"dataset needs __len__ and __getitem__, which a {type(dataset).__name__} lacks.")
        one_of("shuffle", shuffle, (True, False))
        if sampler is not None and (shuffle or group_by_shape):
            raise InputError("A sampler decides the order. Leave out shuffle and group_by_shape, or the sampler.")
        if isinstance(sampler, BatchSampler) and batch_size is not None:
            raise InputError("A BatchSampler makes the batches. Pass batch_size=None with it.")
        if batch_size is None and (drop_last or group_by_shape):
            raise InputError("drop_last and group_by_shape need a batch_size.")
        if group_by_shape and not isinstance(dataset, ImageDataset):
            raise InputError("group_by_shape needs the images' sizes, so the dataset must be a kb.ImageDataset.")
        self.dataset: Any = dataset
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self._seed, self._collate, self._device = seed_of(rng_key), collate_fn, device
        self._settings = (self._seed, self.batch_size, bool(shuffle), bool(drop_last), bool(group_by_shape))
        workers = whole_number("num_workers", num_workers, minimum=0)
        self._workers = ProcessOptions(workers=workers, use_multiprocessing=use_multiprocessing)
        self._workers = replace(self._workers, max_queue_size=max_queue_size)
        self._pool: Pool | None = None
        self._cursor, self._has_sampler = Cursor(), sampler is not None

        # A subclass's own __getitem__ must not be bypassed.
        getter, batched = type(dataset).__getitem__, batch_size is not None
        self._images = getter is ImageDataset.__getitem__ and (batched or isinstance(sampler, BatchSampler))
        stacks = collate_fn is stack_collate if batched else isinstance(sampler, BatchSampler)
        self._arrays = getter is ArrayDataset.__getitem__ and stacks
        self._sampler: Any
        if group_by_shape or (self._arrays and shuffle and len(dataset) >= (batch_size or 1)):
            options = PlanOptions(batch_size=batch_size, shuffle=shuffle, seed=self._seed, max_shapes=None)
            options = replace(options, remainder="drop") if drop_last else options
            if group_by_shape:
                self._sampler = cast(ImageDataset, dataset)._rows.make_plan(options)
                self._sampler.advise(compiling=True, where="kb.BucketLoader")
            else:
                self._sampler = BucketPlan.of_rows(len(dataset), options)
        else:
            if sampler is None:
                sampler = RandomSampler(dataset, rng_key) if shuffle else SequentialSampler(dataset)
            self._sampler = sampler if batch_size is None else BatchSampler(sampler, batch_size, drop_last)

    def __len__(self) -> int:
        return len(self._sampler)

    def _fingerprint(self, plan: Plan | None = None) -> str:
        content = None
        if isinstance(self.dataset, ArrayDataset):
            content = self.dataset._arrays.identity()
        elif isinstance(self.dataset, ImageDataset):
            content = self.dataset._rows.identity()
        sampler = getattr(self._sampler, "sampler", self._sampler)
        key = seed_of(sampler._first) if isinstance(sampler, RandomSampler) else None
        return fingerprint(self._settings, len(self.dataset), len(self), key, content)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            return EpochSetter(self) if name == "sampler" else object.__getattribute__(self, name)

    def __iter__(self) -> Iterator[Any]:
        if not self._has_sampler and torch_engine().ranks.world_size > 1 and is_under_a_trainer():
            raise InputError("A JaxDataLoader would give every rank all rows. Give the trainer a kb.BucketLoader.")
        if isinstance(self._sampler, BucketPlan) and self._sampler.options.shuffle:
            refuse_too_many_programs(self._sampler.compiled_shapes(), where="a kb.BucketLoader in its place")
        this = self._cursor.begin_pass()
        epoch, start = this.epoch, this.start
        if isinstance(self._sampler, BucketPlan):
            keys: Iterable[Any] = (self._sampler.step(epoch, index).rows for index in range(start, len(self)))
        else:
            if hasattr(self._sampler, "set_epoch"):
                self._sampler.set_epoch(epoch)
            keys = itertools.islice(self._sampler, start, None)
        batches: Iterator[Any]
        if self._arrays:
            batches = (self.dataset._arrays.batch(rows, self._seed, (epoch, at)) for at, rows in enumerate(keys, start))
        else:
            batches = self._from_workers(keys, epoch)
        yield from this.to_the_next_epoch(batches if self._device is None else one_ahead(map(self._put, batches)))

    def _from_workers(self, keys: Iterable[Any], epoch: int) -> Iterator[Any]:
        if self._pool is None or not self._pool.usable:
            fetcher = self.dataset._fetcher if self._images else ItemFetcher(self.dataset)
            job = DatasetJob(fetcher, self._collate if self._images or self.batch_size is not None else None)
            self._pool = Pool(job, self._workers, prefer_processes=True)
        for result, buffer in self._pool.map((self._task(key, epoch) for key in keys), grow=True):
            make_room()
            yield unpack(result, buffer)

    def _task(self, key: Any, epoch: int) -> tuple[Any, ...]:
        if self._images:
            return *self.dataset._task(key), self._seed, epoch
        if self.batch_size is None:
            key = key if isinstance(key, int | list) else np.asarray(key)  # No JAX array goes to a worker.
            return [key], [int(np.ravel(key)[0])], self._seed, epoch
        return key.tolist(), key.tolist(), self._seed, epoch

    def _put(self, batch: Any) -> Any:
        try:
            return jax.device_put(batch, self._device)
        except ValueError as error:
            way_out = "With a sharding, every batch must divide by the number of devices. Pass drop_last=True."
            raise InputError(f"A batch cannot be put on the device: {error}\n{way_out}") from error

    def close(self) -> None:
        """End the workers. Another pass starts them again."""
        if self._pool is not None:
            self._pool.close()
