"""Patch packing (NaViT, Dehghani et al. 2023): images of any size share rows of tokens, so all batches have one shape.

Which lengths share a row is fixed at construction, so `len()` never changes. An epoch swaps images of equal length and
reorders the rows.
"""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from keras_buckets.arrays import DEFAULT_BATCH_SIZE, IntArray, places_in_runs, stable_order, starts_of
from keras_buckets.errors import InputError, counted, listing, warn
from keras_buckets.options import PlanOptions
from keras_buckets.plan.base import ALONE, THIN, Plan, PlanInput, Ranks, Slots, Step
from keras_buckets.plan.buckets import BucketPlan, UnevenPlan
from keras_buckets.plan.shapes import own_shapes
from keras_buckets.plan.streams import Stream, generator

# A small table may have no two images of one length to swap. It is packed anew for each epoch, unless that needs more
# rows.
_PACKED_ANEW_UP_TO, _TRIES = 2000, 8
_LOOK_AHEAD = 24  # Looking at more images would fill the rows at most half a point better, and take far longer.
_CLOSING_ITEMS = 4  # About this many images of a row are chosen to fit. The ones before them are taken as they come.
_GOOD_ENOUGH = 0.995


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


class PatchPlan(Plan):
    """Here `shapes` are the images' sizes in whole patches, and `batch_size` counts rows of tokens."""

    slots: int

    def __init__(self, rows: PlanInput, options: PlanOptions, ranks: Ranks = ALONE, *, fill_rare: bool = True) -> None:
        super().__init__(rows, options, ranks, fill_rare=fill_rare)
        self.patch_size, self.tokens_per_row = int(options.patch_size or 1), int(options.tokens_per_row or 1)
        self.batch_size = int(options.batch_size or DEFAULT_BATCH_SIZE)
        # A crop is not padded to its size, since that would only waste tokens.
        kept = self.sizes if self.crop is None else np.minimum(self.sizes, self.crop)
        fitted = own_shapes(kept, self.shape_mode, math.lcm(self.patch_size, options.multiple_of))
        self.shapes, numbers = np.unique(fitted, axis=0, return_inverse=True)
        self.shape_ids, self.canvases = numbers.reshape(-1)[self.size_ids], self.shapes[None]
        self.exact, self.may_fill = bool((fitted == self.sizes).all()), True
        self._count_draws()
        self._cut()
        self._packed: _PackedEpoch | None = None

    def _cut(self) -> None:
        options, ranks = self.options, self.ranks
        self._tokens: IntArray = (self.shapes // self.patch_size).prod(axis=1)
        if over := np.flatnonzero(self._tokens[self.shape_ids] > self.tokens_per_row).tolist():
            rows = [f"row {row}: {self._tokens[self.shape_ids[row]]:,} patches" for row in over]
            raise InputError(
                f"{counted(len(over), 'image')} would not fit into tokens_per_row={self.tokens_per_row}:{listing(rows)}"
                f"\nShrink the images with area={self.tokens_per_row * self.patch_size**2 // 2} or less, or with "
                "max_side; or raise tokens_per_row."
            )
        lengths = np.sort(np.repeat(self._tokens, self.draw_counts))
        self.bins = self._filled(np.random.default_rng(0).permutation(lengths), options.images_per_row)
        self.slots = options.images_per_row or int(self.bins.counts.max())
        count, length = len(self.bins.counts), self.batch_size
        if count < length * ranks.world_size and not self.fill_rare:
            length = -(-count // (ranks.world_size * ranks.devices)) * ranks.devices
        in_a_step = length * ranks.world_size
        steps = count // in_a_step if options.remainder == "drop" else -(-count // in_a_step)
        if not steps:
            rows_filled = counted(count, "row")
            raise InputError(f'remainder="drop" leaves no batch: the images fill only {rows_filled} of tokens.')
        self._room, self.batch_length = steps * in_a_step, np.full(steps, length)
        self.expected_rows = round(len(lengths) * min(self._room / count, 1))  # Under "drop" it varies with the epoch.
        self.weight = self._room * self.slots / self.expected_rows

    def _filled(self, lengths: IntArray, most: int | None) -> _Bins:
        order, counts = fill_bins(lengths.tolist(), self.tokens_per_row, most or self.tokens_per_row)
        return _Bins(np.array(order, np.int64), np.array(counts, np.int64))

    def rows_and_filler(self, epoch: int) -> tuple[int, int]:
        packed = self._pack(epoch)
        real = int(packed.bins.counts[packed.order[: self._room]].sum())
        return real, self._room * self.slots - real

    def fill(self) -> float:
        return float(self.bins.lengths.sum() / (max(self._room, len(self.bins.counts)) * self.tokens_per_row))

    def mixes_rows(self) -> bool:
        return self.options.shuffle or len(self) == 1

    def compiled_shapes(self) -> int:
        return 1

    def largest_batch(self, per_pixel: int, per_row: int = 0) -> int:
        return int(self.batch_length[0]) * self.tokens_per_row * self.patch_size**2 * per_pixel

    def advise(self, *, compiling: bool) -> None:
        if self.options.shuffle and len(self) > 1 and (fill := self.fill()) < THIN:
            warn(f"Only {fill:.0%} of the tokens belong to an image. Raise images_per_row, or lower tokens_per_row.")

    def every_row_once(self, ranks: Ranks, *, full: bool, crop: bool) -> Self:
        """A `crop` is always kept, since a row of tokens may have no room for the whole image."""
        return super().every_row_once(ranks, full=full, crop=True)

    def identity(self) -> tuple[Any, ...]:
        return *super().identity(), self.batch_length, self.shape_ids, self.slots, *self.bins

    def _step(self, epoch: int, index: int) -> Step:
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
        copies = None if self.repeating is None else items
        return Step(epoch, rows, len(rows), copies, (self.tokens_per_row, 1), slots=places)

    def _pack(self, epoch: int) -> _PackedEpoch:
        options, bins = self.options, self.bins
        rng = generator(options.seed, Stream.PLAN, epoch)
        draws = self.drawn_rows if self.repeating is None else self.repeating.draw(epoch, rng)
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


def kind_of_plan(options: PlanOptions) -> type[Plan]:
    if options.batch_format is not None and options.remainder != "drop":
        return UnevenPlan
    return BucketPlan if options.patch_size is None else PatchPlan


def fill_bins(lengths: Sequence[int], room: int, most: int) -> tuple[list[int], list[int]]:
    """The lengths in a new order, and how many of them go into each bin of `room` tokens and `most` items.

    A bin takes the items that are next in turn, and is closed with those among the following ones that fill it best.
    So a bin is close to a random sample if the lengths come in random order. Packing the longest first would be as
    tight, but would put like sizes together.
    """
    waiting, closing = collections.deque(lengths), _CLOSING_ITEMS * sum(lengths) // len(lengths)
    order: list[int] = []
    counts = []
    while waiting:
        items = [waiting.popleft()]
        left = room - items[0]
        while waiting and len(items) < most and left - waiting[0] >= closing:
            items.append(waiting.popleft())
            left -= items[-1]
        if len(items) < most:
            best = _best_fit(itertools.islice(waiting, _LOOK_AHEAD), left, enough=left - int(room * (1 - _GOOD_ENOUGH)))
            for length in sorted(best, reverse=True)[: most - len(items)]:
                waiting.remove(length)
                items.append(length)
        order += items
        counts.append(len(items))
    return order, counts


def _best_fit(lengths: "itertools.islice[int]", room: int, *, enough: int) -> list[int]:
    """Those of the lengths whose sum is greatest within `room`, or the earliest whose sum is `enough`.
    Bit n of `sums` says that some of the lengths so far add up to n."""
    sums, within, steps = 1, (2 << room) - 1, []
    for length in lengths:
        if length <= room:
            steps.append((length, sums))
            sums |= sums << length & within
            if sums.bit_length() > enough:
                break
    total, chosen = sums.bit_length() - 1, []
    for length, before in reversed(steps):
        if not before >> total & 1:
            chosen.append(length)
            total -= length
    return chosen
