"""Where a step's arrays lie in its buffer."""

import functools
import math
from typing import NamedTuple

import numpy as np

from keras_buckets.arrays import ALIGNMENT, Array


class ArraySpec(NamedTuple):
    """One row's array as a worker sees it. With `planar`, its last axis comes first in memory."""

    shape: tuple[int, ...]
    dtype: str
    planar: bool = False


class Layout(NamedTuple):
    """The arrays of each field that workers load, one after the other, each with so many `rows`."""

    rows: int
    specs: list[dict[str, ArraySpec]]

    def size(self) -> int:
        """In bytes."""
        return sum([_room(self.rows, spec) for field in self.specs for spec in field.values()])

    def arrays(self, buffer: Array, *, to_fill: bool = False) -> list[dict[str, Array]]:
        """The arrays as a batch holds them; or `to_fill`, with each row in the shape of its spec."""
        found, offset = list[dict[str, Array]](), 0
        for field in self.specs:
            found.append(arrays := {})
            for name, spec in field.items():
                shape = (spec.shape[-1], *spec.shape[:-1]) if spec.planar else spec.shape
                array = np.ndarray((self.rows, *shape), spec.dtype, buffer, offset)
                arrays[name] = array.transpose(0, 2, 3, 1) if to_fill and spec.planar else array
                offset += _room(self.rows, spec)
        return found


@functools.lru_cache(maxsize=4096)
def _room(rows: int, spec: ArraySpec) -> int:
    return -(-rows * math.prod(spec.shape) * np.dtype(spec.dtype).itemsize // ALIGNMENT) * ALIGNMENT
