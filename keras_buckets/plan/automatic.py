"""`max_shapes="auto"`: whether the sizes stay exact, and otherwise how many shapes they get.

A batch of one rare size is small, and is no random sample of the table. Few shapes mend both, and keep compiling short.
"""

import bisect
import functools

import numpy as np

from keras_buckets.arrays import IntArray
from keras_buckets.options import PlanOptions
from keras_buckets.plan.shapes import assign_shapes, best_shapes, distinct_sizes, own_shapes, padded_and_cut

_FEW_SIZES, _SOME_SIZES, _FULL_ENOUGH = 8, 32, 0.85
_MOST_SHAPES, _MOST_WASTE = 16, 0.1
_MOST_GAIN = 1.2  # The quick search seldom wastes more than this many times what the thorough one does.


def automatic_shapes(sizes: IntArray, counts: IntArray, options: PlanOptions, batch_size: int) -> IntArray | None:
    """The fewest shapes that waste little on `counts` images of each size, or `None` if the sizes can stay exact."""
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
    """The pixels that are added, cut or resampled away, as a share of the images' own."""
    padded, cut = padded_and_cut(sizes, fitted, counts, shape_mode)
    if shape_mode != "resize":
        return padded + cut
    own = sizes.prod(axis=1, dtype=np.float64)
    return cut + float((np.abs(fitted.prod(axis=1) - own) * counts).sum() / (own * counts).sum())
