"""Where a step's arrays lie in its buffer."""

import math
from typing import NamedTuple

import numpy as np

from keras_buckets.arrays import ALIGNMENT, Array


class ArraySpec(NamedTuple):
    """One row's array as a worker sees it. With `planar`, its last axis comes first in memory."""

    shape: tuple[int, ...]
    dtype: str
    planar: bool = False

    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Layout(NamedTuple):
    """The arrays of each field that workers load, one after the other, each with so many `rows`."""

    rows: int
    specs: list[dict[str, ArraySpec]]

    def size(self) -> int:
        """In bytes."""
        return sum(self._room(spec) for field in self.specs for spec in field.values())

    def _room(self, spec: ArraySpec) -> int:
        return -(-self.rows * spec.size() // ALIGNMENT) * ALIGNMENT

    def arrays(self, buffer: Array, *, to_fill: bool = False) -> list[dict[str, Array]]:
        """The arrays as a batch holds them; or `to_fill`, with each row in the shape of its spec."""
        found, offset = [dict[str, Array]() for _ in self.specs], 0
        for arrays, field in zip(found, self.specs, strict=True):
            for name, spec in field.items():
                shape = (spec.shape[-1], *spec.shape[:-1]) if spec.planar else spec.shape
                array = np.ndarray((self.rows, *shape), spec.dtype, buffer, offset)
                arrays[name] = np.moveaxis(array, 1, -1) if to_fill and spec.planar else array
                offset += self._room(spec)
        return found
