"""A batch of named fields as the `(x, y, weights)` that users get, after their `map_batch`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from keras_buckets.arrays import Array
from keras_buckets.errors import InputError
from keras_buckets.feed.batch_formats import in_format
from keras_buckets.feed.ranks import Engine, running_engine
from keras_buckets.fields.base import Weights
from keras_buckets.fields.collection import SINGLE, Fields
from keras_buckets.load.assemble import Batch, BatchInfo
from keras_buckets.nested import mapped, to_numpy
from keras_buckets.options import IMAGE_KEY, Options


class Arranged(NamedTuple):
    x: Any
    y: Any
    weights: Any

    def as_tuple(self) -> Any:
        """`(x, y)` or `(x, y, weights)`. Without either it is `x`, in a tuple of one if `x` is itself a pair."""
        if self.weights is not None:
            return tuple(self)
        return (self.x, self.y) if self.y is not None else (self.x,) if isinstance(self.x, tuple | list) else self.x


def arrange(batch: Batch, options: Options, finish: Callable[[Array, Weights], Array] | None = None) -> Arranged:
    """Weights that `map_batch` gives multiply the loader's, so filler keeps none. `finish` may change the product."""
    x: Any = batch.inputs
    if not options.fields.inputs and options.plan.patch_size is None:
        x = tuple(x.values()) if options.batch.return_mask else x[IMAGE_KEY]
    several, own = options.fields.several and bool(batch.targets), None
    y = batch.targets if several else batch.targets.get(SINGLE)
    if options.batch.map_batch is not None:
        x, y, own = _mapped_by_user(options.batch.map_batch, x, y, batch.info())
    if options.plan.batch_format is not None:
        if own is not None:
            raise InputError("A batch_format has no place for weights. Let map_batch return (x, y).")
        return Arranged(*in_format(batch, x, y, options), weights=None)

    def weights_of(name: Any, given: Any) -> Any:
        if (ours := batch.weights.get(name if several else SINGLE, batch.row_weights)) is None:
            return given if given is None else mapped(lambda each: each.astype(np.float32), given)
        # They are transposed, so that their first axes meet.
        values = ours.values
        if given is not None:
            values = mapped(lambda each: (each.T * ours.values.T).T.astype(np.float32, order="C"), given)
        return values if finish is None else mapped(lambda each: finish(each, ours), values)

    if y is None and options.fields.weight_col is None:
        return Arranged(x, None, None)
    if several and isinstance(y, dict) and (own is not None or batch.row_weights is not None):
        each = own if isinstance(own, dict) else dict.fromkeys(y, own)
        return Arranged(x, y, {name: weights_of(name, given) for name, given in each.items()})
    return Arranged(x, y, weights_of(None, own))


def _mapped_by_user(function: Callable[..., Any], x: Any, y: Any, info: BatchInfo) -> list[Any]:
    result = function(x, y, info)
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        found = f"{len(result)} things" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise InputError(f"map_batch must return (x, y) or (x, y, weights), but it returned {found}.")

    def checked(value: Any) -> Any:
        array = to_numpy(value)
        if array.shape[:1] != info.rows.shape[:1]:
            problem = f"map_batch returned an array of shape {array.shape} for a batch of {len(info.rows)} rows."
            raise InputError(f"{problem} Each array must keep one entry for each row.")
        return array

    def converted(part: Any) -> Any:
        # A list that has an entry for each row, and holds no arrays, is a column and not a container of them.
        if isinstance(part, list) and len(part) == len(info.rows) and not any(hasattr(p, "shape") for p in part):
            return checked(np.array(part, object if isinstance(part[0], str) else None))
        if isinstance(part, dict):
            return {key: converted(each) for key, each in part.items()}
        return None if part is None else mapped(checked, part)

    return [converted(part) for part in (*result, None)[:3]]


class Framework:
    """What differs between the frameworks of `BucketLoader`. This one is NumPy."""

    data_format, compiles_each_shape = "channels_last", False

    def engine(self) -> Engine:
        return running_engine()

    def convert(self, batch: Arranged, fields: Fields) -> Any:
        """The batch as a tuple of the framework's arrays."""
        return batch.as_tuple()

    def ahead(self, batches: Iterable[Any]) -> Iterable[Any]:
        """The same batches. The next one may move to the device while the caller uses the current one."""
        return batches

    def alone(self) -> "Framework":
        """This framework for batches that are not shared with other processes."""
        return self

    def call(self, function: Any, *x: Any, **named: Any) -> Any:
        return function(*x, **named)
