"""Tables in memory, fetched a batch at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from keras_buckets.errors import InputError, takes_rng
from keras_buckets.load.items.job import Draws
from keras_buckets.plan.streams import Stream, generator


class ArrayDataset:
    """Arrays of equal length, for `JaxDataLoader`. `dataset[rows]` takes one row or an array of rows.

    Args:
        x: The inputs, as an array, a memory-mapped array, a DataFrame, a Series, or a tuple or dict of those. Their
            dtypes are kept.
        y: The targets in the same form. With `None`, an item is `x` alone.
        transform: A function that takes a whole batch's `x` and returns the new `x`. If it has a parameter `rng`, it is
            handed a NumPy generator that depends only on the seed, the epoch and the batch.

    >>> x, y = ArrayDataset(np.arange(8).reshape(4, 2), np.arange(4))[np.array([3, 0])]
    >>> x.tolist(), y.tolist()
    ([[6, 7], [0, 1]], [3, 0])
    """

    def __init__(self, x: Any, y: Any = None, *, transform: Callable[..., Any] | None = None) -> None:
        self._arrays = Arrays(x, y, transform)

    def __len__(self) -> int:
        return len(self._arrays)

    def __getitem__(self, rows: Any) -> Any:
        key, count = rows, len(self._arrays)
        rows = np.arange(*rows.indices(count)) if isinstance(rows, slice) else np.asarray(rows)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        first = int(rows.flat[0]) % count if rows.size else 0
        seed, draw = self._arrays.draws.draw_for(key, first) if self._arrays.is_random else (0, (0, 0, 0))
        batch = self._arrays.batch(np.atleast_1d(rows), seed, draw if draw[2] else draw[:2])
        return batch if rows.ndim else _take(batch, 0)


class Arrays:
    """The checked arrays behind `ArrayDataset` and `ArraySequence`."""

    def __init__(self, x: Any, y: Any, transform: Callable[..., Any] | None) -> None:
        self.x, self.y = _arrays(x, "x"), None if y is None else _arrays(y, "y")
        self.draws = Draws()
        self.transform = transform
        self.is_random = transform is not None and takes_rng("transform", transform)
        lengths = {name: len(array) for name, array in self.named().items()}
        if len(set(lengths.values())) != 1:
            found = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
            raise InputError(f"All arrays must have the same number of rows, but {found or 'there is none'}.")
        self._length = next(iter(lengths.values()))

    def __len__(self) -> int:
        return self._length

    def named(self) -> dict[str, Any]:
        """Each array under the name that a message gives it, such as `x['age']`."""
        return dict(named_arrays(self.x, "x")) | ({} if self.y is None else dict(named_arrays(self.y, "y")))

    def batch(self, rows: Any, seed: int, draw: tuple[int, ...]) -> Any:
        """`x`, or `(x, y)`. `seed` and `draw` decide the transform's `rng`."""
        x = _take(self.x, rows)
        if self.transform is not None:
            x = self.transform(x, **({"rng": generator(seed, Stream.BATCH, *draw)} if self.is_random else {}))
        return x if self.y is None else (x, _take(self.y, rows))

    def trials(self, transform: Any) -> Iterator[Any]:
        """What `transform` makes of the first rows under several seeds."""
        trial = Arrays(self.x, None, transform)
        return (trial.batch(np.arange(min(self._length, 64)), 0, (number,)) for number in range(8))

    def identity(self) -> str:
        """A digest of some rows: enough to tell one table from another, without reading all of it."""
        rows = np.linspace(0, self._length - 1, min(self._length, 64)).astype(np.int64)
        some = (np.asarray(_take(array, rows)) for array in self.named().values())
        parts = (ascii(array.tolist()).encode() if array.dtype == object else array.tobytes() for array in some)
        return xxhash.xxh3_64_hexdigest(b"".join(parts))


def _take(data: Any, rows: Any) -> Any:
    if type(data) is np.ndarray and data.flags.c_contiguous and data.flags.aligned:
        return data.take(rows, axis=0)  # Copies whole rows, which indexing does not; but it needs this layout.
    if isinstance(data, tuple):
        return tuple([_take(part, rows) for part in data])
    if isinstance(data, dict):
        return {key: _take(part, rows) for key, part in data.items()}
    return data[rows]


def named_arrays(data: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(data, tuple | dict):
        for key, part in data.items() if isinstance(data, dict) else enumerate(data):
            yield from named_arrays(part, f"{name}[{key!r}]")
    elif not len(data.shape):
        raise InputError(f"{name} must be an array with one row for each sample, not {data!r}.")
    else:
        yield name, data


def _arrays(data: Any, name: str) -> Any:
    """Everything as arrays that rows can be taken from. Memmaps stay on the disk."""
    if isinstance(data, Mapping):
        return {key: _arrays(part, f"{name}[{key!r}]") for key, part in data.items()}
    if isinstance(data, tuple):
        return tuple(_arrays(part, f"{name}[{number}]") for number, part in enumerate(data))
    if hasattr(data, "to_numpy"):
        return _frame(data, name) if hasattr(data, "columns") else _column(data, name)
    if isinstance(data, list) and data and len(getattr(data[0], "shape", ())):
        raise InputError(f"{name} is a list of arrays. For several inputs pass a tuple; for one, np.stack them.")
    if isinstance(data, np.ndarray):
        return np.asarray(data) if type(data) is np.memmap else data
    if hasattr(data, "__array_namespace__") or hasattr(data, "numpy"):  # A framework's tensor.
        return np.asarray(data)
    return data if hasattr(data, "shape") else np.asarray(data)


def _column(series: Any, name: str) -> Any:
    if not isinstance(series.dtype, np.dtype) and series.isna().any():
        raise InputError(f"{name} has a missing value in row {series.isna().to_numpy().argmax()}. Fill or drop it.")
    return series.to_numpy(getattr(series.dtype, "numpy_dtype", None) if series.dtype.kind in "biuf" else None)


def _frame(frame: Any, name: str) -> Any:
    """One array, of the columns' common dtype, if that loses nothing."""
    columns = [(key, _column(series, f"{name}[{key!r}]")) for key, series in frame.items()]
    way_out = f"Convert it, or pass dict({name}) to get each column in its own dtype."
    for key, values in columns:
        if values.dtype.kind not in "biuf":
            raise InputError(f"The column {key!r} of {name} is not numeric. {way_out}")
    result = np.empty((len(frame), len(columns)), np.result_type(*(values.dtype for _, values in columns)))
    for position, (key, values) in enumerate(columns):
        result[:, position] = values
        if values.dtype.kind in "iu" and (result[:, position].astype(values.dtype) != values).any():
            raise InputError(f"The integers in the column {key!r} of {name} do not fit {result.dtype}. {way_out}")
    return result
