"""What every sizing rule offers. Arrays of sizes are (rows, 2), with the height first."""

from typing import Protocol

from keras_buckets.index.numbering import IntArray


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
