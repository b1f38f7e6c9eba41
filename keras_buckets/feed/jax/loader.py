"""A data loader for JAX loops."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Self

import numpy as np

from keras_buckets.checks import one_of, whole_number
from keras_buckets.errors import InputError
from keras_buckets.feed.jax.samplers import BatchSampler, RandomSampler, SequentialSampler, jax, seed_of
from keras_buckets.feed.state import Resumable, fingerprint
from keras_buckets.load.items.arrays import ArrayDataset
from keras_buckets.load.items.images import ImageDataset
from keras_buckets.load.items.job import DatasetJob, ItemFetcher, stack_collate, unpack
from keras_buckets.load.pool.pool import Pool, WorkerOptions
from keras_buckets.plan.advice import advise
from keras_buckets.plan.buckets import Plan, PlanOptions

_ON_DEVICE = 2


class JaxDataLoader(Resumable):
    """Batches of NumPy arrays from any object with `__len__` and `__getitem__`. Each pass is the next epoch.

    Args:
        dataset: An `ImageDataset`, an `ArrayDataset`, a PyTorch dataset, or your own.
        rng_key: Decides the order and the augmentation, with the epoch.
        batch_size: With `None`, what the sampler gives goes to the dataset as it is: an array of rows, if the
            sampler is a `BatchSampler`.
        shuffle: Use a `RandomSampler` with the key. For an `ArrayDataset`, and with `group_by_shape`, the
            permutation is NumPy's, seeded by the key: JAX's would take longer than the whole epoch.
        collate_fn: From a list of items to a batch.
        num_workers: Persistent worker processes. An `ArrayDataset` is read in the caller, which is faster.
        drop_last: Leave out the short last batch; with `group_by_shape`, that of each shape.
        sampler: Gives the rows, in place of `shuffle`.
        group_by_shape: Batch an `ImageDataset` by the size of its images.
        device: A device or sharding. Batches are put there ahead of use.
        use_multiprocessing: False makes the workers threads.
        max_queue_size: Batches that workers read ahead.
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
        self._workers = WorkerOptions(
            whole_number("num_workers", num_workers, minimum=0), use_multiprocessing, max_queue_size
        )
        self._pool: Pool | None = None
        self._begun = False

        # A subclass's own __getitem__ must not be bypassed.
        getter, batched = type(dataset).__getitem__, batch_size is not None
        self._images = getter is ImageDataset.__getitem__ and (batched or isinstance(sampler, BatchSampler))
        self._arrays = getter is ArrayDataset.__getitem__ and (
            collate_fn is stack_collate if batched else isinstance(sampler, BatchSampler)
        )
        self._sampler: Any
        if group_by_shape or (self._arrays and shuffle and len(dataset) >= (batch_size or 1)):
            options = PlanOptions(batch_size, shuffle, self._seed, remainder="drop" if drop_last else "keep")
            if group_by_shape:
                self._sampler = Plan(*self._image_sizes(), options)
                advise(self._sampler, compiling=False, thin=False)
            else:
                self._sampler = Plan.of_rows(len(dataset), options)
        else:
            if sampler is None:
                sampler = RandomSampler(dataset, rng_key) if shuffle else SequentialSampler(dataset)
            self._sampler = sampler if batch_size is None else BatchSampler(sampler, batch_size, drop_last)

    def _image_sizes(self) -> tuple[Any, Any]:
        return self.dataset._sources.heights, self.dataset._sources.widths

    def __len__(self) -> int:
        return len(self._sampler)

    def _fingerprint(self) -> str:
        data = self.dataset
        content = (
            data._sample()
            if isinstance(data, ArrayDataset)
            else data._sources.identity()
            if isinstance(data, ImageDataset)
            else None
        )
        sampler = getattr(self._sampler, "sampler", self._sampler)
        key = seed_of(sampler._first) if isinstance(sampler, RandomSampler) else None
        return fingerprint(self._settings, len(data), len(self), key, content)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. A place within it, from `load_state_dict`, is kept."""
        super().set_epoch(epoch)
        self._begun = False

    def __iter__(self) -> Iterator[Any]:
        if not self._resuming:
            self._epoch, self._batch = self._epoch + self._begun, 0
        self._begun, self._resuming = True, False
        epoch, start = self._epoch, self._batch
        if isinstance(self._sampler, Plan):
            keys: Iterable[Any] = (self._sampler.batch(epoch, index).rows for index in range(start, len(self)))
        else:
            if hasattr(self._sampler, "set_epoch"):
                self._sampler.set_epoch(epoch)
            keys = itertools.islice(self._sampler, start, None)
        batches: Iterator[Any]
        if self._arrays:
            batches = (self.dataset._batch(rows, self._seed, (epoch, index)) for index, rows in enumerate(keys, start))
        else:
            batches = self._from_workers(keys, epoch)
        return self._counted(batches if self._device is None else self._on_device(batches), epoch)

    def _counted(self, batches: Iterable[Any], epoch: int) -> Iterator[Any]:
        for batch in batches:
            self._batch += self._epoch == epoch
            yield batch
        if self._epoch == epoch:
            self._epoch, self._batch, self._begun = epoch + 1, 0, False

    def _from_workers(self, keys: Iterable[Any], epoch: int) -> Iterator[Any]:
        if self._pool is None or not self._pool.usable:
            fetcher = self.dataset._job if self._images else ItemFetcher(self.dataset)
            job = DatasetJob(fetcher, self._collate if self._images or self.batch_size is not None else None)
            self._pool = Pool(job, self._workers, prefer_processes=True)
        for result, buffer in self._pool.map((self._task(key, epoch) for key in keys), grow=True):
            yield unpack(result, buffer)

    def _task(self, key: Any, epoch: int) -> tuple[Any, ...]:
        if self._images:
            return self.dataset._sources.take(key), self.dataset._targets.take(key), self._seed, epoch
        if self.batch_size is None:
            key = key if isinstance(key, int | list) else np.asarray(key)  # No JAX array goes to a worker.
            return [key], [int(np.ravel(key)[0])], self._seed, epoch
        return key.tolist(), key.tolist(), self._seed, epoch

    def _on_device(self, batches: Iterable[Any]) -> Iterator[Any]:
        ahead: collections.deque[Any] = collections.deque()
        for batch in batches:
            try:
                ahead.append(jax.device_put(batch, self._device))
            except ValueError as error:
                raise InputError(
                    f"A batch cannot be put on the device: {error}\nWith a sharding, every batch must divide by the "
                    "number of devices: choose batch_size so, and pass drop_last=True."
                ) from error
            if len(ahead) >= _ON_DEVICE:
                yield ahead.popleft()
        yield from ahead

    def close(self) -> None:
        """End the workers. Another pass starts them anew."""
        if self._pool is not None:
            self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
