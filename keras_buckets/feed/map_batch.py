"""`map_batch=`, the user's function that changes a finished batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_buckets.arrays import IntArray
from keras_buckets.errors import InputError
from keras_buckets.nested import mapped, to_numpy
from keras_buckets.plan.step import Slots
from keras_buckets.plan.warp import Warp, oriented_size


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


def map_batch(function: Callable[..., Any], x: Any, y: Any, weights: Any, info: BatchInfo) -> tuple[Any, Any, Any]:
    """The new `x`, `y` and weights. Weights that the function gives multiply the loader's, so filler keeps none."""
    result = function(x, y, info)
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        found = f"{len(result)} things" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise InputError(f"map_batch must return (x, y) or (x, y, weights), but it returned {found}.")

    def checked(value: Any) -> Any:
        array = to_numpy(value)
        if array.shape[:1] != info.rows.shape[:1]:
            raise InputError(
                f"map_batch returned an array of shape {array.shape} for a batch of {len(info.rows)} rows. "
                "Each array must keep one entry for each row."
            )
        return array

    def converted(part: Any) -> Any:
        # A list that has an entry for each row, and holds no arrays, is a column and not a container of them.
        if isinstance(part, list) and len(part) == len(info.rows) and not any(hasattr(p, "shape") for p in part):
            return checked(np.array(part, object if isinstance(part[0], str) else None))
        if isinstance(part, dict):
            return {key: converted(each) for key, each in part.items()}
        return None if part is None else mapped(checked, part)

    x, y, own = map(converted, (*result, None)[:3])
    if own is not None:
        weights = mapped(lambda each: _product(each, weights), own)
    return x, y, weights


def _product(own: Any, ours: Any) -> Any:
    if ours is None:
        return own.astype(np.float32)
    return np.ascontiguousarray((own.T * ours.T).T, np.float32)  # Transposed, so that their first axes meet.
