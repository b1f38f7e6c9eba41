"""Where each row lands in its batch. Workers move the pixels by it, and the parent asks it again for the targets."""

import functools
from typing import NamedTuple

from keras_buckets.arrays import Size
from keras_buckets.options import TRANSFORMERS
from keras_buckets.plan.base import Plan
from keras_buckets.plan.streams import Stream, generator
from keras_buckets.plan.warp import CENTRE, TOP_LEFT, TURNS, Warp, fit, resampled, whole


class Warps(NamedTuple):
    """One row's geometry before the user's transform, and after it."""

    before: Warp
    after: Warp

    def both(self) -> Warp:
        """The warp from the file to the batch. A transform that changes the size is taken to stretch the image."""
        return self.before._replace(canvas=self.after.size).then(self.after)


class Placement(NamedTuple):
    """How a plan places images. A transform gives the `output_size`, and with `centred` nothing lies at random."""

    shape_mode: str
    align: str
    crop: Size | None
    seed: int
    output_size: Size | None
    centred: bool

    @classmethod
    def of(cls, plan: Plan, output_size: Size | None, *, centred: bool = False) -> "Placement":
        options = plan.options
        is_masked = (options.batch_format, options.shape_mode, options.align) == (TRANSFORMERS, "pad", "center")
        align = "top_left" if is_masked else options.align
        return cls(plan.shape_mode, align, options.crop, options.seed, output_size, centred)

    def warps(self, size: Size, turn: int, planned: Size, canvas: Size, draw: tuple[int, ...]) -> Warps:
        """For an image of the displayed `size`, which is to have the `planned` size once it is turned.
        `draw` is the epoch, the row and the number of its repeat. With the seed it decides all that is random."""
        if self.output_size is None:  # So the image is resampled before a transform.
            planned = resampled(planned, canvas, self.shape_mode)
        before, window, anchor = whole(size, TURNS[turn], planned), CENTRE, CENTRE
        if not self.centred and (self.crop is not None or self.align == "random"):
            top, left, down, across = generator(self.seed, Stream.SIZING, *draw).random(4).tolist()
            window, anchor = (top, left), (down, across) if self.align == "random" else CENTRE
        if self.crop is not None:  # The padding comes later, so that a transform does not see it.
            kept = min(planned[0], self.crop[0]), min(planned[1], self.crop[1])
            before = before.then(fit(planned, kept, "crop", window))
        if self.align == "top_left":
            anchor = TOP_LEFT
        return Warps(before, fit(self.output_size or before.canvas, canvas, self.shape_mode, anchor))


@functools.lru_cache(maxsize=4096)
def fixed_place(placement: Placement, size: Size, canvas: Size) -> tuple[slice, slice] | None:
    """The rows and columns of an image that is only padded, and always alike."""
    is_fixed = placement.shape_mode == "pad" and placement.crop is None and placement.align != "random"
    return placement.warps(size, 0, size, canvas, ()).after.target.slices() if is_fixed else None
