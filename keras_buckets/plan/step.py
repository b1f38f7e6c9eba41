"""What a plan gives: the rows of each step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_buckets.arrays import IntArray, Size
from keras_buckets.checks import whole_number
from keras_buckets.errors import InputError


@dataclass(frozen=True)
class Ranks:
    """Says which share of each step this process gets. Its batches are split further over its `devices`."""

    rank: int = 0
    world_size: int = 1
    devices: int = 1

    def __post_init__(self) -> None:
        if whole_number("rank", self.rank, minimum=0) >= whole_number("world_size", self.world_size):
            raise InputError(f"rank counts from 0, so it must be below world_size={self.world_size}, not {self.rank}.")


ALONE = Ranks()


class Slots(NamedTuple):
    """Where the images of a step lie when they are packed as patches. Each array has an entry for each image.

    Attributes:
        shape: The rows of tokens in the batch, and the slots in each.
        token_rows: Which row of tokens holds the image.
        slots: Its number in that row, from 0.
        firsts: Its first token in that row.
        canvases: Its (height, width) in pixels, which are whole patches.
    """

    shape: tuple[int, int]
    token_rows: IntArray
    slots: IntArray
    firsts: IntArray
    canvases: IntArray

    def spread(self, values: NDArray[Any], empty: Any = 0) -> NDArray[Any]:
        """One value for each image, as an array whose first two axes are `shape`."""
        result = np.full((*self.shape, *values.shape[1:]), "" if values.dtype == object else empty, values.dtype)
        result[self.token_rows, self.slots] = values
        return result


class Step(NamedTuple):
    """One rank's part of one step. `rows[real:]` are filler: repeats that carry no weight.

    Under `balance`, `copies` tells apart the draws of one row, so that each gets its own augmentation.
    The images are resized by `scale`, which the `canvas` allows for. With `slots`, they are packed as patches, each
    has a canvas of its own, and the step's `canvas` is (tokens in a row, 1).
    """

    epoch: int
    rows: IntArray
    real: int
    copies: IntArray | None
    canvas: Size
    scale: float = 1.0
    slots: Slots | None = None

    def canvas_of(self, position: int) -> Size:
        if self.slots is None:
            return self.canvas
        return self.slots.canvases.item(position, 0), self.slots.canvases.item(position, 1)
