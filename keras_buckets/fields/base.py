"""What every field offers. Workers and servers import these modules, so only `columns.py` may need pandas."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from keras_buckets.arrays import ALIGNMENT, Array, BoolArray, FloatArray, IntArray, Size
from keras_buckets.errors import InputError
from keras_buckets.fields.restoring import Outputs, Restorer, Scoring
from keras_buckets.options import Options
from keras_buckets.pixels.decode import ImageRef
from keras_buckets.plan.warp import Warp
from keras_buckets.store.cache import ImageReader

if TYPE_CHECKING:
    from keras_buckets.fields.columns import Columns as Columns
else:
    Columns = Any


class ArraySpec(NamedTuple):
    """One row's array as a worker sees it. With `planar`, its last axis comes first in memory."""

    shape: tuple[int, ...]
    dtype: str
    planar: bool = False


class Layout(NamedTuple):
    """The arrays of each field that workers load, one after the other, each with so many `rows`."""

    rows: int
    specs: list[dict[str, ArraySpec]]

    def size(self) -> int:
        return sum([_room(self.rows, spec) for field in self.specs for spec in field.values()])

    def arrays(self, buffer: Array, *, to_fill: bool = False) -> list[dict[str, Array]]:
        """The arrays as a batch holds them; or `to_fill`, with each row in the shape of its spec."""
        found, offset = list[dict[str, Array]](), 0
        for field in self.specs:
            found.append(arrays := {})
            for name, spec in field.items():
                shape = (spec.shape[-1], *spec.shape[:-1]) if spec.planar else spec.shape
                array = np.ndarray((self.rows, *shape), spec.dtype, buffer, offset)
                arrays[name] = array.transpose(0, 2, 3, 1) if to_fill and spec.planar else array
                offset += _room(self.rows, spec)
        return found


@functools.lru_cache(maxsize=4096)
def _room(rows: int, spec: ArraySpec) -> int:
    return -(-rows * math.prod(spec.shape) * np.dtype(spec.dtype).itemsize // ALIGNMENT) * ALIGNMENT


class FieldSpec(NamedTuple):
    """What the options say of one field. `name` is its key in `x` or `y`, if that is a dict."""

    name: str
    mode: str
    column: Any = None
    class_names: Any = None
    is_input: bool = False


class Weights(NamedTuple):
    """The weights of rows, slots or pixels. Filler is not `real`, and real pixels without a target are `ignored`."""

    values: FloatArray
    real: BoolArray
    ignored: BoolArray | None = None


class BatchContext(NamedTuple):
    """The batch that a field is finished for. `inside` is false on its padding, and is there if weights need it."""

    rows: IntArray
    canvas: Size
    weights: Weights | None
    inside: BoolArray | None


class Geometry(NamedTuple):
    """What a loader does to the pixels."""

    resizes: bool  # Whether it changes the size of any image.
    turns: bool  # Whether it turns any.
    shifts: bool  # Whether it pads or cuts any.
    transform_moves: Callable[[], bool]  # Tells whether the user's transforms move pixels, which takes a few trials.
    widths: IntArray  # Each row's least width in a batch.
    ends_cut: BoolArray  # For each row, whether it can lose pixels on its left or right.
    user_follows: bool  # Whether there is a `map_batch`, which is told the geometry and may apply it.


class Field:
    """One input or target. It is made from the options alone, which is enough to read a model's output for it.

    Attributes:
        class_names: The classes in the order of their numbers, if there are any.
        settled: What a config keeps of it, so that other tables and a server get the same form.
        verbatim: Whether its column must be read from a file as text.
        holds_class_numbers: Whether its values are such, which PyTorch wants as int64.
        per_pixel: Whether it lies on the pixels, so that padding must get no weight.
        needs_weights: Whether batches must carry weights, whatever the plan.
        mixable: Whether a weighted mean of two rows' values is a value, as MixUp needs.
        one_for_each_image: Whether two rows of one image must agree in it.
        fits_table: Whether it has `columns`.
    """

    cells: Array  # What it holds for each row of the table, once `read_table` has been called.
    classes: Array | None = None  # Each row's class number, if a row has one class.
    class_weights: Array | None = None  # The weight of each class, if the user gave any.
    fault: str | None = None  # Why it can serve only for predicting, if that is so.
    left_out: BoolArray | None = None  # For each row, whether it must not be trained on.
    least_widths: IntArray | None = None  # For each row, the width that it needs in a batch.
    own_options: tuple[str, ...] = ()  # The options that mean something only for this kind of field.
    usual_column: str | None = None  # A column that stands in for `label`, the default of `y_col`.
    verbatim = holds_class_numbers = per_pixel = needs_weights = mixable = fits_table = one_for_each_image = False
    pads_unasked = True  # Whether padding is known to leave it true and to need no weights.

    def __init__(self, spec: FieldSpec, options: Options) -> None:
        self.name, self.column, self.is_input, self.options = spec.name, spec.column, spec.is_input, options.fields
        self.class_names: list[Any] | None = None if spec.class_names is None else list(spec.class_names)
        settled, self.storage = options.fields.settled or {}, options.table.storage_options
        self.settled: dict[str, Any] = {**settled.get(self.name, {}), **settled.get(str(self.column), {})}

    def own(self, option: str) -> Any:
        """The value of an option that may be a dict with an entry for each field."""
        value = getattr(self.options, option)
        return value.get(self.name) if isinstance(value, Mapping) else value

    def read_table(self, columns: Columns) -> None:
        raise NotImplementedError

    def check(self, geometry: Geometry) -> None:
        """Set `fault` if what the loader does to the pixels would make the field untrue."""

    def take(self, rows: IntArray) -> Any:
        """The values of these rows, or for a `WorkerField` the list of their cells."""
        return self.cells[rows]

    def finish(self, values: Any, batch: BatchContext) -> tuple[Any, Weights | None]:
        """A batch's values and their weights, as the user gets them. Values that cannot be right are refused here."""
        return values, batch.weights

    def identity(self) -> tuple[Any, ...]:
        """Arrays and plain values that differ if the field's batches do."""
        return (self.cells,)

    def restore(self, outputs: Outputs, restorer: Restorer) -> Outputs:
        """A model's outputs for this field, with the geometry of the batches undone."""
        return restorer.unmatched(outputs)

    def columns(self, outputs: list[Array], scoring: Scoring) -> dict[str, list[Any]]:
        """The columns of `predict_table`, given a model's output for each row."""
        raise NotImplementedError

    def to_average(self, outputs: list[Array], scoring: Scoring) -> tuple[Any, Scoring]:
        """The outputs in the form in which a document's pages are averaged, and how `columns` must read the mean."""
        raise InputError("per= takes the mean of classes or numbers. Join the texts of the pages yourself.")

    def titles(self, values: Any) -> list[str]:
        """A batch's values in words, if they are not drawn."""
        return []


class TransformCall(NamedTuple):
    """One call of the user's transform: how it takes coordinates, and the image's size before and after it."""

    before: Size
    after: Size
    box_format: str = "pascal_voc"
    box_labels: tuple[str, ...] = ()
    point_format: str = "xy"
    point_labels: tuple[str, ...] = ()


class TransformError(Exception):
    """A transform gave something that cannot be used. The message goes on from "the transform"."""


class WorkerField(Field):
    """A field that the workers load, as a file or to follow the geometry. It takes a transform's `keywords`."""

    keywords: tuple[str, ...] = ()
    names_files = False  # Whether its cells do.

    def take(self, rows: IntArray) -> Any:
        return self.cells[rows].tolist()

    def for_workers(self) -> Self:
        small = copy.copy(self)
        for name in ("cells", "left_out", "_crowds", "_paged"):
            vars(small).pop(name, None)
        return small

    def specs(self, canvas: Size) -> dict[str, ArraySpec]:
        """One row's arrays in a batch. `finish` gets a dict with the same keys."""
        raise NotImplementedError

    def read(self, cell: Any, ref: ImageRef, reader: ImageReader, /) -> Any:
        """The value for one row. Pixels show the whole image, at any size up to the displayed one."""
        return cell

    def warp(self, value: Any, warp: Warp) -> Any:
        """The value on the canvas of `warp`, which it fills."""
        return value

    def write(self, value: Any, warp: Warp, out: Mapping[str, Array]) -> None:
        """Warp the value into one row of a batch."""
        raise NotImplementedError

    def to_transform(self, value: Any, call: TransformCall) -> dict[str, Any]:
        """The value as arguments of a transform."""
        return {}

    def from_transform(self, result: Mapping[str, Any], value: Any, call: TransformCall) -> Any:
        """What the transform made of `value`. Raises `TransformError` if that cannot be used."""
        return value
