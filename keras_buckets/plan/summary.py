"""What a plan will cost, before any image is read."""

from dataclasses import asdict, dataclass

import numpy as np

from keras_buckets.arrays import IntArray
from keras_buckets.plan.base import Plan
from keras_buckets.plan.shapes import padded_and_cut


@dataclass(frozen=True)
class Summary:
    """The figures that `summary()` returns about one epoch. Shares run from 0 to 1.

    Attributes:
        rows: The number of rows in the table.
        sizes: The number of different sizes among the images.
        shapes: The number of shapes into which they are fitted.
        compiled_shapes: The number of different shapes of whole batches. A compiling backend compiles once for each.
        batches: The number of batches in an epoch.
        batch_size: The most images in a batch.
        fill: The real images, as a share of what the batches could hold. Under patch packing it counts tokens.
        padding: The pixels that are added, as a share of the images' own.
        cropped: The share of the images' pixels that is cut off.
        filler_rows: The number of repeats that only fill up a batch.
        dropped_rows: The number of rows that are left out, by `remainder="drop"` or `repeat_col`, or as crowds.
        repeated_rows: The number of rows that `balance` or `repeat_col` adds.
        largest_batch_bytes: The size of the largest batch.
        shape_accuracy: The best accuracy that a model could reach on this table from the shape alone.
        majority_accuracy: The accuracy of always answering the commonest class.
        skipped_rows: The rows that have been skipped so far because they were unreadable.
        cache_bytes: The size of what the cache holds.
        cache_share: The share of the images that the cache holds.
        images_per_row: Under patch packing, the number of slots in a row of tokens.
    """

    rows: int
    sizes: int
    shapes: int
    compiled_shapes: int
    batches: int
    batch_size: int
    fill: float
    padding: float
    cropped: float
    filler_rows: int
    dropped_rows: int
    repeated_rows: int
    largest_batch_bytes: int
    shape_accuracy: float | None
    majority_accuracy: float | None
    skipped_rows: tuple[int, ...] = ()
    cache_bytes: int | None = None
    cache_share: float | None = None
    images_per_row: int | None = None

    def __repr__(self) -> str:
        lines = []
        for name, value in asdict(self).items():
            value = len(value) if isinstance(value, tuple) else value
            if value is not None:
                text = f"{value:.1%}" if isinstance(value, float) else f"{value:,}"
                lines.append(f"{name.replace('_', ' '):<20}{text:>14}")
        return "\n".join(lines)


def summarise(plan: Plan, classes: IntArray | None, row_bytes: tuple[int, int] = (1, 0), epoch: int = 0) -> Summary:
    """The figures of a plan, as means over its scales. `classes` holds each row's class number."""
    counts = np.bincount(plan.size_ids)
    fitted = zip(map(plan.sizes_at, plan.scales), plan.canvases[:, plan.shape_of_size], strict=True)
    shares = [padded_and_cut(sizes, shapes, counts, plan.shape_mode) for sizes, shapes in fitted]
    padding, cropped = np.mean(shares, axis=0).tolist()
    draws = plan.drawn_rows if plan.repeating is None else plan.repeating.draw(epoch, np.random.default_rng(0))
    repeated, (real, filler) = len(draws) - int(np.count_nonzero(np.bincount(draws))), plan.rows_and_filler(epoch)
    return Summary(
        rows=len(plan.size_ids),
        sizes=len(plan.sizes),
        shapes=plan.shapes_in_use(),
        compiled_shapes=plan.compiled_shapes(),
        batches=len(plan),
        batch_size=plan.batch_size,
        fill=plan.fill(),
        padding=padding,
        cropped=cropped,
        filler_rows=filler,
        dropped_rows=len(plan.size_ids) + repeated - real,
        repeated_rows=repeated,
        largest_batch_bytes=plan.largest_batch(*row_bytes),
        shape_accuracy=None if classes is None else _shape_accuracy(plan.shape_ids, classes),
        images_per_row=plan.slots,
        majority_accuracy=None if classes is None else float(np.bincount(classes).max() / len(classes)),
    )


def _shape_accuracy(shape_ids: IntArray, classes: IntArray) -> float:
    """The share of rows that have their shape's commonest class: the most that shape alone can score here."""
    width = int(classes.max()) + 1
    cells, counts = np.unique(shape_ids * width + classes, return_counts=True)
    best = np.zeros(int(shape_ids.max()) + 1, np.int64)
    np.maximum.at(best, cells // width, counts)
    return float(best.sum() / len(classes))
