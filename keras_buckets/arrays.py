"""Helpers for arrays, alone or nested in tuples, lists and dicts. They need no pandas."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
IntArray = NDArray[np.int64]
FloatArray = NDArray[np.floating[Any]]
BoolArray = NDArray[np.bool_]
Size = tuple[int, int]  # Height and width.

ALIGNMENT = 64  # TensorFlow and JAX take an array with this alignment without copying it.
# The EXIF orientations that mirror x, those that mirror y, and the first of those that then swap the two.
MIRRORS_X, MIRRORS_Y, FIRST_THAT_SWAPS = (2, 3, 7, 8), (3, 4, 6, 7), 5
DEFAULT_BATCH_SIZE = 32
_DENSE_KEYS = 2**22


def with_channels(pixels: Array) -> Array:
    return pixels[:, :, None] if pixels.ndim == 2 else pixels


def oriented_size(size: Size, orientation: int) -> Size:
    """A size after an EXIF orientation, or before it."""
    return (size[1], size[0]) if orientation > 4 else size


def object_column(values: list[Any]) -> Array:
    """One cell for each value, even if they are arrays of one shape."""
    return np.fromiter(values, object, len(values))


def group_sizes(heights: IntArray, widths: IntArray) -> tuple[IntArray, IntArray]:
    """Each row's size number, in order of first appearance, and those sizes as (height, width)."""
    count = len(heights)
    if not count:
        return np.zeros(0, np.int64), np.zeros((0, 2), np.int64)
    keys = _ranks(heights) * (int((across := _ranks(widths)).max()) + 1) + across
    keys = _ranks(keys)
    first = np.full(int(keys.max()) + 1, count)
    np.minimum.at(first, keys, np.arange(count))
    first.sort()
    numbers = np.empty(len(first), np.int64)
    numbers[keys[first]] = np.arange(len(first))
    return numbers[keys], np.stack([heights[first], widths[first]], axis=1)


def _ranks(values: IntArray) -> IntArray:
    """Each value's place among the distinct values; by counting where that is cheaper than sorting."""
    if values.max() >= _DENSE_KEYS:
        return np.unique(values, return_inverse=True)[1].astype(np.int64)
    ranks: IntArray = np.cumsum(np.bincount(values) > 0, dtype=np.int64) - 1
    return ranks[values]


def first_true(flags: NDArray[np.bool_]) -> int | None:
    """The position of the first true value, if there is one."""
    return int(flags.argmax()) if flags.any() else None


def stable_order(ids: IntArray) -> IntArray:
    """The rows sorted by `ids`, ties in table order. NumPy sorts 16-bit keys in linear time."""
    small = len(ids) and ids.max() < 2**16
    return np.argsort(ids.astype(np.uint16) if small else ids, kind="stable").astype(np.int64, copy=False)


def starts_of(counts: IntArray) -> IntArray:
    """Where each run begins, when runs of these lengths are laid end to end."""
    return np.asarray(np.cumsum(counts) - counts)


def places_in_runs(counts: IntArray) -> IntArray:
    """Each element's place in its own run."""
    return np.arange(counts.sum(), dtype=np.int64) - np.repeat(starts_of(counts), counts)


def batch_numbers(shape_ids: IntArray, *, batch_size: int) -> IntArray:
    """Number the batches so that each holds one shape and at most `batch_size` rows."""
    counts = np.bincount(shape_ids)
    first_batch = starts_of(-(-counts // batch_size))
    numbers = np.empty(len(shape_ids), np.int64)
    numbers[stable_order(shape_ids)] = np.repeat(first_batch, counts) + places_in_runs(counts) // batch_size
    return numbers


def usable_batches(stored: IntArray | None, shape_ids: IntArray) -> tuple[IntArray | None, int]:
    """Return a stored `batch_idx` without gaps in its numbers, and the batch size that it was made with.

    If a stored batch mixes sizes, the result is `None` and the default batch size. If no size fills a whole batch, the
    batch size cannot be told, and it is taken to be at least the default.
    """
    if stored is None or not len(stored) or stored.min() < 0:
        return None, DEFAULT_BATCH_SIZE
    numbers = _ranks(stored)
    shape_of = np.empty(int(numbers.max()) + 1, np.int64)
    shape_of[numbers] = shape_ids
    if (shape_of[numbers] != shape_ids).any():
        return None, DEFAULT_BATCH_SIZE
    largest = int(np.bincount(numbers).max())
    split = len(shape_of) > shape_ids.max() + 1
    return numbers, largest if split else max(largest, DEFAULT_BATCH_SIZE)


def rebuilt(like: Any, parts: list[Any]) -> Any:
    """A container of the same kind and keys as `like`, which holds `parts`."""
    if isinstance(like, Mapping):
        return dict(zip(like, parts, strict=True))
    return type(like)(*parts) if hasattr(like, "_fields") else type(like)(parts)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nesting, with `function` of each leaf that is not `None`."""
    if isinstance(tree, Mapping | tuple | list):
        parts = tree.values() if isinstance(tree, Mapping) else tree
        return rebuilt(tree, [mapped(function, part) for part in parts])
    return None if tree is None else function(tree)


def leaves(tree: Any) -> list[Any]:
    return list(by_path(tree).values())


def by_path(tree: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """The leaves in the same order, each under the keys and positions that lead to it."""
    if not isinstance(tree, Mapping | tuple | list):
        return {} if tree is None else {path: tree}
    parts = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {inner: leaf for key, part in parts for inner, leaf in by_path(part, (*path, key)).items()}


def is_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OSUT"


def to_numpy(value: Any) -> NDArray[Any]:
    """Any framework's array. NumPy has no bfloat16, so that becomes float32, which holds it exactly."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
