"""Rows that do not come once in an epoch. Each shape gets the same number of draws in all epochs, its `counts`."""

import numpy as np

from keras_buckets.arrays import FloatArray, IntArray, places_in_runs, stable_order, starts_of
from keras_buckets.errors import within_limit
from keras_buckets.plan.streams import Stream, generator

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples fill the range from 0 to 1 more evenly than those of any other number.


class Balance:
    """Draws each value in its share. No row is left out; the rows of the values that are too rare are repeated.
    The repeats are shared out over the shapes once, and within a shape anew in each epoch."""

    def __init__(self, rows: IntArray, shape_ids: IntArray, values: IntArray, shares: FloatArray | None) -> None:
        self._rows, (present, values, totals) = rows, np.unique(values, return_inverse=True, return_counts=True)
        shares = np.ones(len(totals)) if shares is None else shares[present]
        wanted = np.rint(shares * (totals / shares).max())
        within_limit("MAX_REPEATS", int(wanted.sum()) - len(values), "rows repeated in an epoch by balance")
        keys, first, self._cells = np.unique(shape_ids * len(totals) + values, return_index=True, return_inverse=True)
        self._sizes, draws, by_value = np.bincount(self._cells), wanted.astype(np.int64), stable_order(values[first])
        value, reached = values[first][by_value], np.cumsum(self._sizes[by_value])
        due = starts_of(draws)[value] + (reached - starts_of(totals)[value]) * draws[value] // totals[value]
        self._quotas = np.empty_like(self._sizes)  # The draws of each pair of a value and a shape.
        self._quotas[by_value] = np.diff(due, prepend=0)
        self.counts = np.bincount(keys // len(totals), self._quotas).astype(np.int64)

    def draw(self, epoch: int, rng: np.random.Generator) -> IntArray:
        rows = rng.permutation(len(self._cells))
        rows = rows[stable_order(self._cells[rows])]
        starts, sizes = (np.repeat(array, self._quotas) for array in (starts_of(self._sizes), self._sizes))
        return self._rows[rows[starts + places_in_runs(self._quotas) % sizes]]


class Repeats:
    """Draws each row its whole number of times. Rows of one shape and fraction wait in a queue for further draws.

    The queues lie end to end on a line, each as long as its fractions together, and each shape ends on a whole number.
    An epoch draws once in every unit of that line, at an offset of its own, from the queue that lies there.
    """

    def __init__(self, rows: IntArray, shape_ids: IntArray, repeats: FloatArray, seed: int) -> None:
        within_limit("MAX_REPEATS", int(repeats.sum()) - len(rows), "rows repeated in an epoch by repeat_col")
        whole, fractions = np.divmod((repeats * 1e5).round().astype(np.int64), 10**5)
        fractions = np.where(whole | fractions, fractions, 1)
        order = np.lexsort((generator(seed, Stream.TURNS).random(len(rows)), fractions, shape_ids))
        self._rows, self._whole, self._shapes = rows[order], whole[order], shape_ids[order]
        _, self._starts, self._sizes = np.unique((shape_ids * 10**5 + fractions)[order], True, False, True)
        asked, shape = np.bincount(shape_ids, fractions).astype(np.int64), self._shapes[self._starts]
        turns = np.maximum(np.diff((np.cumsum(asked) + 10**5 // 2) // 10**5, prepend=0), asked > 0)
        reached = np.cumsum(fractions[order][self._starts] * self._sizes) - starts_of(asked)[shape]
        self._ends = starts_of(turns)[shape] + turns[shape] * (reached / np.maximum(asked, 1)[shape])
        self.counts = np.bincount(shape_ids, whole).astype(np.int64) + turns

    def _drawn_before(self, epoch: int) -> IntArray:
        offsets = np.sort((0.5 + np.arange(epoch) * _GOLDEN) % 1)
        reached: IntArray = epoch * self._ends.astype(np.int64) + np.searchsorted(offsets, self._ends % 1)
        return np.diff(reached, prepend=0)

    def draw(self, epoch: int, rng: np.random.Generator) -> IntArray:
        turns = self._drawn_before(epoch + 1) - (before := self._drawn_before(epoch))
        before, starts, sizes = (np.repeat(each, turns) for each in (before, self._starts, self._sizes))
        further = np.bincount(starts + (before + places_in_runs(turns)) % sizes, minlength=len(self._rows))
        rows, shapes = (np.repeat(each, self._whole + further) for each in (self._rows, self._shapes))
        return np.asarray(rows[np.lexsort((rows, shapes))], np.int64)
