"""What every field offers. A `Field` lives in the parent; its `Spatial` part, if any, goes to the workers."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from keras_buckets.index.numbering import IntArray
from keras_buckets.load.image_ref import ImageRef
from keras_buckets.load.layout import ArraySpec
from keras_buckets.load.pixels.arrays import Pixels
from keras_buckets.load.pixels.reader import Reader
from keras_buckets.plan.warp import Size, Warp

Weights = NDArray[np.float32]


class Spatial(Protocol):
    """Something that lies on the image, so that it must follow the image's geometry. It knows no rows and no pandas.

    Attributes:
        keyword: Its name in albumentations.
        batch_keyword: Its name in the dicts that Keras's image layers take.
    """

    keyword: str
    batch_keyword: str

    def spec(self, canvas: Size) -> ArraySpec:
        """One row's array in a batch."""

    def read(self, cell: Any, ref: ImageRef, reader: Reader) -> Pixels:
        """The value for one row. Pixels come at the image's stored size."""

    def warp(self, value: Pixels, warp: Warp, out: Pixels | None = None) -> Pixels:
        """The value on the canvas of `warp`. With `out`, it is finished and written there."""

    def to_transform(self, value: Pixels) -> Any:
        """The value as a transform takes it."""

    def from_transform(self, result: Any, size: Size | None) -> Pixels:
        """What a transform gave. Raises `SizeChangedError` unless it suits an image of `size`, if given."""


class SizeChangedError(Exception):
    """A transform gave pixels of another size than was planned. The argument is that size."""


class Field:
    """One output. A subclass is made as `Kind(columns, column, class_names)`, and listed in `registry.py`.

    Attributes:
        spatial: `None` if `take` gives the finished array.
        class_names: The classes in the order of their numbers, if there are any.
        classes: Each row's class number, if a row has one class.
        holds_class_numbers: Whether `y` does, which PyTorch wants as int64.
        per_pixel: Whether `y` lies on the pixels, so that padding must get no weight.
    """

    spatial: Spatial | None = None
    class_names: list[Any] | None = None
    classes: NDArray[np.int32] | None = None
    holds_class_numbers = False
    per_pixel = False

    def take(self, rows: IntArray) -> Any:
        """The array for these rows; or, for a spatial field, a list of the cells that the workers read."""
        raise NotImplementedError

    def identity(self) -> tuple[Any, ...]:
        """What the field adds to the fingerprint of saved states."""
        return ()

    def check(self, y: Pixels, rows: IntArray) -> None:
        """Refuse a batch that the workers loaded, if it holds values that cannot be right."""

    def weights(self, y: Pixels, of_rows: Weights, inside: Pixels | None, of_classes: Weights | None) -> Weights:
        """The weights for `y`. For a `per_pixel` field, `inside` is (rows, height, width) and false on padding."""
        return of_rows
