"""The rules for how large images are loaded. Arrays of sizes are (rows, 2), with the height first."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from keras_buckets.arrays import IntArray
from keras_buckets.plan.scales import scaled


class Sizing(Protocol):
    """A rule for how large images are loaded."""

    @property
    def by_aspect(self) -> bool:
        """Whether `shape_mode="resize"` gives each image the shape of nearest aspect, whatever its area."""

    def stored(self, sizes: IntArray) -> IntArray:
        """The sizes at which images of these displayed `sizes` are decoded, cached and packed.

        They must suit the image at any `turn`, because its turned copies share the stored pixels.
        """

    def planned(self, sizes: IntArray) -> IntArray:
        """The sizes that the plan groups, for images that have these `sizes` after `turn`."""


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


@dataclass(frozen=True)
class Measure:
    """Keeps the aspect, and gives the `kind` of measure its `value` unless `max_side` forbids it. See `Sizing`.

    An image is never stored enlarged: that would cost memory, and it may be scaled again on its way into a batch.

    >>> Measure("height", 32, None).planned(np.array([[64, 1000], [16, 9]])).tolist()
    [[32, 500], [32, 18]]
    """

    kind: str
    value: int
    max_side: int | None

    @property
    def by_aspect(self) -> bool:
        return self.kind != "min_side"

    def planned(self, sizes: IntArray) -> IntArray:
        return scaled(sizes, self._factors(self.kind, sizes))

    def stored(self, sizes: IntArray) -> IntArray:
        # After a quarter turn the width is the height, so both sides must be long enough.
        return scaled(sizes, np.minimum(self._factors(self.kind.replace("height", "min_side"), sizes), 1))

    def _factors(self, kind: str, sizes: IntArray) -> NDArray[np.float64]:
        """A column, with one factor for each size."""
        heights, widths = sizes.T.astype(np.float64)
        if kind == "area":
            factors = np.sqrt(self.value / (heights * widths))
        else:
            factors = self.value / (heights if kind == "height" else np.minimum(heights, widths))
        if self.max_side is not None:
            factors = np.minimum(factors, self.max_side / np.maximum(heights, widths))
        return np.asarray(factors, np.float64)[:, None]
