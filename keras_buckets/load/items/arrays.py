"""Datasets of items: tables in memory, and images one at a time."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from keras_buckets import files
from keras_buckets.arrays import IntArray
from keras_buckets.errors import ImageError, InputError, takes_rng
from keras_buckets.fields.collection import SINGLE, Fields
from keras_buckets.fields.columns import Columns
from keras_buckets.index.build import IndexLike
from keras_buckets.index.classes import with_inferred_labels
from keras_buckets.index.columns import RESERVED
from keras_buckets.index.measure import report_unreadable
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.load.items.job import Draw, Draws, ImageFetcher, loader_is_reading
from keras_buckets.options import Options
from keras_buckets.plan.streams import Stream, generator
from keras_buckets.rows import Rows
from keras_buckets.sources.locations import warn_if_slow
from keras_buckets.store.writer import decode_all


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


class ImageDataset:
    """The images of an index one at a time, for `JaxDataLoader` and PyTorch's `DataLoader`.

    `dataset[i]` is `(image, label)`, and the image has the shape (height, width, channels).
    Further options are as in `BucketSequence`.

    Args:
        index: An index, a folder, or a list of paths.
        transform: An albumentations pipeline, or a callable that is called in the same way. It may change the sizes.
        y_col: The column of labels. The default is `label`. If the table has no column of your own, each file's
            folder is its class.
        label_mode: The kind of target, as in `BucketSequence`. With `None`, an item is the image alone.
        color_mode: `"grayscale"`, `"rgb"` or `"rgba"`.
        verify: Whether every image is decoded once at the start, to find damaged pixels before training does.
        on_error: With `"skip"`, unreadable files are left out, and a warning lists them. By default they are an error.

    Attributes:
        table: The index of the images that were kept.
        class_names: The classes, in the order of their numbers.
    """

    def __init__(
        self,
        index: IndexLike,
        *,
        transform: Callable[..., Mapping[str, Any]] | None = None,
        y_col: Any = None,
        label_mode: str | None = "int",
        class_names: Sequence[Any] | None = None,
        color_mode: str = "rgb",
        max_side: int | None = None,
        verify: bool = True,
        on_error: str = "raise",
        directory: files.PathLike | None = None,
        storage_options: files.StorageOptions = None,
        interpolation: str | None = None,
    ) -> None:
        options = Options.from_keywords(color_mode=color_mode, max_side=max_side, interpolation=interpolation)
        scan = ScanOptions(on_error, storage_options=storage_options)
        table, folder = open_index(index, x_col="filename", directory=directory, options=scan)
        self._listed = len(table)
        if verify and self._listed:
            table = table[_readable(table, scan)].reset_index(drop=True)
        if table.empty:
            raise InputError("There is no readable image in the index.")
        if y_col is None and label_mode is not None:
            y_col = "label"
            if set(table.columns) <= {"filename", *RESERVED}:
                table = with_inferred_labels(table, None, way_out="\nPass y_col=, or label_mode=None.")
        rows = Rows(table, pixels=options.pixels)
        options = replace(options, pixels=rows.survey(storage_options).options(options.pixels))
        options = options.override(y_col=y_col, label_mode=label_mode, class_names=class_names)
        options = options.override(transform=transform, storage_options=storage_options)
        fields = Fields(options, Columns(table, folder, storage_options=storage_options))
        if len(fields.in_workers) > 1:
            raise InputError(f"label_mode={label_mode!r} needs BucketSequence or BucketLoader.")
        fields.refuse_faults()
        warn_if_slow(rows.names)
        self.table, self.class_names = table, fields.class_names
        self._rows, self._targets, self._draws = rows, fields.targets, Draws()
        self._fetcher = ImageFetcher(fields.in_workers, options)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Any:
        """One item. Its augmentation is new for each epoch of the loader, or else for each read."""
        if isinstance(row, Draw) and row.table_length == self._listed != len(self._rows):
            raise ImageError("The sampler counts files that the dataset left out. Use BucketBatchSampler(dataset).")
        rows = np.array([range(len(self._rows))[operator.index(row)]])
        seed, (epoch, _, repeat) = self._draws.draw_for(row, rows.item())
        return self._fetcher.items(*self._task(rows, wide=not loader_is_reading()), seed, epoch, repeat)[0]

    def _task(self, rows: IntArray, *, wide: bool = False) -> tuple[Any, Any]:
        """The images and labels for the fetcher. PyTorch's losses take class numbers only if they are `wide`."""
        labels = {name: field.take(rows) for name, field in self._targets.items()}
        numbered = [name for name, field in self._targets.items() if field.holds_class_numbers]
        labels |= {name: y.astype(np.int64) for name, y in labels.items() if wide and name in numbered}
        return self._rows.take(rows), labels.get(SINGLE, labels or None)


def _readable(table: pd.DataFrame, options: ScanOptions) -> Any:
    rows = Rows(table)
    verdicts = decode_all(rows, workers=None, storage_options=options.storage_options)
    report_unreadable([message for kind, message in verdicts if kind != "ok"], len(verdicts), options)
    return np.array([kind == "ok" for kind, _ in verdicts])[rows.images]
