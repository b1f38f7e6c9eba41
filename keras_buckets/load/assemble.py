"""From loaded pixels to a finished batch: filler, skipped rows, targets, weights and the batch transform."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_buckets.arrays import IntArray
from keras_buckets.errors import InputError, listing, warn
from keras_buckets.feed.map_batch import BatchInfo, map_batch
from keras_buckets.fields.base import Finishing
from keras_buckets.fields.targets import Targets
from keras_buckets.load.batch_transform import BatchTransform, Parts
from keras_buckets.load.model_inputs import model_inputs, rescaled
from keras_buckets.load.patch_layout import packed_inputs
from keras_buckets.load.prefetch import Loaded
from keras_buckets.nested import mapped
from keras_buckets.options import Options
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.plan.placement import Warps
from keras_buckets.plan.step import Slots, Step
from keras_buckets.plan.streams import Stream, generator


class Batch(NamedTuple):
    """A finished step. Without targets, `y` and `weights` are `None`.

    If there are weights, `real` is false for the rows, slots or pixels that only fill up the batch, and `ignored` is
    true for any real pixels that have no target.
    """

    x: Any
    y: Any
    weights: Any
    real: NDArray[np.bool_] | None = None
    ignored: NDArray[np.bool_] | None = None

    def as_tuple(self) -> Any:
        """`(x, y)` or `(x, y, weights)`. Without targets it is `x`, in a tuple of one if `x` is itself a pair."""
        if self.y is None:
            return (self.x,) if isinstance(self.x, tuple | list) else self.x
        return (self.x, self.y) if self.weights is None else (self.x, self.y, self.weights)


class Assembler:
    """Every batch gets the same structure: if any can need weights, all carry them.

    `skipped` maps the rows that could not be read to the reason. It is shared by all plans over one table.
    `warps_of` tells where the rows of a step lie.

    Attributes:
        per_pixel: Whether `y` lies on the pixels.
        has_gaps: Whether some rows, slots or pixels of the batches must not count.
    """

    def __init__(
        self,
        options: Options,
        targets: Targets,
        plan: BucketPlan,
        skipped: dict[int, str],
        warps_of: Callable[[Step], list[Warps]],
    ) -> None:
        self._options, self._targets, self._plan, self._skipped = options, targets, plan, skipped
        self._warps_of, fields = warps_of, targets.fields.values()
        if options.plan.patch_size is not None and any(field.spatial is not None for field in fields):
            raise InputError("Patch packing takes no targets that lie on the pixels. Use max_shapes in its place.")
        self._transform = None
        if options.batch.batch_transform is not None:
            self._transform = BatchTransform(options, targets.fields)
        self.per_pixel = per_pixel = any(field.per_pixel for field in fields)
        asked = options.fields.weight_col is not None or options.fields.class_weight is not None
        needed = options.sample.on_error == "skip" or any(field.needs_weights for field in fields)
        self.has_gaps = bool(fields) and (needed or plan.filler > 0 or (per_pixel and plan.may_pad))
        self._weighted = plan.may_fill or asked or self.has_gaps
        self._needs_inside = options.batch.return_mask or (per_pixel and self._weighted)

    def __call__(self, loaded: Loaded, index: int) -> Batch:
        options, targets, step = self._options, self._targets, loaded.step
        self._note_skipped(loaded)
        if step.slots is not None:
            return self._packed(loaded, step.slots, index)
        shown, real = self._fill_gaps(loaded)
        rows, place = step.rows if shown is None else step.rows[shown], (step.epoch, index, self._plan.ranks.rank)
        warps: list[Warps] = []
        if self._needs_inside or options.batch.map_batch is not None:
            warps = self._warps_of(step)
            warps = warps if shown is None else [warps[position] for position in shown.tolist()]
        parts = self._parts(loaded, rows, warps)
        if self._transform is not None:
            parts = rescaled(self._transform(parts, options.plan.seed, place), options.sample.rescale)

        y: Any = parts.labels.get(None, parts.labels or parts.dense)
        weights = ignored = None
        if self._weighted:
            weights, real = self._plan.weights(len(rows), real), np.ones(len(rows), bool) if real is None else real
            weights = weights if parts.weights is None else weights * parts.weights
            if self.per_pixel:
                y, weights, real, ignored = self._for_each_pixel(y, weights, real, np.asarray(parts.inside))
        if None in targets.fields:
            y, weights = targets.fields[None].finish(y, Finishing(rows, step.canvas, weights, targets.of_classes))
        x = model_inputs(parts, {name: column[rows] for name, column in targets.inputs.items()}, options.batch)
        return self._finished(Batch(x, y, weights, real, ignored), lambda: self._info(rows, warps, step.epoch, index))

    def _for_each_pixel(self, y: Any, weights: Any, real: Any, inside: Any) -> tuple[Any, Any, Any, Any]:
        """`y`, and the `weights`, `real` and `ignored` of each of its pixels.

        A loss is the mean over the whole canvas. So a padded image's own pixels weigh more, and the loss is that of the
        image alone.
        """
        field = self._targets.fields[None]
        inside = field.real_pixels(inside)
        factors = inside[0].size / np.maximum(np.count_nonzero(inside, axis=(1, 2)), 1)
        weights, real = (weights * factors).astype(np.float32)[:, None, None] * inside, real[:, None, None] & inside
        if (ignored := field.ignored_pixels(y)) is None:
            return y, weights, real, None
        return y * ~ignored, weights * ~ignored, real, ignored & real

    def _packed(self, loaded: Loaded, slots: Slots, index: int) -> Batch:
        """Finish a batch of patches. A slot that is empty, or whose image is unreadable, has no tokens and weight
        zero.
        """
        targets, step, failed = self._targets, loaded.step, np.array([at for at, _ in loaded.failed], np.int64)
        x = packed_inputs(loaded.arrays[0], slots, self._options.plan.patch_size or 1, failed)
        x |= {name: slots.spread(column[step.rows]) for name, column in targets.inputs.items()}
        weights = self._plan.weights(len(step.rows), None)
        weights = weights if targets.of_rows is None else weights * targets.of_rows[step.rows]
        real = np.ones(len(step.rows), bool)
        weights[failed] = real[failed] = 0
        y = mapped(slots.spread, targets.take(step.rows)) if targets.fields else None
        return self._finished(
            Batch(x, y, slots.spread(weights), slots.spread(real)),
            lambda: self._info(step.rows, self._warps_of(step), step.epoch, index).in_slots(slots),
        )

    def _info(self, rows: IntArray, warps: list[Warps], epoch: int, index: int) -> BatchInfo:
        rng = generator(self._options.plan.seed, Stream.MAP_BATCH, epoch, index, self._plan.ranks.rank)
        return BatchInfo.of(rows, [each.both() for each in warps], rng)

    def _finished(self, batch: Batch, info: Callable[[], BatchInfo]) -> Batch:
        """Run `map_batch`, and repeat the weights for each output if there are several."""
        function = self._options.batch.map_batch
        x, y, weights = batch[:3] if function is None else map_batch(function, *batch[:3], info())
        if isinstance(weights, np.ndarray) and isinstance(y, dict) and None not in self._targets.fields:
            weights = dict.fromkeys(y, weights)
        return batch._replace(x=x, y=y, weights=None if y is None else weights)

    def _note_skipped(self, loaded: Loaded) -> None:
        step, _, failed = loaded
        if self._skipped:  # A row that failed earlier may have been read this time.
            for row in np.delete(step.rows[: step.real], [at for at, _ in failed if at < step.real]).tolist():
                self._skipped.pop(row, None)
        fresh = {int(step.rows[at]): message for at, message in failed if step.rows[at] not in self._skipped}
        self._skipped.update(fresh)
        if fresh:
            warn(f"Skipped, with weight zero (see summary().skipped_rows):{listing(list(fresh.values()))}")

    def _parts(self, loaded: Loaded, rows: IntArray, warps: list[Warps]) -> Parts:
        inside, (images, *dense), targets = None, loaded.arrays, self._targets
        if self._needs_inside:
            inside = np.zeros((len(rows), *loaded.step.canvas), bool)
            for flags, each in zip(inside, warps, strict=True):
                flags[each.after.target.slices()] = True
        labels = {key: field.take(rows) for key, field in targets.fields.items() if field.spatial is None}
        weights = None if targets.of_rows is None else targets.of_rows[rows]
        return Parts(images, dense[0] if dense else None, labels, weights, inside)

    def _fill_gaps(self, loaded: Loaded) -> tuple[IntArray | None, NDArray[np.bool_] | None]:
        """Put repeats in the places of filler and of unreadable rows.

        Returns the position in the step that each row now shows, and which rows count; `None` for both if all do.
        """
        step, arrays, failed = loaded
        if step.real == len(step.rows) and not failed:
            return None, None
        shown, read = np.arange(len(step.rows)), np.arange(len(step.rows)) < (step.real or 1)
        read[[position for position, _ in failed]] = False
        good, gaps = np.flatnonzero(read), np.flatnonzero(~read)
        if not len(good):
            for array in arrays:
                array[...] = 0
            return shown, read
        for gap, stand_in in zip(gaps, np.resize(good, len(gaps)), strict=True):
            for array in (shown, *arrays):
                array[gap] = array[stand_in]
        return shown, read & (step.real > 0)
