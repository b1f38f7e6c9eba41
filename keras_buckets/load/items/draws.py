"""How a dataset that is read by row learns the seed and the epoch, so that its augmentation is new each time."""

import collections
import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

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
    """Whether the caller is within `reading_for`."""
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
