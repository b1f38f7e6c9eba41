"""A finished batch, as named fields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_buckets.arrays import IntArray, oriented_size
from keras_buckets.fields.base import Weights
from keras_buckets.plan.step import Slots
from keras_buckets.plan.warp import Warp


@dataclass(frozen=True)
class BatchInfo:
    """What `map_batch` is told. Each field can be read as `info.rows` or as `info["rows"]`.

    Attributes:
        rows: The table position of each image. Filler has that of the row which it repeats.
        original_size: (n, 2): each image's height and width in the table.
        scale: (n, 2), as (x, y). A point of the image, after `turn`, lies at `point * scale + offset` in the batch.
        offset: (n, 2), as (x, y). It is negative where the image was cut.
        rng: A generator that depends only on the seed, the epoch, the batch and the rank.
    """

    rows: IntArray
    original_size: IntArray
    scale: NDArray[np.float32]
    offset: NDArray[np.float32]
    rng: np.random.Generator

    @classmethod
    def of(cls, rows: IntArray, warps: Sequence[Warp], rng: np.random.Generator) -> "BatchInfo":
        sizes = np.array([oriented_size(warp.size, warp.orientation) for warp in warps], np.int64).reshape(-1, 2)
        both = np.array([warp.scale_and_offset() for warp in warps], np.float32).reshape(-1, 2, 2)
        return cls(rows.copy(), sizes, both[:, 0].copy(), both[:, 1].copy(), rng)

    def in_slots(self, slots: Slots) -> "BatchInfo":
        """Under patch packing each array begins with (n, slots). An empty slot has the row -1, and zeros."""
        size, scale, offset = slots.spread(self.original_size), slots.spread(self.scale), slots.spread(self.offset)
        return BatchInfo(slots.spread(self.rows, -1), size, scale, offset, self.rng)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass
class Batch:
    """Each field is an array, or a dict of arrays such as boxes and their labels.

    Attributes:
        inputs: The image or its patches, the mask of its padding, and the further inputs.
        targets: The targets, if the table has any.
        weights: Those of each target, if the batches carry weights.
        row_weights: Those of the rows or slots, if the batches carry weights.
        info: Gives what `map_batch` is told.
    """

    inputs: dict[str, Any]
    targets: dict[str, Any]
    weights: dict[str, Weights]
    row_weights: Weights | None
    info: Callable[[], BatchInfo]
