"""Same-shape batches: those of every epoch, as a pure function of sizes, options and the epoch's number.

How many batches there are, and the shape and length of each, is fixed at construction. An epoch only decides
which rows fill them, and in which order they come. So `len()` and the compiled shapes never change.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_buckets.arrays import IntArray, group_sizes, places_in_runs, stable_order, starts_of, usable_batches
from keras_buckets.errors import InputError
from keras_buckets.plan.automatic import automatic_shapes
from keras_buckets.plan.balance import Balance
from keras_buckets.plan.scales import draw_scales, lead_with_unlike_scales, scaled
from keras_buckets.plan.shapes import assign_shapes, best_shapes, nearest_aspects, own_shapes
from keras_buckets.plan.step import ALONE, AUTO, PlanOptions, Ranks, Step
from keras_buckets.plan.streams import Stream, generator


class _Epoch(NamedTuple):
    number: int
    draws: IntArray
    order: IntArray
    scales: IntArray  # For each step, a position in the plan's scales.


class BucketPlan:
    """Batches for images of these sizes. See `Plan`.

    The arrays `batch_shape`, `batch_real` and `batch_length` describe each step: its shape's number, its real
    rows over all ranks, and its length on one rank. `canvases` holds each shape at each of the `scales`.
    `weight` is that of a real row; see `weights`.

    Args:
        heights: One for each row.
        widths: One for each row.
        options: How rows become batches.
        ranks: This process's share of each step.
        stored: The index's `batch_idx`, which is kept if the options allow.
        balance: Each row's value of the column `options.balance`, as a number.
        fill_rare: Whether `remainder="fill"` also fills a shape that has fewer rows than one batch. Training needs
            that, to keep its steps alike. Serving does not: the shape is compiled once at either length.
        aspects: Each row's size before a sizing rule. With it, `"resize"` gives each row the shape of nearest aspect.
        fixed: The sizes are those that a transform gives, so `crop` and `scales` do not change them.
    """

    def __init__(
        self,
        heights: IntArray,
        widths: IntArray,
        options: PlanOptions,
        ranks: Ranks = ALONE,
        *,
        stored: IntArray | None = None,
        balance: IntArray | None = None,
        fill_rare: bool = True,
        aspects: IntArray | None = None,
        fixed: bool = False,
    ) -> None:
        self.options, self.ranks, self.fill_rare = options, ranks, fill_rare
        self._aspects, self._fixed = aspects, fixed
        self.crop = None if fixed else options.crop
        self.shape_mode = options.shape_mode if self.crop is None else "pad"
        self.scales: tuple[float, ...] = options.scales or (1.0,)
        self.size_ids, self.sizes = group_sizes(heights, widths)
        if options.batch_size is None:
            stored, self.batch_size = usable_batches(stored, self.size_ids)
        else:
            stored, self.batch_size = None, int(options.batch_size)
        self.chosen = self._choose_shapes()
        self.automatic = options.max_shapes == AUTO and self.chosen is not None
        self.exact = self.chosen is None and options.multiple_of == 1 and self.crop is None
        self.shape_ids, self.shapes = self._assign_shapes()
        self.canvases = np.stack([self._shapes_at(scale) for scale in self.scales])
        self.largest_shapes: IntArray = self.canvases.max(axis=0)

        if self.batch_size % ranks.devices:
            raise InputError(
                f"batch_size={self.batch_size} cannot be split over {ranks.devices} local devices. "
                f"Pass a multiple of {ranks.devices}."
            )
        self._balance = None if balance is None else Balance(self.shape_ids, balance)
        self.draw_counts = np.bincount(self.shape_ids) if self._balance is None else self._balance.shape_counts
        self.may_fill = options.remainder == "fill" or ranks.world_size * ranks.devices > 1
        plain = self.exact and balance is None and not self.may_fill and options.remainder == "keep"
        self.stored = stored
        if stored is not None and plain and options.pixels_per_batch is None:
            self._keep_stored(stored)
        else:
            self._cut()
        self.weight = 1 + self.filler / int(self.batch_real.sum())
        self._epoch: _Epoch | None = None

    @classmethod
    def of_rows(cls, count: int, options: PlanOptions, ranks: Ranks = ALONE) -> "BucketPlan":
        """Plan batches for rows that have no size, such as those of a table of numbers."""
        ones = np.ones(count, np.int64)
        return cls(ones, ones, options, ranks)

    def _choose_shapes(self) -> IntArray | None:
        options, counts = self.options, np.bincount(self.size_ids)
        if options.shapes is not None:
            return np.array(options.shapes, np.int64)
        if options.max_shapes is None:
            return None
        if options.max_shapes == AUTO:
            return automatic_shapes(self.sizes, counts, options, self.batch_size)
        return best_shapes(self.sizes, counts, int(options.max_shapes), options.shape_mode, options.multiple_of)

    def _assign_shapes(self) -> tuple[IntArray, IntArray]:
        """Each row's shape number, and the shapes. With `crop`, the chosen shapes serve only `like`."""
        if self.exact:
            return self.size_ids, self.sizes
        if self.crop is not None:
            return np.zeros_like(self.size_ids), np.array([self.crop], np.int64)
        ids = self.size_ids
        if self.shape_mode == "resize" and self._aspects is not None and self.chosen is not None:
            ids, aspects = group_sizes(self._aspects[:, 0], self._aspects[:, 1])
            sizes = np.empty_like(aspects)
            sizes[ids] = self.sizes[self.size_ids]
            fitted = nearest_aspects(aspects, sizes, self.chosen)
        else:
            fitted = assign_shapes(self.sizes, self.chosen, self.shape_mode, self.options.multiple_of)
        numbers, shapes = group_sizes(fitted[:, 0], fitted[:, 1])
        return numbers[ids], shapes

    def _shapes_at(self, scale: float) -> IntArray:
        if scale == 1 or self._fixed or self.crop is not None:
            return self.shapes
        return own_shapes(scaled(self.shapes, scale), self.shape_mode, self.options.multiple_of)

    def sizes_at(self, scale: float) -> IntArray:
        """`sizes` as they are fitted into the canvases of one of the scales."""
        return self.sizes if self._fixed else scaled(self.sizes, scale)

    @cached_property
    def shape_of_size(self) -> IntArray:
        """The shape number of each of `sizes`."""
        numbers = np.empty(len(self.sizes), np.int64)
        numbers[self.size_ids] = self.shape_ids
        return numbers

    def _keep_stored(self, stored: IntArray) -> None:
        self.batch_real = self.batch_length = np.bincount(stored)
        self.batch_shape = np.empty(len(self.batch_real), np.int64)
        self.batch_shape[stored] = self.shape_ids
        by_batch = stable_order(stored)
        self._rows = by_batch[stable_order(self.shape_ids[by_batch])]
        by_shape = stable_order(self.batch_shape)
        self._batch_start = np.empty_like(self.batch_real)
        self._batch_start[by_shape] = starts_of(self.batch_real[by_shape])

    def _cut(self) -> None:
        options, ranks, counts = self.options, self.ranks, self.draw_counts
        lengths = np.full(len(self.shapes), self.batch_size)
        if options.pixels_per_batch is not None:
            lengths = np.minimum(lengths, options.pixels_per_batch // self.largest_shapes.prod(axis=1))
        lengths = np.maximum(lengths // ranks.devices, 1) * ranks.devices
        steps = lengths * ranks.world_size
        batches = counts // steps if options.remainder == "drop" else -(-counts // steps)
        if not batches.any():
            raise InputError(
                f'remainder="drop" leaves no batch: no shape has {int(steps.min())} rows. '
                'Use remainder="keep", a smaller batch_size, or max_shapes.'
            )
        self._rows = stable_order(self.shape_ids)
        self.batch_shape = shape = np.repeat(np.arange(len(counts)), batches)
        within = places_in_runs(batches) * steps[shape]
        self._batch_start = starts_of(counts)[shape] + within
        self.batch_real = np.minimum(steps[shape], counts[shape] - within)
        needed = -(-self.batch_real // (ranks.world_size * ranks.devices)) * ranks.devices
        if options.remainder == "keep":
            self.batch_length = needed
        else:
            self.batch_length = np.where(self.fill_rare | (counts >= steps)[shape], lengths[shape], needed)

    def __len__(self) -> int:
        return len(self.batch_shape)

    @property
    def filler(self) -> int:
        """Filler rows in an epoch, over all ranks."""
        return int(self.batch_length.sum() * self.ranks.world_size - self.batch_real.sum())

    @property
    def may_pad(self) -> bool:
        """Whether batches can hold padding. When cropping, only an image below its shape is padded."""
        if self.shape_mode == "crop" or self.crop is not None:
            pairs = zip(self.scales, self.canvases, strict=True)
            return any((shapes[self.shape_of_size] > self.sizes_at(scale)).any() for scale, shapes in pairs)
        return self.shape_mode == "pad" and not self.exact

    @property
    def mixes_rows(self) -> bool:
        """Whether each batch is a random sample of the table, as BatchNormalization assumes."""
        return len(self.shapes) == 1 and (len(self) == 1 or (self.options.shuffle and self.batch_size > 1))

    def _options_for_every_row(self, *, full: bool, crop: bool) -> PlanOptions:
        return replace(
            self.options,
            batch_size=self.batch_size,
            shuffle=False,
            max_shapes=None,
            shapes=self.chosen,
            remainder="fill" if full or self.options.remainder == "fill" else "keep",
            scales=None,
            crop=self.options.crop if crop else None,
        )

    def every_row_once(self, ranks: Ranks, *, full: bool, crop: bool) -> "BucketPlan":
        options, (heights, widths) = self._options_for_every_row(full=full, crop=crop), self.sizes[self.size_ids].T
        return BucketPlan(heights, widths, options, ranks, fill_rare=full, aspects=self._aspects, fixed=self._fixed)

    def weights(self, length: int, real: NDArray[np.bool_] | None) -> NDArray[np.float32]:
        """The weights of a batch in which only the `real` rows count, or all.

        Keras averages the loss over filler rows too. One factor for the whole epoch undoes that exactly.
        """
        weights = np.full(length, self.weight, np.float32)
        return weights if real is None else weights * real

    def identity(self) -> tuple[Any, ...]:
        """All that the batches depend on, but for the rank."""
        options = self.options
        seed, world_size = int(options.seed), int(self.ranks.world_size)
        settings = seed, bool(options.shuffle), options.shape_mode, options.remainder, world_size
        structure = (self.batch_shape, self.batch_real, self.batch_length, self.draw_counts, self._rows)
        placing = options.scales, options.crop, options.align
        later = [] if placing == (None, None, "center") else [placing]
        return settings, self.size_ids, self.sizes, self.shapes, *structure, *later

    def step(self, epoch: int, index: int) -> Step:
        """This rank's batch at one step. Rows are dealt to the ranks in turn, which spreads the filler."""
        state = self._epoch
        if state is None or state.number != epoch:
            state = self._epoch = self._draw(epoch)
        number = state.order.item(index)
        start, real = self._batch_start.item(number), self.batch_real.item(number)
        length = self.batch_length.item(number)
        rank, world = self.ranks.rank, self.ranks.world_size
        step = state.draws[start : start + real]
        copies = None
        if world > 1 or real < length or self._balance is not None:
            dealt = np.arange(rank, length * world, world) % real
            step, copies = step[dealt], None if self._balance is None else start + dealt
        scale = state.scales.item(index)
        height, width = self.canvases[scale, self.batch_shape.item(number)].tolist()
        return Step(epoch, step, len(range(rank, real, world)), copies, (height, width), self.scales[scale])

    def _draw(self, epoch: int) -> _Epoch:
        options = self.options
        rng = generator(options.seed, Stream.PLAN, epoch)
        draws = self._rows.copy() if self._balance is None else self._balance.draw(rng)
        order = np.arange(len(self), dtype=np.int64)
        if options.shuffle or options.remainder == "drop":
            kept = np.bincount(self.batch_shape, self.batch_real, minlength=len(self.shapes)).astype(np.int64)
            runs = np.stack([starts_of(self.draw_counts), self.draw_counts, kept], axis=1)
            for start, count, keep in runs[self.draw_counts > 1].tolist():
                rng.shuffle(draws[start : start + count])
                if not options.shuffle:  # Chance decides only which rows are dropped.
                    draws[start : start + keep].sort()
        if options.shuffle:
            rng.shuffle(order)
        _lead_with_unlike_pair(order, self.shapes[self.batch_shape[order]])
        scales = np.zeros(len(self), np.int64)
        if len(self.scales) > 1:
            scales = draw_scales(generator(options.seed, Stream.SCALES, epoch), len(self.scales), len(self))
            if len(self) > 1:
                lead_with_unlike_scales(scales, self.canvases[:, self.batch_shape[order[:2]]], self.canvases)
        return _Epoch(epoch, draws, order, scales)


def _lead_with_unlike_pair(order: IntArray, shapes: IntArray) -> None:
    """Swap into places 0 and 1 two batches that differ on every axis that varies.

    Keras's TensorFlow backend freezes each axis on which its first two batches agree.
    """
    differs = shapes != shapes[0]
    varies = differs.any(axis=0)
    if not varies.any():
        return
    partners = (differs == varies).all(axis=1)
    if partners.any():
        swaps = [(1, int(np.argmax(partners)))]
    else:  # One batch differs from the first in height alone, another in width alone: they differ in both.
        first, second = sorted(np.argmax(differs, axis=0).tolist())
        swaps = [(0, second)] if first == 1 else [(0, first), (1, second)]
    for here, there in swaps:
        order[[here, there]] = order[[there, here]]
