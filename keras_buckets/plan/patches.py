"""Patch packing (NaViT, Dehghani et al. 2023): images of any size share rows of tokens, so all batches have one shape.

Which lengths share a row is fixed at construction, so `len()` never changes. An epoch swaps images of equal length and
reorders the rows.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from keras_buckets.arrays import DEFAULT_BATCH_SIZE, IntArray, places_in_runs, stable_order, starts_of
from keras_buckets.errors import InputError, counted, listing
from keras_buckets.plan.bins import fill_bins
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.plan.shapes import own_shapes
from keras_buckets.plan.step import ALONE, PlanOptions, Ranks, Slots, Step
from keras_buckets.plan.streams import Stream, generator

# A small table may have no two images of one length to swap. It is packed anew for each epoch, unless that needs more
# rows.
_PACKED_ANEW_UP_TO, _TRIES = 2000, 8


class _Bins(NamedTuple):
    """The length of each image, row after row, and how many images each row of tokens has."""

    lengths: IntArray
    counts: IntArray


class _PackedEpoch(NamedTuple):
    number: int
    bins: _Bins
    starts: IntArray
    rows: IntArray  # For each of the bins' lengths, a row of the table.
    order: IntArray


def patch_canvases(sizes: IntArray, options: PlanOptions, *, fixed: bool) -> IntArray:
    """The sizes of images in whole patches. A crop is not padded to its size, since that would only waste tokens."""
    kept = sizes if options.crop is None or fixed else np.minimum(sizes, options.crop)
    mode = options.shape_mode if options.crop is None or fixed else "pad"
    return own_shapes(kept, mode, math.lcm(options.patch_size or 1, options.multiple_of))


def over_budget_advice(options: PlanOptions) -> str:
    """The end of the error for an image with more patches than a row holds."""
    area = (options.tokens_per_row or 0) * (options.patch_size or 0) ** 2 // 2
    return f"Shrink the images with area={area} or less, or with max_side; or raise tokens_per_row"


class PatchPlan(BucketPlan):
    """See `BucketPlan`. Here `shapes` are the images' sizes in whole patches, and `batch_size` counts rows of tokens.

    Attributes:
        slots: The images that a row of tokens has room for, which is the second axis of `y`.
        fill: The share of all tokens that belong to an image.
    """

    def __init__(
        self, heights: IntArray, widths: IntArray, options: PlanOptions, ranks: Ranks = ALONE, **more: Any
    ) -> None:
        self.patch_size, self.tokens_per_row = int(options.patch_size or 1), int(options.tokens_per_row or 1)
        options = replace(options, batch_size=options.batch_size or DEFAULT_BATCH_SIZE)
        super().__init__(heights, widths, options, ranks, **more)
        self.exact, self.may_fill = bool((self.shapes[self.shape_of_size] == self.sizes).all()), True
        self._packed: _PackedEpoch | None = None

    def _assign_shapes(self) -> tuple[IntArray, IntArray]:
        shapes, numbers = np.unique(
            patch_canvases(self.sizes, self.options, fixed=self._fixed), axis=0, return_inverse=True
        )
        return numbers.reshape(-1)[self.size_ids], shapes

    def _cut(self) -> None:
        options, ranks = self.options, self.ranks
        self._tokens: IntArray = (self.shapes // self.patch_size).prod(axis=1)
        if over := np.flatnonzero(self._tokens[self.shape_ids] > self.tokens_per_row).tolist():
            rows = [f"row {row}: {self._tokens[self.shape_ids[row]]:,} patches" for row in over]
            raise InputError(
                f"{counted(len(over), 'image')} would not fit into tokens_per_row={self.tokens_per_row}:"
                f"{listing(rows)}\n{over_budget_advice(options)}."
            )
        self._rows = stable_order(self.shape_ids)
        lengths = np.sort(np.repeat(self._tokens, self.draw_counts))
        self._bins = self._filled(np.random.default_rng(0).permutation(lengths), options.images_per_row)
        self.slots = options.images_per_row or int(self._bins.counts.max())
        count, length = len(self._bins.counts), self.batch_size
        if count < length * ranks.world_size and not self.fill_rare:
            length = -(-count // (ranks.world_size * ranks.devices)) * ranks.devices
        in_a_step = length * ranks.world_size
        steps = count // in_a_step if options.remainder == "drop" else -(-count // in_a_step)
        if not steps:
            raise InputError(
                f'remainder="drop" leaves no batch: the images fill only {counted(count, "row")} of tokens.'
            )
        self._room = steps * length * ranks.world_size
        self.batch_length, self.batch_shape = np.full(steps, length), np.zeros(steps, np.int64)
        # How many images a step has changes with the epoch. These are even shares of their expected number.
        seen = round(len(lengths) * min(self._room / count, 1))
        self.batch_real = np.diff(np.arange(steps + 1) * seen // steps)
        self.fill = float(lengths.sum() / (max(self._room, count) * self.tokens_per_row))

    def _filled(self, lengths: IntArray, most: int | None) -> _Bins:
        order, counts = fill_bins(lengths.tolist(), self.tokens_per_row, most or self.tokens_per_row)
        return _Bins(np.array(order, np.int64), np.array(counts, np.int64))

    @property
    def filler(self) -> int:
        """Empty slots in an epoch, over all ranks."""
        return int(self._room * self.slots - self.batch_real.sum())

    @property
    def mixes_rows(self) -> bool:
        return self.options.shuffle or len(self) == 1

    def every_row_once(self, ranks: Ranks, *, full: bool, crop: bool) -> "PatchPlan":
        """A `crop` is always kept, since a row of tokens may have no room for the whole image."""
        options = replace(self._options_for_every_row(full=False, crop=True), images_per_row=self.slots)
        heights, widths = self.sizes[self.size_ids].T
        return PatchPlan(heights, widths, options, ranks, fill_rare=full, fixed=self._fixed)

    def identity(self) -> tuple[Any, ...]:
        return *super().identity(), self.patch_size, self.tokens_per_row, self.slots, *self._bins

    def step(self, epoch: int, index: int) -> Step:
        """This rank's rows of tokens. Those of the last step that no image is left for stay empty."""
        state = self._packed
        if state is None or state.number != epoch:
            state = self._packed = self._pack(epoch)
        length, world = self.batch_length.item(index), self.ranks.world_size
        bins = state.order[index * length * world : (index + 1) * length * world][self.ranks.rank :: world]
        counts = state.bins.counts[bins]
        slots = places_in_runs(counts)
        items = np.repeat(state.starts[bins], counts) + slots
        rows, before = state.rows[items], starts_of(state.bins.lengths[items])
        firsts = before - before[np.arange(len(items)) - slots]
        token_rows = np.repeat(np.arange(len(bins)), counts)
        places = Slots((length, self.slots), token_rows, slots, firsts, self.shapes[self.shape_ids[rows]])
        copies = None if self._balance is None else items
        return Step(epoch, rows, len(rows), copies, (self.tokens_per_row, 1), slots=places)

    def _pack(self, epoch: int) -> _PackedEpoch:
        options, bins = self.options, self._bins
        rng = generator(options.seed, Stream.PLAN, epoch)
        draws = np.arange(len(self.shape_ids)) if self._balance is None else self._balance.draw(rng)
        if options.shuffle:
            draws = rng.permutation(draws)
            for _ in range(_TRIES if len(draws) <= _PACKED_ANEW_UP_TO and options.remainder != "drop" else 0):
                if len((anew := self._filled(rng.permutation(bins.lengths), self.slots)).counts) <= self._room:
                    bins = anew
                    break
        rows = np.empty_like(draws)
        rows[stable_order(bins.lengths)] = draws[stable_order(self._tokens[self.shape_ids[draws]])]
        mixed = options.shuffle or options.remainder == "drop"
        order = rng.permutation(len(bins.counts)) if mixed else np.arange(len(bins.counts))
        return _PackedEpoch(epoch, bins, starts_of(bins.counts), rows, order)
