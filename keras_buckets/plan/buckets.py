"""Same-shape batches: those of every epoch, as a pure function of sizes, options and the epoch's number.

How many batches there are, and the shape and length of each, is fixed at construction. An epoch only decides
which rows fill them, and in which order they come. So `len()` and the compiled shapes never change.
"""

from typing import Any, NamedTuple

import numpy as np

from keras_buckets.arrays import IntArray, group_sizes, places_in_runs, stable_order, starts_of, usable_batches
from keras_buckets.errors import InputError, counted, listing, warn
from keras_buckets.options import AUTO, RESAMPLING, PlanOptions
from keras_buckets.plan.base import ALONE, THIN, Plan, PlanInput, Ranks, Step
from keras_buckets.plan.shapes import assign_shapes, automatic_shapes, best_shapes, own_shapes
from keras_buckets.plan.sizing import draw_scales, lead_with_unlike_scales, scaled
from keras_buckets.plan.streams import Stream, generator

_MANY_COMPILES = 50


class _Epoch(NamedTuple):
    number: int
    draws: IntArray
    order: IntArray
    scales: IntArray  # For each step, a position in the plan's scales.


class BucketPlan(Plan):
    """Batches of one shape each. `batch_shape` and `batch_real` hold each step's shape and its rows over all ranks."""

    def __init__(self, rows: PlanInput, options: PlanOptions, ranks: Ranks = ALONE, *, fill_rare: bool = True) -> None:
        super().__init__(rows, options, ranks, fill_rare=fill_rare)
        if options.batch_size is None:
            self.stored, self.batch_size = usable_batches(rows.stored, self.size_ids)
        else:
            self.batch_size = int(options.batch_size)
        self.chosen = self._choose_shapes()
        self.exact = self.chosen is None and options.multiple_of == 1 and self.crop is None
        self.shape_ids, self.shapes = self._assign_shapes()
        self.canvases = np.stack([self._shapes_at(scale) for scale in self.scales])
        self._most_pixels = self.canvases.max(axis=0).prod(axis=1)
        self._count_draws()
        self.may_fill = options.remainder == "fill" or ranks.world_size * ranks.devices > 1
        plain = self.exact and not self.may_fill and options.remainder == "keep" and not options.pixels_per_batch
        if self.stored is not None and plain and self.repeating is None and rows.left_out is None:
            self._keep_stored(self.stored)
        else:
            self._cut()
        real, filler = self.rows_and_filler(0)
        self.weight = 1 + filler / real
        self._epoch: _Epoch | None = None

    @classmethod
    def of_rows(cls, count: int, options: PlanOptions, ranks: Ranks = ALONE) -> "BucketPlan":
        """Plan batches for rows that have no size, such as those of a table of numbers."""
        return cls(PlanInput(np.ones((count, 2), np.int64)), options, ranks)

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
        ids, sizes, aspects = self.size_ids, self.sizes, None
        if self.shape_mode in RESAMPLING and self.rows.aspects is not None and self.options.area_weight < 1:
            ids, aspects = group_sizes(*self.rows.aspects.T)
            sizes = np.empty_like(aspects)
            sizes[ids] = self.rows.sizes
        numbers, shapes = group_sizes(*assign_shapes(sizes, self.chosen, self.options, aspects).T)
        return numbers[ids], shapes

    def _shapes_at(self, scale: float) -> IntArray:
        if scale == 1 or self.rows.fixed or self.crop is not None:
            return self.shapes
        return own_shapes(scaled(self.shapes, scale), self.shape_mode, self.options.multiple_of)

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
            lengths = np.minimum(lengths, options.pixels_per_batch // self._most_pixels)
        lengths = np.maximum(lengths // ranks.devices, 1) * ranks.devices
        steps = lengths * ranks.world_size
        batches = counts // steps if options.remainder == "drop" else -(-counts // steps)
        if not batches.any():
            way_out = 'Use remainder="keep", a smaller batch_size, or max_shapes.'
            raise InputError(f'remainder="drop" leaves no batch: no shape has {int(steps.min())} rows. {way_out}')
        self._rows = self.drawn_rows[stable_order(self.shape_ids[self.drawn_rows])]
        self.batch_shape = shape = np.repeat(np.arange(len(counts)), batches)
        within = places_in_runs(batches) * steps[shape]
        self._batch_start = starts_of(counts)[shape] + within
        self.batch_real = np.minimum(steps[shape], counts[shape] - within)
        needed = -(-self.batch_real // (ranks.world_size * ranks.devices)) * ranks.devices
        if options.remainder == "keep":
            self.batch_length = needed
        else:
            self.batch_length = np.where(self.fill_rare | (counts >= steps)[shape], lengths[shape], needed)

    def rows_and_filler(self, epoch: int) -> tuple[int, int]:
        real = int(self.batch_real.sum())
        return real, int(self.batch_length.sum()) * self.ranks.world_size - real

    def fill(self) -> float:
        room = np.full(len(self.batch_length), self.batch_size)
        if self.options.pixels_per_batch is not None:
            room = np.clip(self.options.pixels_per_batch // self._most_pixels[self.batch_shape], 1, room)
        return float(self.batch_real.sum() / (np.maximum(room, self.batch_length).sum() * self.ranks.world_size))

    def mixes_rows(self) -> bool:
        return len(self.shapes) == 1 and (len(self) == 1 or (self.options.shuffle and self.batch_size > 1))

    def shapes_in_use(self) -> int:
        return len(np.unique(self.batch_shape))

    def compiled_shapes(self) -> int:
        pairs = np.unique(self.batch_shape * (self.batch_size + 1) + self.batch_length)
        shapes, lengths = np.divmod(pairs, self.batch_size + 1)
        programs = np.concatenate([np.column_stack([lengths, canvases[shapes]]) for canvases in self.canvases])
        return len(programs if len(self.canvases) == 1 else np.unique(programs, axis=0))

    def largest_batch(self, per_pixel: int, per_row: int = 0) -> int:
        return int(((self._most_pixels * float(per_pixel) + per_row)[self.batch_shape] * self.batch_length).max())

    def advise(self, *, compiling: bool, where: str = "") -> None:
        """`where` names the class that has the options which are advised, if it is not the caller."""
        options, name = self.options, "height {}, width {}".format
        seen = np.bincount(self.batch_shape, minlength=len(self.shapes)) > 0
        if unseen := np.flatnonzero(~seen & (self.draw_counts > 0)).tolist():
            lost = int(self.draw_counts.sum() - self.batch_real.sum())
            shapes = [f"{name(*self.shapes[at])}: {counted(self.draw_counts.item(at), 'row')}" for at in unseen]
            warn(
                f'remainder="drop" leaves out {counted(lost, "row")} in each epoch, and {counted(len(unseen), "shape")}'
                f' will never be seen:{listing(shapes)}\nUse max_shapes, or remainder="fill".'
            )
        if over := np.flatnonzero((self._most_pixels > (options.pixels_per_batch or np.inf))[self.shape_ids]).tolist():
            rows = [f"row {row}: {name(*self.shapes[self.shape_ids[row]])}" for row in over]
            problem = f"Over pixels_per_batch={options.pixels_per_batch:,}, and so alone in a batch:{listing(rows)}"
            warn(f"{problem}\nShrink them with max_side, or raise the budget.")
        asked = np.inf if self.rows.repeats is None else self.rows.repeats[self.drawn_rows].sum()
        if self.draw_counts.sum() > 1.05 * asked + 1:
            problem = f"Each shape needs a whole number of rows, so an epoch has {self.draw_counts.sum():,},"
            warn(f"{problem} where repeat_col asks for {asked:,.0f}. Use fewer shapes, with max_shapes.")
        fewer = ("max_shapes=8" if self.chosen is None else "a lower max_shapes") + (where and f" in {where}")
        automatic = options.max_shapes == AUTO and self.chosen is not None
        if options.shuffle and len(self.shapes) > 1 and (fill := self.fill()) < THIN and not automatic and not where:
            warn(f"The batches are only {fill:.0%} full, in {len(self.shapes):,} shapes, which is slow. Try {fewer}.")
        if compiling and (programs := self.compiled_shapes()) > _MANY_COMPILES:
            problem = f"The batches are of {programs:,} distinct shapes, and this backend compiles for each."
            warn(f'{problem} That takes seconds. Try {fewer} with remainder="fill".')

    def identity(self) -> tuple[Any, ...]:
        return *super().identity(), self.batch_shape, self.batch_real, self.batch_length, self.draw_counts, self._rows

    def _step(self, epoch: int, index: int) -> Step:
        """This rank's batch at one step. Rows are dealt to the ranks in turn, which spreads the filler."""
        state = self._epoch
        if state is None or state.number != epoch:
            state = self._epoch = self._draw(epoch)
        return self._batch(state, index, self.ranks)

    def _batch(self, state: _Epoch, index: int, ranks: Ranks) -> Step:
        number = state.order.item(index)
        start, real = self._batch_start.item(number), self.batch_real.item(number)
        length = self.batch_length.item(number)
        rank, world = ranks.rank, ranks.world_size
        step = state.draws[start : start + real]
        copies = None
        if world > 1 or real < length or self.repeating is not None:
            dealt = np.arange(rank, length * world, world) % real
            step, copies = step[dealt], None if self.repeating is None else start + dealt
        scale = state.scales.item(index)
        height, width = self.canvases[scale, self.batch_shape.item(number)].tolist()
        return Step(state.number, step, len(range(rank, real, world)), copies, (height, width), self.scales[scale])

    def _draw(self, epoch: int) -> _Epoch:
        options, batches = self.options, len(self.batch_length)
        rng = generator(options.seed, Stream.PLAN, epoch)
        draws = self._rows.copy() if self.repeating is None else self.repeating.draw(epoch, rng)
        order = np.arange(batches, dtype=np.int64)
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
        scales = np.zeros(batches, np.int64)
        if len(self.scales) > 1:
            scales = draw_scales(generator(options.seed, Stream.SCALES, epoch), len(self.scales), batches)
            if batches > 1:
                lead_with_unlike_scales(scales, self.canvases[:, self.batch_shape[order[:2]]], self.canvases)
        return _Epoch(epoch, draws, order, scales)


class UnevenPlan(BucketPlan):
    """For batches that have no weights with which to mark filler. PyTorch's ranks need not share a shape or a length.
    So each takes whole batches, and the largest batches are halved until all ranks get equally many."""

    def __init__(self, rows: PlanInput, options: PlanOptions, ranks: Ranks = ALONE, *, fill_rare: bool = True) -> None:
        super().__init__(rows, options, ALONE, fill_rare=fill_rare)
        while len(self.batch_real) % ranks.world_size and (real := self.batch_real.max()) > 1:
            again = np.append(np.arange(len(self.batch_real)), largest := int(self.batch_real.argmax()))
            self.batch_real, self.batch_shape = self.batch_real[again], self.batch_shape[again]
            self._batch_start, self.batch_real[[largest, -1]] = self._batch_start[again], (real // 2, real - real // 2)
            self._batch_start[-1] += real // 2
            self.batch_length = self.batch_length[again] if options.remainder == "fill" else self.batch_real
        self.ranks, self._spare = ranks, -len(self.batch_real) % ranks.world_size

    def __len__(self) -> int:
        return -(-len(self.batch_real) // self.ranks.world_size)

    def rows_and_filler(self, epoch: int) -> tuple[int, int]:
        real, spare = int(self.batch_real.sum()), len(self) * self.ranks.world_size - len(self.batch_real)
        return real, int(self.batch_length.sum() + spare * self.batch_length[0]) - real

    def fill(self) -> float:
        return super().fill() * self.ranks.world_size

    def advise(self, *, compiling: bool, where: str = "") -> None:
        super().advise(compiling=compiling, where=where)
        if self._spare:
            problem = f"Batches of one row cannot be halved, so {counted(self._spare, 'rank')} will repeat a row"
            warn(f"{problem} in the last step, where rows() gives -1. A larger batch_size or fewer shapes avoid that.")

    def _batch(self, state: _Epoch, index: int, ranks: Ranks) -> Step:
        rounds, number = divmod(index * ranks.world_size + ranks.rank, len(self.batch_real))
        step = super()._batch(state, number, ALONE)
        return step._replace(real=0) if rounds else step


def _lead_with_unlike_pair(order: IntArray, shapes: IntArray) -> None:
    """Swap into places 0 and 1 two batches that differ on every axis that varies.
    Keras's TensorFlow backend freezes each axis on which its first two batches agree."""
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
