"""Drawing the values of a column equally often."""

import numpy as np

from keras_buckets.arrays import IntArray, places_in_runs, stable_order, starts_of
from keras_buckets.checks import within_limit


class Balance:
    """Draws every value as often as the commonest. No row is left out; the rarer values' rows are repeated.

    The repeats are shared out over the shapes once, and within a shape anew in each epoch. `quotas` holds the draws
    of each pair of a value and a shape, and `shape_ids` that shape.
    """

    def __init__(self, rows: IntArray, shape_ids: IntArray, values: IntArray) -> None:
        self._rows, (_, values, totals) = rows, np.unique(values, return_inverse=True, return_counts=True)
        repeats = int(totals.max()) * len(totals) - len(values)
        within_limit("MAX_REPEATS", repeats, "rows repeated in an epoch by balance")
        keys, first, self._cells = np.unique(shape_ids * len(totals) + values, return_index=True, return_inverse=True)
        self._sizes = np.bincount(self._cells)
        by_value = stable_order(values[first])
        value, reached = values[first][by_value], np.cumsum(self._sizes[by_value])
        due = value * totals.max() + (reached - starts_of(totals)[value]) * totals.max() // totals[value]
        self.quotas = np.empty_like(self._sizes)
        self.quotas[by_value] = np.diff(due, prepend=0)
        self.shape_ids = keys // len(totals)

    def draw(self, rng: np.random.Generator) -> IntArray:
        """An epoch's rows, sorted by shape."""
        rows = rng.permutation(len(self._cells))
        rows = rows[stable_order(self._cells[rows])]
        starts, sizes = (np.repeat(array, self.quotas) for array in (starts_of(self._sizes), self._sizes))
        return self._rows[rows[starts + places_in_runs(self.quotas) % sizes]]
