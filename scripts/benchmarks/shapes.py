"""The padding of `choose_shapes` against a lower bound, and its time.

    python scripts/benchmarks/shapes.py [--sizes DIR]

DIR holds CSV files with the columns width, height and count. Without it, sizes are drawn at random.
"""

import time
from pathlib import Path

import common
import numpy as np
import pandas as pd

import keras_buckets as kb
from keras_buckets.options import PlanOptions
from keras_buckets.plan.shapes import assign_shapes


def lower_bound(sizes: np.ndarray, counts: np.ndarray, number: int, paid: np.ndarray, steps: int) -> float:
    """Fewer pixels than any `number` shapes need: a dual solution of the LP relaxation.

    Let each size pay a price. A shape then earns the sum of what the sizes that fit it pay above its area. For
    any prices, their sum less the earnings of the best `number` shapes is a lower bound. The prices begin at the
    areas `paid` in a known solution, and are improved by subgradient steps with momentum.
    """
    (heights, rows), (widths, columns) = (np.unique(side, return_inverse=True) for side in sizes.T)
    own, goal = sizes.prod(axis=1).astype(float), float(paid @ counts)
    area, stride = np.outer(heights, np.append(widths, 0)).astype(float), len(widths) + 1
    prices, best, rate, direction = paid.astype(float), float(own @ counts), 0.1, np.zeros(len(own))
    centre, scale = prices, np.sqrt(own) / counts**0.75
    for _ in range(steps):
        # On each height, a size pays over one run of widths. Add those runs up through their differences.
        reach = np.maximum(np.searchsorted(heights, prices / sizes[:, 1]) - rows, 0)
        size = np.repeat(np.arange(len(own)), reach)
        row = rows[size] + np.arange(len(size)) - np.repeat(np.cumsum(reach) - reach, reach)
        last = np.maximum(np.searchsorted(widths, prices[size] / heights[row]), columns[size])
        cells = np.concatenate([row * stride + columns[size], row * stride + last])
        money, people = (
            np.bincount(cells, np.concatenate([values[size], -values[size]]), area.size)
            .reshape(area.shape)
            .cumsum(axis=1)
            for values in (prices * counts, counts.astype(float))
        )
        earnings = (money - people * area).ravel()
        chosen = (
            np.flatnonzero(earnings > 0.5 * earnings.max())
            if (earnings > 0.5 * earnings.max()).sum() >= number
            else np.arange(area.size)
        )
        chosen = chosen[np.argpartition(-earnings[chosen], number - 1)[:number]]
        bound = float(prices @ counts - np.maximum(earnings[chosen], 0).sum())
        served = (
            (rows[:, None] <= chosen // stride)
            & (columns[:, None] <= chosen % stride)
            & (prices[:, None] > area.flat[chosen])
        )
        direction = 0.95 * direction + 0.05 * counts * (1 - served.sum(axis=1))
        if bound > best:
            best, centre, rate = bound, prices, min(rate * 1.1, 2)
        else:
            rate = max(rate * 0.98, 1e-3)
        centre = centre if best > own @ counts else prices
        step = rate * (goal - best) / (direction**2 @ scale + 1e-9)
        prices = np.maximum(centre + step * direction * scale, own)
    return best


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--sizes", type=Path)
    parser.add_argument("--steps", type=int, default=800, help="for the lower bound; more make it tighter (800)")
    parser.add_argument("--rows", type=int, default=400_000, help="for the timing on distinct sizes (400,000)")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    tables = {path.stem: pd.read_csv(path) for path in sorted(arguments.sizes.glob("*.csv"))} if arguments.sizes else {}
    tables = tables or {"random": pd.DataFrame(rng.integers(200, 400, (200, 3)), columns=["width", "height", "count"])}
    lines = []
    for name, table in tables.items():
        sizes, counts = table[["height", "width"]].to_numpy(), table["count"].to_numpy()
        real = sizes.prod(axis=1) @ counts
        for number in (16, 32):
            start = time.perf_counter()
            shapes = kb.choose_shapes(*np.repeat(sizes, counts, axis=0).T, max_shapes=number)
            seconds, paid = time.perf_counter() - start, assign_shapes(sizes, shapes, PlanOptions()).prod(axis=1)
            bound = lower_bound(sizes, counts, number, paid, arguments.steps)
            lines.append((name, number, f"{paid @ counts / real - 1:.2%}", f"{bound / real - 1:.2%}", f"{seconds:.1f}"))
    common.show("Padding added", ["sizes", "shapes", "padding", "lower bound", "seconds"], lines)

    lines = []
    for rows in (arguments.rows, 10 * arguments.rows):
        sides, times = np.exp(rng.normal(6.5, 0.5, (2, rows))).astype(int), []
        for mode in ("pad", "crop", "resize"):
            start = time.perf_counter()
            kb.choose_shapes(*sides, max_shapes=32, shape_mode=mode)
            times.append(f"{time.perf_counter() - start:.1f}")
        lines.append((f"{rows:,}", f"{len(np.unique(sides[0] << 32 | sides[1])):,}", *times))
    common.show(
        "Seconds for 32 shapes, with log-normal sides", ["rows", "distinct sizes", "pad", "crop", "resize"], lines
    )


if __name__ == "__main__":
    main()
