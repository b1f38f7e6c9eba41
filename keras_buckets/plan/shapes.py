"""Choosing a few shapes for many sizes, and giving each size its shape.

A corner (H, W) covers the points with h <= H and w <= W, at the cost H * W. Cropping is the same problem
with the sizes negated and the cost -H * W. This is a facility location problem, solved by local search: a
corner is taken out and put back wherever it saves most. All places on a grid are scored at once with prefix
sums, and the grid is drawn anew for each move, fine around the old place and coarse elsewhere, so every
height and width that occurs is within reach. When no such move helps, a few corners are taken out together.
"""

import bisect
import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_buckets.arrays import Array, FloatArray, IntArray, group_sizes
from keras_buckets.errors import InputError, one_of, whole_number
from keras_buckets.options import RESAMPLING, SHAPE_MODES, PlanOptions

_NEAR = np.array([0, 1, -1, 2, -2, 3, -3, 5, -5, 9, -9, 16, -16])
_FAR = 22
_MOST_POINTS = 6000
# The effort is counted in array cells and not in seconds, so the result is the same on any machine.
_EFFORT = 3e8
_CELLS_PER_MOVE = 40_000
_RESTARTS, _ITERATIONS, _MOST_SIZES = 8, 40, 6000
_FEW_SIZES, _SOME_SIZES, _FULL_ENOUGH = 8, 32, 0.85
_MOST_SHAPES, _MOST_WASTE = 16, 0.1
_WORTH_THOROUGHNESS = 1000  # For fewer images, the thorough search would take as long as an epoch.
_MOST_GAIN = 1.2  # The quick search seldom wastes more than this many times what the thorough one does.


def best_corners(points: IntArray, counts: IntArray, number: int, *, sign: int, thorough: bool = True) -> IntArray:
    """At most `number` corners that cover the distinct `points`. A `thorough` search goes beyond single moves."""
    search = _Search(*_thinned(points, counts), number, sign)
    corners = search.run(thorough)
    # Draw each corner in to the points that it serves; those of the search may have been rounded.
    for _ in range(3):
        served = cheapest(points, corners, sign=sign)
        tight = np.full_like(corners, points.min())
        np.maximum.at(tight, served, points)
        corners = tight[np.unique(served)]
    return corners


def cheapest(points: IntArray, corners: IntArray, *, sign: int) -> IntArray:
    """For each point, the number of the cheapest corner that covers it, or -1."""
    served = np.full(len(points), -1, np.int64)
    for number in np.argsort(sign * corners.prod(axis=1), kind="stable")[::-1]:
        served[(points[:, 0] <= corners[number, 0]) & (points[:, 1] <= corners[number, 1])] = number
    return served


def _thinned(points: IntArray, counts: IntArray) -> tuple[IntArray, FloatArray]:
    """Reduce the number of points, so that the search is quick. Rare points are merged into a corner above them."""
    weights = counts.astype(np.float64)
    logs = np.log(np.abs(points))
    step = 0.001
    merged, totals = points, weights
    common = counts > counts.sum() / (_MOST_POINTS / 4)
    while len(merged) > _MOST_POINTS:
        cells = (logs // step).astype(np.int64)
        keys = np.where(common, -1 - np.arange(len(points)), cells[:, 0] * 2**20 + cells[:, 1])
        ids = np.unique(keys, return_inverse=True)[1]
        totals = np.bincount(ids, weights).astype(np.float64)
        merged = np.full((len(totals), 2), points.min())
        np.maximum.at(merged, ids, points)
        step *= max(1.15, (len(merged) / _MOST_POINTS) ** 0.5)
    return merged, totals


class _Search:
    def __init__(self, points: IntArray, weights: FloatArray, number: int, sign: int) -> None:
        self._rng = np.random.default_rng(0)
        self._weights, self._sign = weights, sign
        # Heights and widths are handled as ranks among those that occur.
        self._values, self._ranks = zip(*(np.unique(side, return_inverse=True) for side in points.T), strict=True)
        self._own = sign * points.prod(axis=1).astype(np.float64)
        self._uncovered = float(np.abs(points).max(axis=0).prod()) * weights.sum() * 4
        self._corners = np.zeros((number, 2), np.int64)
        self._costs = np.full((number, len(points)), self._uncovered)
        self._prices = np.full(number, self._uncovered)
        self._effort = 0.0

    def run(self, thorough: bool) -> IntArray:
        number = len(self._corners)
        everyone = np.arange(number)
        for corner in range(number):
            self._place(corner, near=False)
        budget = self._effort + _EFFORT * min(1.0, (len(self._own) + 20) * number / 8000)
        best = self._settle(everyone, budget)
        while thorough and number > 1 and self._effort < budget:
            before = self._corners.copy(), self._costs.copy(), self._prices.copy()
            total = self._shake(budget)
            if total <= best:
                best = total
            else:
                self._corners, self._costs, self._prices = before
        return np.stack([self._values[axis][self._corners[:, axis]] for axis in (0, 1)], axis=1)

    def _total(self) -> float:
        return float((self._costs.min(axis=0) * self._weights).sum())

    def _shake(self, budget: float) -> float:
        """Force one corner elsewhere, or take out two neighbours, then let those around them adjust."""
        first = int(self._rng.integers(len(self._corners)))
        if self._rng.random() < 0.5:
            taken = self._neighbours(first)[: self._rng.integers(2, 4)]
            self._costs[taken] = self._prices[taken, None] = self._uncovered
            for corner in self._rng.permutation(taken):
                self._place(corner, near=False)
            return self._settle(self._neighbours(first)[:5], budget)
        left = self._neighbours(first)[1:4]
        waste = (self._costs.min(axis=0) - self._own) * self._weights + 1e-9
        point = self._rng.choice(len(waste), p=waste / waste.sum())
        self._set(first, self._ranks[0][point], self._ranks[1][point])
        return self._settle(np.array([*self._neighbours(first)[1:4], *left, first]), budget)

    def _neighbours(self, corner: int) -> IntArray:
        logs = np.log(np.abs([self._values[axis][self._corners[:, axis]] for axis in (0, 1)])).T
        distance = np.abs(logs - logs[corner]).sum(axis=1) * self._rng.uniform(0.6, 1.4, len(logs))
        return np.argsort(distance, kind="stable").astype(np.int64)

    def _settle(self, corners: IntArray, budget: float) -> float:
        """Move each of these corners to its best place, until that no longer helps."""
        total = self._total()
        while True:
            for corner in dict.fromkeys(corners.tolist()):
                self._place(corner, near=True)
            before, total = total, self._total()
            if total >= before or self._effort > budget:
                return total

    def _set(self, corner: int, row: int, column: int) -> None:
        self._corners[corner] = row, column
        self._prices[corner] = self._sign * float(self._values[0][row]) * float(self._values[1][column])
        covered = (self._ranks[0] <= row) & (self._ranks[1] <= column)
        self._costs[corner] = np.where(covered, self._prices[corner], self._uncovered)

    def _place(self, corner: int, *, near: bool) -> None:
        """Put one corner where it saves most, given all the others."""
        self._costs[corner] = self._prices[corner] = self._uncovered
        paid = self._costs.min(axis=0)
        levels = np.unique(self._prices)
        waste = np.cumsum((np.minimum(paid, 4 * np.abs(self._own)) - self._own) * self._weights)
        drawn = np.searchsorted(waste, self._rng.random(_FAR // 2) * waste[-1])
        lines, cells = [], np.searchsorted(levels, paid)
        for axis, (values, ranks) in enumerate(zip(self._values, self._ranks, strict=True)):
            parts = [
                self._corners[corner, axis] + (_NEAR if near else _NEAR[:1]),
                self._rng.integers(len(values), size=_FAR // 2),
                ranks[drawn],
                self._corners[self._rng.permutation(len(self._corners))[:6], axis],
                [len(values) - 1, ranks[paid == paid.max()].max()],
            ]
            on_grid = np.zeros(len(values), bool)
            on_grid[np.clip(np.concatenate(parts), 0, len(values) - 1)] = True
            lines.append(np.flatnonzero(on_grid))
            cells = cells * len(lines[-1]) + (np.cumsum(on_grid) - on_grid)[ranks]
        # below[level, i, j]: the weight of the points that pay that level now, and that (i, j) would cover.
        shape = (len(levels), len(lines[0]), len(lines[1]))
        below = np.bincount(cells, self._weights, minlength=int(np.prod(shape))).reshape(shape)
        below = below.cumsum(axis=1).cumsum(axis=2)
        price = self._sign * np.outer(self._values[0][lines[0]], self._values[1][lines[1]]).astype(np.float64)
        saving = (np.maximum(levels[:, None, None] - price, 0) * below).sum(axis=0)
        row, column = np.unravel_index(np.argmax(saving), saving.shape)
        self._set(corner, lines[0][row], lines[1][column])
        self._effort += _CELLS_PER_MOVE + below.size + len(paid) * (4 + len(self._corners) / 10)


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
    thorough = counts.sum() >= _WORTH_THOROUGHNESS
    while thorough and number > 1 and search(number - 1, thorough=False)[0] <= _MOST_WASTE * _MOST_GAIN:
        if search(number - 1, thorough=True)[0] > _MOST_WASTE:
            break
        number -= 1
    return min(search(number, thorough=thorough), search(number, thorough=False), key=lambda found: found[0])[1]


def _waste(sizes: IntArray, fitted: IntArray, counts: IntArray, shape_mode: str) -> float:
    """The pixels that are added, cut, distorted or resampled away, as a share of the images' own."""
    padded, cut = padded_and_cut(sizes, fitted, counts, "resize" if shape_mode == "stretch" else shape_mode)
    if shape_mode not in RESAMPLING:
        return padded + cut
    own = sizes.prod(axis=1, dtype=np.float64)
    return cut + float((np.abs(fitted.prod(axis=1) - own) * counts).sum() / (own * counts).sum())
