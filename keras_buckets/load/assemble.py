"""From loaded pixels to a finished batch: filler, skipped rows, targets, weights and the batch transform."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_buckets.errors import listing, warn
from keras_buckets.index.numbering import IntArray
from keras_buckets.load.fields.base import Weights
from keras_buckets.load.fields.targets import Targets
from keras_buckets.load.options import Options
from keras_buckets.load.pixels.arrays import Pixels
from keras_buckets.load.prefetch import Loaded
from keras_buckets.load.transforms import BatchTransform
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.plan.step import Step


class Batch(NamedTuple):
    """A finished step. `targets` has an array for each output, under the key `None` if there is only one."""

    step: Step
    images: Pixels
    padding_mask: Pixels | None
    targets: dict[Any, Pixels]
    weights: Weights | None

    def as_tuple(self) -> Any:
        """`(x, y)` or `(x, y, weights)`. Without targets it is `x`, in a tuple of one if `x` is itself a pair."""
        x = self.images if self.padding_mask is None else (self.images, self.padding_mask)
        if not self.targets:
            return x if self.padding_mask is None else (x,)
        y = self.targets.get(None, self.targets)
        if self.weights is None:
            return x, y
        return x, y, self.weights if None in self.targets else dict.fromkeys(y, self.weights)


class Assembler:
    """Every batch gets the same structure: if any can need weights, all carry them.

    `skipped` maps the rows that could not be read to the reason. It is shared by all plans over one table.
    """

    def __init__(self, options: Options, targets: Targets, plan: BucketPlan, skipped: dict[int, str]) -> None:
        self._options, self._targets, self._plan, self._skipped = options, targets, plan, skipped
        self._spatial = {key: field for key, field in targets.fields.items() if field.spatial is not None}
        self._transform = None
        if options.batch.batch_transform is not None:
            keywords = ["images", *(each.spatial.batch_keyword for each in self._spatial.values() if each.spatial)]
            self._transform = BatchTransform(
                options.batch.batch_transform, keywords, channels_first=options.batch.channels_first
            )
        per_pixel = any(field.per_pixel for field in targets.fields.values())
        asked = options.fields.weight_col is not None or options.fields.class_weight is not None
        self._weighted = plan.may_fill or options.sample.on_error == "skip" or asked or (per_pixel and plan.may_pad)
        self._needs_inside = options.batch.return_mask or (per_pixel and self._weighted)

    def __call__(self, loaded: Loaded, index: int) -> Batch:
        options, step, arrays = self._options, loaded.step, loaded.arrays
        rows, real = self._fill_gaps(loaded)
        inside = None
        if self._needs_inside:
            inside = np.zeros((len(rows), *step.canvas), bool)
            for flags, row in zip(inside, rows.tolist(), strict=True):
                flags[self._plan.warp(row).target.slices()] = True
        if self._transform is not None:
            place = (step.epoch, index, self._plan.ranks.rank)
            arrays = self._transform(arrays, options.plan.seed, place, keep_size=inside is not None)
            if options.sample.rescale is not None:
                arrays[0] = np.multiply(arrays[0], np.float32(options.sample.rescale), dtype=np.float32)
        from_workers = dict(zip(self._spatial, arrays[1:], strict=True))
        for key, y in from_workers.items():
            self._spatial[key].check(y, rows)
        targets = {
            key: from_workers[key] if key in from_workers else field.take(rows)
            for key, field in self._targets.fields.items()
        }
        weights = None
        if self._weighted and targets:
            weights = self._targets.weights(targets, rows, self._plan.weights(len(rows), real), inside)
        padding_mask = None
        if options.batch.return_mask and inside is not None:
            padding_mask = np.expand_dims(inside, 1 if options.batch.channels_first else -1)
        return Batch(step, arrays[0], padding_mask, targets, weights)

    def _fill_gaps(self, loaded: Loaded) -> tuple[IntArray, NDArray[np.bool_] | None]:
        """Put repeats in the places of filler and of unreadable rows.

        Returns the rows that the batch now shows, and which of them count, or `None` if all do.
        """
        step, arrays, failed = loaded
        if self._skipped:  # A row that failed earlier may have been read this time.
            for row in np.delete(step.rows[: step.real], [at for at, _ in failed if at < step.real]).tolist():
                self._skipped.pop(row, None)
        if step.real == len(step.rows) and not failed:
            return step.rows, None
        fresh = {int(step.rows[at]): message for at, message in failed if step.rows[at] not in self._skipped}
        self._skipped.update(fresh)
        if fresh:
            warn(f"Skipped, with weight zero (see summary().skipped_rows):{listing(list(fresh.values()))}")
        rows, read = step.rows.copy(), np.arange(len(step.rows)) < (step.real or 1)
        read[[position for position, _ in failed]] = False
        good, gaps = np.flatnonzero(read), np.flatnonzero(~read)
        if not len(good):
            for array in arrays:
                array[...] = 0
            return rows, read
        for gap, stand_in in zip(gaps, np.resize(good, len(gaps)), strict=True):
            for array in (rows, *arrays):
                array[gap] = array[stand_in]
        return rows, read & (step.real > 0)
