"""The search behind padding and cropping: K corners, so that each point's cheapest corner above it costs least.

A corner (H, W) covers the points with h <= H and w <= W, at the cost H * W. Cropping is the same problem
with the sizes negated and the cost -H * W. This is a facility location problem, solved by local search: a
corner is taken out and put back wherever it saves most. All places on a grid are scored at once with prefix
sums, and the grid is drawn anew for each move, fine around the old place and coarse elsewhere, so every
height and width that occurs is within reach. When no such move helps, a few corners are taken out together.
"""

import numpy as np

from keras_buckets.arrays import FloatArray, IntArray

_Floats = FloatArray
_NEAR = np.array([0, 1, -1, 2, -2, 3, -3, 5, -5, 9, -9, 16, -16])
_FAR = 22
_MOST_POINTS = 6000
# The effort is counted in array cells and not in seconds, so the result is the same on any machine.
_EFFORT = 3e8
_CELLS_PER_MOVE = 40_000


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


def _thinned(points: IntArray, counts: IntArray) -> tuple[IntArray, _Floats]:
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
    def __init__(self, points: IntArray, weights: _Floats, number: int, sign: int) -> None:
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
