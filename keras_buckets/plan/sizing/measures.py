"""Images scaled, up or down, to one height, one short side or one area."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from keras_buckets.index.numbering import IntArray
from keras_buckets.plan.scales import scaled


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
