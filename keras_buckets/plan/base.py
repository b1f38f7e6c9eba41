"""What all plans share. A plan gives the steps of every epoch, as a pure function of sizes, options and the epoch."""

import abc
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from keras_buckets.arrays import Array, BoolArray, FloatArray, IntArray, Size, group_sizes
from keras_buckets.errors import InputError, whole_number
from keras_buckets.options import RESAMPLING, PlanOptions
from keras_buckets.plan.repeats import Balance, Repeats
from keras_buckets.plan.shapes import placed_sizes
from keras_buckets.plan.sizing import scaled

THIN = 0.5  # Batches that are less full than this get a warning.


@dataclass(frozen=True)
class Ranks:
    """Says which share of each step this process gets. Its batches are split further over its `devices`."""

    rank: int = 0
    world_size: int = 1
    devices: int = 1

    def __post_init__(self) -> None:
        if whole_number("rank", self.rank, minimum=0) >= whole_number("world_size", self.world_size):
            raise InputError(f"rank counts from 0, so it must be below world_size={self.world_size}, not {self.rank}.")


ALONE = Ranks()


class Slots(NamedTuple):
    """Where the images of a step lie when they are packed as patches. Each array has an entry for each image."""

    shape: tuple[int, int]  # The rows of tokens in the batch, and the slots in each.
    token_rows: IntArray  # Which row of tokens holds the image.
    slots: IntArray  # Its number in that row, from 0.
    firsts: IntArray  # Its first token in that row.
    canvases: IntArray  # Its (height, width) in pixels, which are whole patches.

    def spread(self, values: Array, empty: Any = 0) -> Array:
        """One value for each image, as an array whose first two axes are `shape`."""
        result = np.full((*self.shape, *values.shape[1:]), "" if values.dtype == object else empty, values.dtype)
        result[self.token_rows, self.slots] = values
        return result


class Step(NamedTuple):
    """One rank's part of one step. `rows[real:]` are filler: repeats that carry no weight.

    If rows repeat, `copies` tells apart the draws of one row, so that each gets its own augmentation.
    The images are resized by `scale`, which the `canvas` allows for. With `slots`, they are packed as patches, each
    has a canvas of its own, and the step's `canvas` is (tokens in a row, 1).
    """

    epoch: int
    rows: IntArray
    real: int
    copies: IntArray | None
    canvas: Size
    scale: float = 1.0
    slots: Slots | None = None

    def canvas_of(self, position: int) -> Size:
        if self.slots is None:
            return self.canvas
        return self.slots.canvases.item(position, 0), self.slots.canvases.item(position, 1)


class PlanInput(NamedTuple):
    sizes: IntArray  # Its (height, width) after the sizing rule.
    aspects: IntArray | None = None  # Its size before that rule, by which `"resize"` chooses its shape.
    fixed: bool = False  # The sizes are those that a transform gives, so `crop` and `scales` do not change them.
    widened: bool = False  # Some sizes are wider than their images, which are padded to them.
    stored: IntArray | None = None  # The index's `batch_idx`, which is kept if the options allow.
    balance: IntArray | None = None  # Its value of the column `balance`, as a number.
    left_out: BoolArray | None = None  # Whether it comes in no batch.
    shares: FloatArray | None = None  # Not of a row: the share of each value of `balance`, if they are not equal.
    repeats: FloatArray | None = None  # How often it comes in an epoch, on average.


class Plan(abc.ABC):
    """A subclass sets `batch_size`, `shape_ids`, `shapes`, `canvases`, `exact`, `may_fill` and `batch_length`.

    `fill_rare` says whether `remainder="fill"` also fills a shape that has fewer rows than one batch. Training needs
    that, to keep its steps alike. Serving does not: the shape is compiled once at either length.

    Attributes:
        size_ids: Each row's number among the distinct `sizes`.
    """

    batch_size: int
    shape_ids: IntArray  # Each row's number among the `shapes`. `canvases` holds those at each of the `scales`.
    shapes: IntArray
    canvases: IntArray
    exact: bool  # Whether each image has the size of its shape.
    may_fill: bool  # Whether any step can hold filler, so that all batches need weights.
    batch_length: IntArray  # The first axis of each step, on one rank.
    # That of a real row. Keras averages the loss over filler too, and this factor undoes that in an epoch.
    weight: float
    chosen: IntArray | None = None  # The shapes that were given or chosen, which `like` keeps.
    stored: IntArray | None = None  # The index's `batch_idx`, if each of its batches has one size.
    slots: int | None = None  # Under patch packing, the images that a row of tokens has room for.
    repeating: Balance | Repeats | None = None
    ending: "tuple[int, Plan] | None" = None  # From this step on, another plan gives the steps; see `resuming.py`.

    def __init__(self, rows: PlanInput, options: PlanOptions, ranks: Ranks = ALONE, *, fill_rare: bool = True) -> None:
        self.rows, self.options, self.ranks, self.fill_rare = rows, options, ranks, fill_rare
        self.crop = None if rows.fixed else options.crop
        self.shape_mode = options.shape_mode if self.crop is None else "pad"
        self.scales: tuple[float, ...] = options.scales or (1.0,)
        self.size_ids, self.sizes = group_sizes(*rows.sizes.T)
        self.drawn_rows = np.arange(len(rows.sizes)) if rows.left_out is None else np.flatnonzero(~rows.left_out)

    def _count_draws(self) -> None:
        if self.batch_size % self.ranks.devices:
            problem = f"batch_size={self.batch_size} cannot be split over {self.ranks.devices} local devices."
            raise InputError(f"{problem} Pass a multiple of {self.ranks.devices}.")
        rows, ids, given = self.drawn_rows, self.shape_ids[self.drawn_rows], self.rows
        if given.repeats is not None:
            self.repeating = Repeats(rows, ids, given.repeats[rows], self.options.seed)
        elif given.balance is not None:
            self.repeating = Balance(rows, ids, given.balance[rows], given.shares)
        counts = np.bincount(ids) if self.repeating is None else self.repeating.counts
        self.draw_counts = np.pad(counts, (0, len(self.shapes) - len(counts)))

    def sizes_at(self, scale: float) -> IntArray:
        """`sizes` as they are fitted into the canvases of one of the scales."""
        return self.sizes if self.rows.fixed else scaled(self.sizes, scale)

    def placed(self) -> tuple[IntArray, IntArray]:
        """The size that each row's whole image has in a batch, and that of its canvas. Both are (scales, rows, 2)."""
        canvases, sizes = self.canvases[:, self.shape_ids], (self.sizes_at(each)[self.size_ids] for each in self.scales)
        return np.stack([placed_sizes(*pair, self.shape_mode) for pair in zip(sizes, canvases, strict=True)]), canvases

    @property
    def enlarges(self) -> bool:
        """Whether batches can need more of a file's pixels than the sizing rule keeps."""
        can_grow = max(self.scales) > 1 or self.options.shape_mode in RESAMPLING
        return can_grow and self.options.keep_detail and not self.rows.fixed

    @property
    def shape_of_size(self) -> IntArray:
        numbers = np.empty(len(self.sizes), np.int64)
        numbers[self.size_ids] = self.shape_ids
        return numbers

    @property
    def may_pad(self) -> bool:
        """Whether batches can hold padding. When cropping, only an image below its shape is padded."""
        if self.shape_mode == "crop" or self.crop is not None:
            pairs = zip(self.scales, self.canvases, strict=True)
            return any((shapes[self.shape_of_size] > self.sizes_at(scale)).any() for scale, shapes in pairs)
        return self.shape_mode == "pad" and (self.rows.widened or not self.exact)

    def weights(self, length: int, real: BoolArray | None) -> FloatArray:
        """The weights of a batch in which only the `real` rows count, or all."""
        weights = np.full(length, self.weight, np.float32)
        return weights if real is None else weights * real

    def every_row_once(self, ranks: Ranks, *, full: bool, crop: bool) -> Self:
        """The same shapes, with no row dropped, repeated, shuffled or scaled by chance.
        Batches are filled up if the model needs `full` ones, and images are cropped only if it needs the `crop`."""
        options = replace(self.options, shuffle=False, scales=None, crop=self.options.crop if crop else None)
        options = replace(options, max_shapes=None, shapes=self.chosen, images_per_row=self.slots)
        remainder = "fill" if full or options.remainder == "fill" else "keep"
        options = replace(options, batch_size=self.batch_size, remainder=remainder)
        return type(self)(PlanInput(*self.rows[:4]), options, ranks, fill_rare=full)

    def __len__(self) -> int:
        """Steps in an epoch. It is the same in every epoch and on every rank."""
        return len(self.batch_length)

    def identity(self) -> tuple[Any, ...]:
        """All that the steps depend on, except the rank."""
        options, world_size = self.options, int(self.ranks.world_size)
        settings = int(options.seed), bool(options.shuffle), options.shape_mode, options.remainder, world_size
        return settings, self.size_ids, self.sizes, self.shapes, *[self.rows.repeats] * (self.rows.repeats is not None)

    def shapes_in_use(self) -> int:
        return 1

    def step(self, epoch: int, index: int) -> Step:
        first, plan = self.ending if self.ending is not None and index >= self.ending[0] else (0, self)
        return plan._step(epoch, index - first)

    @abc.abstractmethod
    def _step(self, epoch: int, index: int) -> Step: ...

    @abc.abstractmethod
    def rows_and_filler(self, epoch: int) -> tuple[int, int]:
        """The real rows of an epoch, and the repeats or empty slots that fill up its batches, over all ranks."""

    @abc.abstractmethod
    def fill(self) -> float:
        """Real rows or tokens, as a share of what the batches could hold."""

    @abc.abstractmethod
    def mixes_rows(self) -> bool:
        """Whether each batch is a random sample of the table, as BatchNormalization assumes."""

    @abc.abstractmethod
    def compiled_shapes(self) -> int:
        """The number of distinct shapes of whole batches: the programs that a compiling backend builds."""

    @abc.abstractmethod
    def largest_batch(self, per_pixel: int, per_row: int = 0) -> int:
        """The most bytes in one batch, given those of a pixel, and those of a row that do not depend on its size."""

    @abc.abstractmethod
    def advise(self, *, compiling: bool) -> None:
        """Warn of rows that are never seen, and of what makes the plan slow."""
