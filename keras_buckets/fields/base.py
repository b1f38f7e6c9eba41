"""What every field offers. A `Field` lives in the parent; its `Spatial` part, if any, goes to the workers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from keras_buckets.arrays import IntArray
from keras_buckets.fields.layout import ArraySpec
from keras_buckets.load.transforms import Style
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.image_ref import ImageRef
from keras_buckets.pixels.reader import Reader
from keras_buckets.plan.warp import Size, Warp

if TYPE_CHECKING:
    from keras_buckets.fields.columns import Columns
    from keras_buckets.fields.options import FieldOptions
    from keras_buckets.fields.raster import ImagePixels

Weights = NDArray[np.float32]


class Call(NamedTuple):
    """One call of the user's transform: how it takes its targets, and the image's size before and after it."""

    style: Style
    before: Size
    after: Size


class Spatial(Protocol):
    """Something that lies on the image, so that it must follow the image's geometry. It knows no rows and no pandas.

    Attributes:
        keyword: Its name in albumentations, or `None` if it cannot go through a transform.
    """

    @property
    def keyword(self) -> str | None: ...

    def spec(self, canvas: Size) -> ArraySpec:
        """One row's array in a batch."""

    def read(self, cell: Any, ref: ImageRef, reader: Reader) -> Pixels:
        """The value for one row. Pixels show the whole image, at any size up to the displayed one."""

    def warp(self, value: Pixels, warp: Warp, out: Pixels | None = None) -> Pixels:
        """The value on the canvas of `warp`. With `out`, it is finished and written there."""

    def to_transform(self, value: Pixels, call: Call) -> dict[str, Any]:
        """The value as arguments of a transform."""

    def from_transform(self, result: Mapping[str, Any], value: Pixels, call: Call) -> Pixels:
        """What the transform made of `value`. Raises `TransformError` if that cannot be used."""


class TransformError(Exception):
    """A transform gave something that cannot be used. The message goes on from "the transform"."""


class Given(NamedTuple):
    """The arguments from which a field is built. `image` describes the input, which some targets must match."""

    columns: "Columns"
    column: Any
    class_names: Sequence[Any] | None
    options: "FieldOptions"
    image: "ImagePixels | None"


class Moves(NamedTuple):
    """What a plan does to the images: whether it moves pixels, whether it cuts any, and each row's least width."""

    moved: bool
    cut: bool
    widths: IntArray


class Finishing(NamedTuple):
    """What a field needs to know about a batch in order to finish its `y`.

    `weights` has a weight for each row, or for each pixel if the field is `per_pixel`. It is `None` if batches carry
    none.
    """

    rows: IntArray
    canvas: Size
    weights: Weights | None
    of_classes: Weights | None


class Field:
    """One output. A subclass is made from a `Given`, and listed in `registry.py`.

    Attributes:
        usual_column: A column that stands in for `label`, the default of `y_col`.
        verbatim: Whether its column must be read from a file as text.
        spatial: `None` if `take` gives the array for `finish`.
        class_names: The classes in the order of their numbers, if there are any.
        classes: Each row's class number, if a row has one class.
        holds_class_numbers: Whether `y` does, which PyTorch wants as int64.
        per_pixel: Whether `y` lies on the pixels, so that padding must get no weight.
        needs_weights: Whether batches must carry weights, whatever the plan.
        mixable: Whether a weighted mean of two rows' `y` is a `y`, as MixUp needs.
        pads_unasked: Whether padding is known to leave `y` true and to need no weights.
        fault: Why `y` cannot be given, if the field can serve only for predicting.
    """

    usual_column: str | None = None
    verbatim = False
    spatial: Spatial | None = None
    class_names: list[Any] | None = None
    classes: NDArray[np.int32] | None = None
    holds_class_numbers = False
    per_pixel = False
    needs_weights = False
    mixable = False
    pads_unasked = True
    fault: str | None = None

    def __init__(self, given: Given) -> None:
        raise NotImplementedError

    def take(self, rows: IntArray) -> Any:
        """The array for these rows; or, for a spatial field, a list of the cells that the workers read."""
        raise NotImplementedError

    def identity(self) -> tuple[Any, ...]:
        """What the field adds to the fingerprint of saved states."""
        return ()

    def advise(self, moves: Moves) -> None:
        """Warn if the plan does not suit this target."""

    def real_pixels(self, inside: Pixels) -> Pixels:
        """For a `per_pixel` field, which pixels of `y` are no padding, given that for the images."""
        return inside

    def ignored_pixels(self, y: Pixels) -> Pixels | None:
        """For a `per_pixel` field in a batch with weights, the pixels that have no target."""
        return None

    def finish(self, y: Pixels, batch: Finishing) -> tuple[Any, Weights | None]:
        """`y` and its weights as the user gets them. Values that cannot be right are refused here."""
        return y, batch.weights
