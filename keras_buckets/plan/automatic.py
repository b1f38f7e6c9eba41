"""`max_shapes="auto"`: whether the sizes stay exact, and otherwise how many shapes they get.

A batch of one rare size is small, and is no random sample of the table. Few shapes mend both, and keep compiling short.
"""

import bisect
import functools

import numpy as np

from keras_buckets.index.numbering import IntArray
from keras_buckets.plan.shapes import assign_shapes, best_shapes, distinct_sizes, own_shapes, padded_and_cut
from keras_buckets.plan.step import PlanOptions

_FEW_SIZES, _SOME_SIZES, _FULL_ENOUGH = 8, 32, 0.85
_MOST_SHAPES, _MOST_WASTE = 16, 0.1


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
    def shapes(number: int, thorough: bool) -> IntArray:
        return best_shapes(sizes, counts, number, mode, multiple_of, thorough=thorough)

    def enough(number: int, thorough: bool = False) -> bool:
        fitted = assign_shapes(sizes, shapes(number, thorough), mode, multiple_of)
        return _waste(sizes, fitted, counts, mode) <= _MOST_WASTE

    # A quick search finds about the right number. The thorough one may then do with fewer.
    number = bisect.bisect_left(range(1, _MOST_SHAPES), True, key=enough) + 1
    while number > 1 and enough(number, True) and enough(number - 1, True):
        number -= 1
    return shapes(number, enough(number, True) or not enough(number))


def _waste(sizes: IntArray, fitted: IntArray, counts: IntArray, shape_mode: str) -> float:
    """The pixels that are added, cut or resampled away, as a share of the images' own."""
    padded, cut = padded_and_cut(sizes, fitted, counts, shape_mode)
    if shape_mode != "resize":
        return padded + cut
    own = sizes.prod(axis=1, dtype=np.float64)
    return cut + float((np.abs(fitted.prod(axis=1) - own) * counts).sum() / (own * counts).sum())
