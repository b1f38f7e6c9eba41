"""Where a step's arrays lie in its buffer."""

import math
from typing import NamedTuple

import numpy as np

from keras_buckets.pixels.arrays import Pixels
from keras_buckets.workers.job import Buffer
from keras_buckets.workers.pool import ALIGNMENT


class ArraySpec(NamedTuple):
    """One row's array as a worker sees it. With `planar`, its last axis comes first in memory."""

    shape: tuple[int, ...]
    dtype: str
    planar: bool = False

    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Layout:
    """One array for each spatial field, each with `rows` rows, one after the other."""

    def __init__(self, rows: int, specs: tuple[ArraySpec, ...]) -> None:
        self.specs, self.size = specs, 0
        self._places = []
        for spec in specs:
            shape = (spec.shape[-1], *spec.shape[:-1]) if spec.planar else spec.shape
            self._places.append(((rows, *shape), np.dtype(spec.dtype), self.size))
            self.size += -(-rows * spec.size() // ALIGNMENT) * ALIGNMENT

    def arrays(self, buffer: Buffer) -> list[Pixels]:
        """The arrays as a batch holds them."""
        return [np.ndarray(shape, dtype, buffer, offset) for shape, dtype, offset in self._places]

    def rows_to_fill(self, buffer: Buffer) -> list[Pixels]:
        """The same memory, with each row in the shape of its spec."""
        arrays = zip(self.arrays(buffer), self.specs, strict=True)
        return [np.moveaxis(array, 1, -1) if spec.planar else array for array, spec in arrays]
