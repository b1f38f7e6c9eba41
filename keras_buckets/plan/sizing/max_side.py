"""Images at their own size, unless they are longer than a limit."""

from dataclasses import dataclass

import numpy as np

from keras_buckets.index.numbering import IntArray


@dataclass(frozen=True)
class MaxSide:
    """Shrinks images to a long side of `max_side`, keeping their aspect. It never enlarges. See `Sizing`."""

    max_side: int | None
    by_aspect = False

    def planned(self, sizes: IntArray) -> IntArray:
        if self.max_side is None:
            return sizes
        long = np.maximum(np.maximum(sizes[:, :1], sizes[:, 1:]), self.max_side)
        shrunk: IntArray = np.maximum((sizes * self.max_side + long // 2) // long, 1)
        return shrunk

    stored = planned
