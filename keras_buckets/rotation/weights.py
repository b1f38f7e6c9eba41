"""The sizes of the rotation network, and its weights as plain arrays.

Every filter exists in four turned copies that share their weights. Turning a page therefore only moves the four scores
round by one place. So the network can learn from upright pages alone, what it learns of one angle holds for all four,
and blank paper gets four equal scores.
"""

from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

SHIPPED = Path(__file__).with_name("weights.npz")
TURNS, MAX_SIDE = 4, 1600
# The filters (before they are turned), the kernel's side and the stride. Together they see 72 pixels at a time.
CONVOLUTIONS = [(8, 6, 3), (16, 3, 2), (32, 3, 2), (32, 3, 1), (96, 3, 2), (64, 1, 1), (1, 1, 1)]
TILE, PLACES = 120, 9  # The side of the squares that the network reads, and the places in one that it scores.
FAINTEST = 6.0  # The contrast of each tile is made equal, unless it is as low as this many shades of grey.


def turned_copies(shape: tuple[int, ...], side: int) -> np.ndarray:
    """For each weight of a whole kernel, its place in the flattened kernel of `shape`, which has a column for each
    filter. A turned filter reads the channels that are turned as far."""
    places = np.arange(np.prod(shape)).reshape(side, side, -1, shape[1])
    shift = places.shape[2] // TURNS
    return np.concatenate([np.roll(np.rot90(places, turn), turn * shift, axis=2) for turn in range(TURNS)], axis=3)


class Weights(NamedTuple):
    """Each convolution's kernel and bias, the factor from scores to probabilities, and the pages' longest side."""

    arrays: list[np.ndarray]
    sharpness: float
    max_side: int = MAX_SIDE

    @classmethod
    def read(cls, file: Path | IO[bytes] = SHIPPED) -> "Weights":
        with np.load(file) as stored:
            *arrays, sharpness, max_side = stored.values()
        return cls(arrays, float(sharpness), int(max_side))

    def write(self, file: IO[bytes]) -> None:
        np.savez(file, *self.arrays, self.sharpness, self.max_side)

    def layers(self) -> list[tuple[np.ndarray, np.ndarray, int]]:
        """The whole kernel, the whole bias and the stride of each convolution."""
        return [
            (kernel.ravel()[turned_copies(kernel.shape, side)], np.tile(bias, TURNS), stride)
            for kernel, bias, (_, side, stride) in zip(self.arrays[::2], self.arrays[1::2], CONVOLUTIONS, strict=True)
        ]
