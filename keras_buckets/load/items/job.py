"""The workers' part in loading any dataset: fetch, collate, and hand the arrays over outside the pickle."""

import collections
import contextlib
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from keras_buckets.arrays import ALIGNMENT, mapped, oriented_size, rebuilt
from keras_buckets.errors import InputError, WorkerError
from keras_buckets.load.sample import Sample, SampleJob
from keras_buckets.load.transforms import Pipelines, reseed_generators
from keras_buckets.pixels.decode import RefBlock
from keras_buckets.plan.warp import TURNS, whole
from keras_buckets.workers.process import Buffer, RunsIn

_loader = threading.local()


class Draw(int):
    """A row number from a sampler, which also says for which seed and epoch it was drawn."""

    seed: int
    epoch: int
    repeat: int  # How many passes over this epoch were broken off before.
    table_length: int  # The number of rows in the sampler's table.

    def __new__(cls, row: int, seed: int, epoch: int, repeat: int, table_length: int) -> "Draw":
        draw = super().__new__(cls, row)
        draw.seed, draw.epoch, draw.repeat, draw.table_length = seed, epoch, repeat, table_length
        return draw

    def __reduce__(self) -> tuple[Any, ...]:
        return Draw, (int(self), self.seed, self.epoch, self.repeat, self.table_length)


@contextlib.contextmanager
def reading_for(seed: int, epoch: int, row: int) -> Iterator[None]:
    """Within this, the package's datasets know the loader's seed and epoch, however deeply they are wrapped."""
    before, _loader.draw = getattr(_loader, "draw", None), (seed, epoch, row)
    try:
        yield
    finally:
        _loader.draw = before


def loader_is_reading() -> bool:
    return getattr(_loader, "draw", None) is not None


class Draws:
    """Finds the seed and the draw for each read of one dataset."""

    def __init__(self) -> None:
        self._reads: collections.Counter[int] = collections.Counter()
        self._pid = os.getpid()

    def draw_for(self, key: Any, row: int) -> tuple[int, tuple[int, int, int]]:
        """The seed and (epoch, row, repeat) for `dataset[key]`, which is `row`."""
        if isinstance(key, Draw):
            return key.seed, (key.epoch, row, key.repeat)
        if loader_is_reading():
            seed, epoch, outer_row = _loader.draw
            return seed, (epoch, row, 0 if outer_row == row else outer_row + 1)  # A wrapper may list a row twice.
        # Nobody says the epoch, so each read of a row counts as one. Every worker process counts for itself, and
        # therefore needs a seed of its own.
        epoch = self._reads[row]
        self._reads[row] += 1
        data = sys.modules.get("torch.utils.data")
        worker = None if data is None else data.get_worker_info()
        seed = worker.seed if worker is not None else 0 if os.getpid() == self._pid else os.getpid()
        return seed, (epoch, row, 0)


def stack_collate(items: Sequence[Any]) -> Any:
    """Stack a list of `items` into a batch of NumPy arrays. An item may nest tuples, lists and dicts.

    >>> stack_collate([(np.zeros(2), {"label": 1}), (np.ones(2), {"label": 0})])[1]
    {'label': array([1, 0])}
    """
    first = items[0]
    if isinstance(first, Mapping | tuple | list):
        keys = list(first) if isinstance(first, Mapping) else range(len(first))
        for number, item in enumerate(items):
            alike = isinstance(item, Mapping if isinstance(first, Mapping) else (tuple, list))
            if not alike or set(item if isinstance(item, Mapping) else range(len(item))) != set(keys):
                raise InputError(f"Items 0 and {number} of a batch differ in structure, so they cannot be stacked.")
        return rebuilt(first, [stack_collate([item[key] for item in items]) for key in keys])
    arrays = [np.asarray(item) for item in items]
    shapes = sorted({array.shape for array in arrays})
    if len(shapes) > 1:
        problem = f"A batch holds arrays of shapes {', '.join(map(str, shapes[:6]))}, which cannot be stacked."
        raise InputError(f"{problem} Size them in the transform, or pass group_by_shape=True with an ImageDataset.")
    return np.stack(arrays)


def _as_array(value: Any) -> Any:
    return np.asarray(value) if hasattr(value, "__array__") else value


class ItemFetcher:
    """Reads a user's dataset. Its pipelines are seeded for each item, lest all workers draw the same numbers."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._hidden = dataset, Pipelines(dataset)

    def start(self, runs_in: RunsIn) -> None:
        if runs_in is RunsIn.PROCESS:
            reseed_generators(self._dataset)

    def items(self, keys: Sequence[Any], rows: Sequence[int], seed: int, epoch: int) -> list[Any]:
        """`dataset[key]` for each key. `rows` names them in messages and random streams."""
        items = []
        for key, row in zip(keys, rows, strict=True):
            try:
                with reading_for(seed, epoch, row), self._hidden.seeded(seed, (epoch, row)):
                    items.append(self._dataset[key])
            except Exception as error:
                where = f"row {key}" if np.ndim(key) == 0 else f"the batch that begins with row {row}"
                raise WorkerError(f"{where}: the dataset raised {type(error).__name__}: {error}") from error
        return items


class ImageFetcher(SampleJob):
    """Reads the images of an `ImageDataset`, without the dataset's table."""

    def items(self, block: RefBlock, labels: Any, seed: int, epoch: int, repeat: int = 0) -> list[Any]:
        """Images of any size, each with its part of the `labels` if there are any."""
        images = []
        for ref in block.refs():
            warp = whole(ref.size, TURNS[ref.turn], oriented_size(ref.stored_size, TURNS[ref.turn]))
            sample = Sample(ref, [self.decoder.read(ref)], warp, None, seed, (epoch, ref.row, repeat))
            images += self.make_sample(sample)
        if isinstance(labels, dict):
            labels = [dict(zip(labels, row, strict=True)) for row in zip(*labels.values(), strict=True)]
        return images if labels is None else list(zip(images, labels, strict=True))


class DatasetJob:
    """A task is the arguments of `fetcher.items`. Without a `collate`, the one item is the batch.
    The result is the size of buffer that the batch wanted, and the batch for `unpack`."""

    def __init__(self, fetcher: ItemFetcher | ImageFetcher, collate: Callable[[list[Any]], Any] | None) -> None:
        self._fetcher, self._collate = fetcher, collate
        self._remote = False

    def start(self, runs_in: RunsIn) -> None:
        self._remote = runs_in is RunsIn.PROCESS
        self._fetcher.start(runs_in)

    def __call__(self, task: tuple[Any, ...], buffer: Buffer) -> tuple[int, Any, list[Any] | None]:
        items = self._fetcher.items(*task)
        batch = mapped(_as_array, items[0]) if self._collate is None else self._collate(items)
        if not self._remote:
            return 0, batch, None
        arrays: list[pickle.PickleBuffer] = []
        # cloudpickle, because the items may be of a class from the user's script, which a worker cannot name.
        skeleton = cloudpickle.dumps(batch, protocol=5, buffer_callback=arrays.append)
        places: list[Any] = []
        end = 0
        for array in map(pickle.PickleBuffer.raw, arrays):
            if end + len(array) <= len(buffer):
                buffer[end : end + len(array)] = np.frombuffer(array, np.uint8)
                places.append(slice(end, end + len(array)))
            else:  # The batch travels in the pickle until the buffers have grown large enough for it.
                places.append(bytearray(array))
            end += -(-len(array) // ALIGNMENT) * ALIGNMENT
        return end, skeleton, places


def unpack(result: tuple[int, Any, list[Any] | None], buffer: Buffer) -> Any:
    _, batch, places = result
    if places is None:
        return batch
    return pickle.loads(batch, buffers=[buffer[place] if isinstance(place, slice) else place for place in places])
