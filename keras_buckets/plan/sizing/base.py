"""What every sizing rule offers. Arrays of sizes are (rows, 2), with the height first."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from keras_buckets.index.numbering import IntArray
from keras_buckets.plan.warp import Size, Warp


class Sizing(Protocol):
    """A rule for how large images are loaded. It goes to the workers, so it holds only a few numbers."""

    @property
    def changes_stored(self) -> bool:
        """Whether `warp` can do more than turn. If not, images can be decoded straight into their batch."""

    def stored(self, sizes: IntArray) -> IntArray:
        """The sizes at which images are decoded, cached and packed. Files, cache and pack therefore agree."""

    def planned(self, stored: IntArray) -> IntArray:
        """The sizes that the plan groups, from the stored sizes after `turn`."""

    def warp(self, size: Size, stored: Size, turn: int, rng: Callable[[], np.random.Generator]) -> Warp:
        """From an image as displayed to its planned size. A rule that needs chance calls `rng` for a generator."""
