"""Images at their own size, unless they are longer than a limit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from keras_buckets.index.numbering import IntArray
from keras_buckets.plan.warp import TURNS, Size, Warp, oriented_size, whole


@dataclass(frozen=True)
class MaxSide:
    """Shrinks images to a long side of `max_side`, keeping their aspect. It never enlarges. See `Sizing`."""

    max_side: int | None
    changes_stored = False

    def stored(self, sizes: IntArray) -> IntArray:
        if self.max_side is None:
            return sizes
        long = np.maximum(np.maximum(sizes[:, :1], sizes[:, 1:]), self.max_side)
        shrunk: IntArray = np.maximum((sizes * self.max_side + long // 2) // long, 1)
        return shrunk

    def planned(self, stored: IntArray) -> IntArray:
        return stored

    def warp(self, size: Size, stored: Size, turn: int, rng: Callable[[], np.random.Generator]) -> Warp:
        return whole(size, TURNS[turn], oriented_size(stored, TURNS[turn]))
