"""Choosing a few shapes for many sizes, and giving each size its shape."""

import bisect
import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_buckets.arrays import Array, FloatArray, IntArray, group_sizes
from keras_buckets.errors import InputError, one_of, whole_number
from keras_buckets.options import RESAMPLING, SHAPE_MODES, PlanOptions
from keras_buckets.plan.corners import best_corners, cheapest

_RESTARTS, _ITERATIONS, _MOST_SIZES = 8, 40, 6000
_FEW_SIZES, _SOME_SIZES, _FULL_ENOUGH = 8, 32, 0.85
_MOST_SHAPES, _MOST_WASTE = 16, 0.1
_MOST_GAIN = 1.2  # The quick search seldom wastes more than this many times what the thorough one does.


def choose_shapes(
    heights: ArrayLike, widths: ArrayLike, *, max_shapes: int = 16, multiple_of: int = 1, shape_mode: str = "pad"
) -> IntArray:
    """Return the shapes that waste least on images of these sizes, as an array of (height, width).

    The smallest shape comes first. The same sizes give the same shapes, in whatever order they come.

    Args:
        heights: The height of each image.
        widths: The width of each image.
        max_shapes: The most shapes to choose. You get fewer if fewer do as well.
        multiple_of: Both sides of each shape are multiples of this number.
        shape_mode: What counts as waste. For `"pad"` it is the pixels that are added, and for `"crop"` those that are
            cut. For `"resize"` and `"stretch"` it is the squared distance in the logarithms of aspect and area.

    >>> choose_shapes([10, 11, 30], [20, 19, 8], max_shapes=2).tolist()
    [[11, 20], [30, 8]]
    """
    max_shapes, multiple_of = whole_number("max_shapes", max_shapes), whole_number("multiple_of", multiple_of)
    one_of("shape_mode", shape_mode, SHAPE_MODES)
    heights, widths = _sides("heights", heights), _sides("widths", widths)
    if len(heights) != len(widths):
        raise InputError(f"There are {len(heights)} heights but {len(widths)} widths. Give one of each per image.")
    ids, sizes = group_sizes(heights, widths)
    return best_shapes(sizes, np.bincount(ids), max_shapes, shape_mode, multiple_of)


def best_shapes(
    sizes: IntArray, counts: IntArray, max_shapes: int, shape_mode: str, multiple_of: int, *, thorough: bool = True
) -> IntArray:
    """`choose_shapes` for `counts` images of each of the distinct `sizes`."""
    points, merged = distinct_sizes(own_shapes(sizes, shape_mode, multiple_of), counts)
    if len(points) <= max_shapes:
        shapes = points
    elif shape_mode in RESAMPLING:
        shapes = own_shapes(_centres(*distinct_sizes(sizes, counts), max_shapes), shape_mode, multiple_of)
    else:
        sign = 1 if shape_mode == "pad" else -1
        shapes = sign * best_corners(sign * points, merged, max_shapes, sign=sign, thorough=thorough)
    shapes = np.unique(shapes, axis=0)
    return shapes[np.argsort(shapes.prod(axis=1), kind="stable")]


def _sides(name: str, values: ArrayLike) -> IntArray:
    array = np.asarray(values)
    whole = array.dtype.kind in "iu" or (array.dtype.kind == "f" and np.isfinite(array).all() and not (array % 1).any())
    if array.ndim != 1 or not len(array) or not whole or array.min() < 1:
        raise InputError(f"{name} must be a non-empty list of whole numbers above 0, one for each image.")
    return array.astype(np.int64, copy=False)


def distinct_sizes(sizes: IntArray, counts: IntArray) -> tuple[IntArray, IntArray]:
    """The different `sizes`, each with the sum of its `counts`."""
    _, first, ids = np.unique(sizes[:, 0] << 32 | sizes[:, 1], return_index=True, return_inverse=True)
    return sizes[first], np.bincount(ids, counts).astype(np.int64)


def own_shapes(sizes: Array, shape_mode: str, multiple_of: int) -> IntArray:
    """Each size rounded to `multiple_of`: up for padding, down for cropping, to the nearest for resizing."""
    offset = {"pad": multiple_of - 1, "crop": 0}.get(shape_mode, multiple_of / 2)
    steps: IntArray = np.maximum((sizes + offset) // multiple_of, 1).astype(np.int64)
    return steps * multiple_of


def assign_shapes(
    sizes: IntArray, shapes: IntArray | None, options: PlanOptions, aspects: IntArray | None = None
) -> IntArray:
    """The shape of each size. One that no shape can be padded or cropped to gets a shape of its own.
    `"resize"` takes the shape that is nearest in aspect to the size in `aspects`; see `PlanOptions`."""
    shape_mode, multiple_of = options.shape_mode, options.multiple_of
    own = own_shapes(sizes, shape_mode, multiple_of)
    if shapes is None:
        return own
    if shape_mode in RESAMPLING:
        points, weights = _features(sizes), np.array([1, options.area_weight])
        points[:, 0] = points[:, 0] if aspects is None else _features(aspects)[:, 0]
        return shapes[_nearest(points * weights, _features(shapes) * weights)[0]]
    sign = 1 if shape_mode == "pad" else -1
    # An image below `multiple_of` has to be padded even when cropping.
    served = cheapest(sign * np.maximum(sizes, multiple_of), sign * shapes, sign=sign)
    return np.where(served[:, None] < 0, own, shapes[served])


def placed_sizes(sizes: IntArray, shapes: IntArray, shape_mode: str) -> IntArray:
    """The sizes that whole images have when they are put into their shapes; see `warp.resampled`."""
    if shape_mode != "resize":
        return shapes if shape_mode == "stretch" else sizes
    return np.asarray(np.maximum(np.rint(sizes * (shapes / sizes).max(axis=1, keepdims=True)), shapes), np.int64)


def padded_and_cut(sizes: IntArray, shapes: IntArray, counts: IntArray, shape_mode: str) -> tuple[float, float]:
    """The pixels added and those lost, as shares of the images' own, when `counts` of each size get their shape."""
    own, outer = sizes.astype(np.float64), (sizes if shape_mode == "stretch" else shapes).astype(np.float64)
    if shape_mode == "resize":
        outer = np.minimum(outer / (outer / own).max(axis=1, keepdims=True), own)
    real, whole, kept = ((each.prod(axis=1) * counts).sum() for each in (own, outer, np.minimum(own, outer)))
    return float((whole - kept) / real), float((real - kept) / real)


def _features(sizes: Array) -> FloatArray:
    """Log aspect ratio and log area."""
    height, width = np.log(sizes).T
    return np.stack([width - height, width + height], axis=1)


def _nearest(points: FloatArray, centres: FloatArray) -> tuple[IntArray, FloatArray]:
    numbers, least = np.zeros(len(points), np.int64), np.full(len(points), np.inf)
    aspects, areas = np.ascontiguousarray(points.T)
    for number, (aspect, area) in enumerate(centres):
        distance = (aspects - aspect) ** 2 + (areas - area) ** 2
        numbers[distance < least] = number
        least = np.minimum(least, distance)
    return numbers, least


def _means(points: FloatArray, weights: Array, ids: Array) -> tuple[Any, Any]:
    totals = np.bincount(ids, weights)
    sums = np.stack([np.bincount(ids, weights * column) for column in points.T], axis=1)
    return sums[totals > 0] / totals[totals > 0, None], totals[totals > 0]


def _centres(sizes: IntArray, counts: IntArray, number: int) -> FloatArray:
    """Weighted k-means, the best of several k-means++ starts, as fractional (height, width)."""
    points, weights, step = _features(sizes), counts.astype(np.float64), 0.01
    while len(points) > max(_MOST_SIZES, 4 * number):
        cells = (points // step).astype(np.int64)
        ids = np.unique(cells[:, 0] * 2**20 + cells[:, 1], return_inverse=True)[1]
        (points, weights), step = _means(points, weights, ids), step * 1.3
    rng = np.random.default_rng(0)
    results = []
    for _ in range(_RESTARTS):
        centres, distance = points[:0], np.full(len(points), 1e6)
        while len(centres) < number and distance.any():
            drawn = points[[rng.choice(len(points), p=weights * distance / (weights * distance).sum())]]
            centres, distance = (np.concatenate([centres, drawn]), np.minimum(distance, _nearest(points, drawn)[1]))
        for _ in range(_ITERATIONS):
            centres = _means(points, weights, _nearest(points, centres)[0])[0]
        results.append((float((_nearest(points, centres)[1] * weights).sum()), centres))
    aspect, area = min(results, key=lambda result: result[0])[1].T
    return np.stack([np.exp((area - aspect) / 2), np.exp((area + aspect) / 2)], axis=1)


def automatic_shapes(sizes: IntArray, counts: IntArray, options: PlanOptions, batch_size: int) -> IntArray | None:
    """The fewest shapes that waste little on `counts` images of each size, or `None` if the sizes can stay exact.
    A batch of one rare size is small, and no random sample. Few shapes mend both, and keep compiling short."""
    mode, multiple_of = options.shape_mode, options.multiple_of
    exact, rows = distinct_sizes(own_shapes(sizes, mode, multiple_of), counts)
    if len(exact) <= _FEW_SIZES:
        return None
    lengths = np.full(len(exact), batch_size)
    if options.pixels_per_batch is not None:
        lengths = np.clip(options.pixels_per_batch // exact.prod(axis=1), 1, batch_size)
    if len(exact) <= _SOME_SIZES and rows.sum() >= _FULL_ENOUGH * (-(-rows // lengths) * lengths).sum():
        return None

    @functools.cache
    def search(number: int, *, thorough: bool) -> tuple[float, IntArray]:
        shapes = best_shapes(sizes, counts, number, mode, multiple_of, thorough=thorough)
        return _waste(sizes, assign_shapes(sizes, shapes, options), counts, mode), shapes

    # A quick search finds about the right number. The thorough one may then do with fewer.
    numbers = range(1, _MOST_SHAPES)
    number = 1 + bisect.bisect_left(numbers, True, key=lambda each: search(each, thorough=False)[0] <= _MOST_WASTE)
    while number > 1 and search(number - 1, thorough=False)[0] <= _MOST_WASTE * _MOST_GAIN:
        if search(number - 1, thorough=True)[0] > _MOST_WASTE:
            break
        number -= 1
    return min(search(number, thorough=True), search(number, thorough=False), key=lambda found: found[0])[1]


def _waste(sizes: IntArray, fitted: IntArray, counts: IntArray, shape_mode: str) -> float:
    """The pixels that are added, cut, distorted or resampled away, as a share of the images' own."""
    padded, cut = padded_and_cut(sizes, fitted, counts, "resize" if shape_mode == "stretch" else shape_mode)
    if shape_mode not in RESAMPLING:
        return padded + cut
    own = sizes.prod(axis=1, dtype=np.float64)
    return cut + float((np.abs(fitted.prod(axis=1) - own) * counts).sum() / (own * counts).sum())
