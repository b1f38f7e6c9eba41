"""What a plan is made from, and what it gives: the rows of each step."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from keras_buckets.arrays import IntArray
from keras_buckets.checks import finite_number, height_and_width, one_of, option, whole_number
from keras_buckets.errors import InputError
from keras_buckets.plan.shapes import SHAPE_MODES
from keras_buckets.plan.warp import Size

AUTO = "auto"
_LONGEST_SIDE = 2**30
_LARGEST_SCALE = 16
_MOST_TOKENS = 2**20


@dataclass(frozen=True)
class PlanOptions:
    """How rows become batches. `batch_size` and `pixels_per_batch` are for each rank."""

    batch_size: int | None = option(None, saved=True)
    shuffle: bool = True
    seed: int = option(0, saved=True)
    max_shapes: int | str | None = AUTO
    shapes: Any = option(None, saved=True)
    shape_mode: str = option("pad", saved=True)
    multiple_of: int = option(1, saved=True)
    pixels_per_batch: int | None = option(None, saved=True)
    remainder: str = "keep"
    balance: Any = None
    scales: Any = None
    crop: Size | None = None
    align: str = option("center", saved=True)
    patch_size: int | None = option(None, saved=True)
    tokens_per_row: int | None = option(None, saved=True)
    images_per_row: int | None = option(None, saved=True)

    def __post_init__(self) -> None:
        if isinstance(self.max_shapes, str):
            if self.max_shapes != AUTO:
                raise InputError(f'max_shapes must be "auto", None or a whole number, not {self.max_shapes!r}.')
            if not self.shuffle or any(each is not None for each in (self.shapes, self.crop, self.patch_size)):
                object.__setattr__(self, "max_shapes", None)
        for name, value in (
            ("batch_size", self.batch_size),
            ("max_shapes", None if self.max_shapes == AUTO else self.max_shapes),
            ("pixels_per_batch", self.pixels_per_batch),
        ):
            if value is not None:
                whole_number(name, value)
        whole_number("seed", self.seed, minimum=0)
        whole_number("multiple_of", self.multiple_of, maximum=_LONGEST_SIDE)
        one_of("shuffle", self.shuffle, (True, False))
        one_of("shape_mode", self.shape_mode, SHAPE_MODES)
        one_of("remainder", self.remainder, ("keep", "drop", "fill"))
        one_of("align", self.align, ("center", "top_left", "random"))
        if self.shapes is not None:
            self._check_shapes()
        if self.scales is not None:
            self._check_scales()
        if self.crop is not None:
            object.__setattr__(self, "crop", self._checked_shape("crop", self.crop))
        if (self.patch_size, self.tokens_per_row, self.images_per_row) != (None, None, None):
            self._check_packing()

    def _check_packing(self) -> None:
        for name in ("patch_size", "tokens_per_row"):
            if getattr(self, name) is None:
                raise InputError(f"Patch packing needs both patch_size and tokens_per_row, but {name} is missing.")
            whole_number(name, getattr(self, name), maximum=_MOST_TOKENS)
        if self.images_per_row is not None:
            whole_number("images_per_row", self.images_per_row, maximum=self.tokens_per_row)
        for name in ("max_shapes", "shapes", "pixels_per_batch", "scales"):
            if getattr(self, name) is not None:
                raise InputError(
                    f"With patch_size, all batches have one shape, so {name} does not apply. Leave it out."
                )

    def _check_scales(self) -> None:
        if np.ndim(self.scales) != 1 or not len(self.scales):
            raise InputError(f"scales must be a list of factors, such as (0.5, 0.75, 1), not {self.scales!r}.")
        scales = tuple(finite_number("Each of scales", scale) for scale in self.scales)
        if min(scales) <= 0 or max(scales) > _LARGEST_SCALE:
            raise InputError(f"scales are factors above 0 and up to {_LARGEST_SCALE}, not sizes; got {self.scales!r}.")
        object.__setattr__(self, "scales", scales)

    def _check_shapes(self) -> None:
        if self.max_shapes is not None:
            raise InputError("Give max_shapes to have shapes chosen, or shapes to give them by hand; not both.")
        if not hasattr(self.shapes, "__len__") or not len(self.shapes):
            raise InputError(f"shapes must be a list of (height, width), not {self.shapes!r}.")
        for shape in self.shapes:
            self._checked_shape("each of shapes", shape)

    def _checked_shape(self, name: str, shape: Any) -> Size:
        sides = height_and_width(name, shape)
        whole_number(f"Each side in {name}", max(sides), maximum=_LONGEST_SIDE)
        if any(side % self.multiple_of for side in sides):
            raise InputError(f"The shape {sides} is not a multiple of multiple_of={self.multiple_of}.")
        return sides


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
    """Where the images of a step lie when they are packed as patches. Each array has an entry for each image.

    Attributes:
        shape: The rows of tokens in the batch, and the slots in each.
        token_rows: Which row of tokens holds the image.
        slots: Its number in that row, from 0.
        firsts: Its first token in that row.
        canvases: Its (height, width) in pixels, which are whole patches.
    """

    shape: tuple[int, int]
    token_rows: IntArray
    slots: IntArray
    firsts: IntArray
    canvases: IntArray

    def spread(self, values: NDArray[Any], empty: Any = 0) -> NDArray[Any]:
        """One value for each image, as an array whose first two axes are `shape`."""
        result = np.full((*self.shape, *values.shape[1:]), "" if values.dtype == object else empty, values.dtype)
        result[self.token_rows, self.slots] = values
        return result


class Step(NamedTuple):
    """One rank's part of one step. `rows[real:]` are filler: repeats that carry no weight.

    Under `balance`, `copies` tells apart the draws of one row, so that each gets its own augmentation.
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

    def canvases(self) -> list[Size]:
        """The canvas of each row."""
        if self.slots is None:
            return [self.canvas] * len(self.rows)
        return [(height, width) for height, width in self.slots.canvases.tolist()]


class Plan(Protocol):
    """The steps of every epoch, as a pure function of the epoch's number.

    Attributes:
        may_fill: Whether any step can hold filler, so that all batches need weights.
    """

    may_fill: bool

    def __len__(self) -> int:
        """Steps in an epoch. It is the same in every epoch and on every rank."""

    def step(self, epoch: int, index: int) -> Step:
        """This rank's part of one step."""

    def weights(self, length: int, real: NDArray[np.bool_] | None) -> NDArray[np.float32]:
        """The weights of a batch in which only the `real` rows count, or all if that is `None`."""

    def every_row_once(self, ranks: Ranks, *, full: bool, crop: bool) -> "Plan":
        """The same shapes, with no row dropped, repeated, shuffled or scaled by chance.

        Batches are filled up if the model needs `full` ones, and images are cropped only if it needs the `crop`.
        """

    def identity(self) -> tuple[Any, ...]:
        """All that the steps depend on, except the rank. Saved states hash it, so its bytes must never change."""
