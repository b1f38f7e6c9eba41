"""Warnings about a plan that will run, but not as its user hopes."""

import numpy as np

from keras_buckets.arrays import IntArray
from keras_buckets.errors import counted, listing, warn
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.plan.patches import PatchPlan
from keras_buckets.plan.shapes import nearest_aspects, padded_and_cut
from keras_buckets.plan.summary import compiled_shapes, fill

_THIN = 0.5
_MANY_COMPILES = 50
_NEEDLESS_CUT = 0.02  # This is a share of all pixels.


def advise(plan: BucketPlan, *, compiling: bool, thin: bool = True, where: str = "") -> None:
    """Warn of rows that are never seen, images over the pixel budget, needless cuts, thin batches and many compiles.

    `where` names the class that has the options which are advised, if it is not the caller.
    """
    options = plan.options
    if isinstance(plan, PatchPlan):
        if thin and options.shuffle and len(plan) > 1 and plan.fill < _THIN:
            warn(
                f"Only {plan.fill:.0%} of the tokens belong to an image. Raise images_per_row, or lower tokens_per_row."
            )
        return
    unseen = np.flatnonzero(np.bincount(plan.batch_shape, minlength=len(plan.shapes)) == 0)
    if len(unseen):
        lost = int(plan.draw_counts.sum() - plan.batch_real.sum())
        shapes = [f"{_named(plan, shape)}: {counted(int(plan.draw_counts[shape]), 'row')}" for shape in unseen.tolist()]
        warn(
            f'remainder="drop" leaves out {counted(lost, "row")} in each epoch, and {counted(len(unseen), "shape")} '
            f'will never be seen:{listing(shapes)}\nUse max_shapes, or remainder="fill".'
        )
    if options.pixels_per_batch is not None:
        over = np.flatnonzero(plan.largest_shapes.prod(axis=1)[plan.shape_ids] > options.pixels_per_batch)
        if len(over):
            rows = [f"row {row}: {_named(plan, plan.shape_ids[row])}" for row in over.tolist()]
            warn(
                f"Over pixels_per_batch={options.pixels_per_batch:,}, and so alone in a batch:{listing(rows)}\n"
                "Shrink them with max_side, or raise the budget."
            )
    if plan.shape_mode == "resize" and plan.chosen is not None and not plan.automatic:
        _warn_of_needless_cuts(plan, plan.chosen)
    fewer = ("max_shapes=8" if plan.chosen is None else "a lower max_shapes") + (where and f" in {where}")
    if thin and options.shuffle and len(plan.shapes) > 1 and fill(plan) < _THIN and not plan.automatic:
        warn(f"The batches are only {fill(plan):.0%} full, in {len(plan.shapes):,} shapes, which is slow. Try {fewer}.")
    if compiling and compiled_shapes(plan) > _MANY_COMPILES:
        warn(
            f"The batches are of {compiled_shapes(plan):,} distinct shapes, and this backend compiles for each, "
            f'which takes seconds. Try {fewer} with remainder="fill".'
        )


def _warn_of_needless_cuts(plan: BucketPlan, shapes: IntArray) -> None:
    counts, sizes = np.bincount(plan.size_ids), plan.sizes
    _, cut = padded_and_cut(sizes, plan.shapes[plan.shape_of_size], counts, "resize")
    _, least = padded_and_cut(sizes, nearest_aspects(sizes, sizes, shapes), counts, "resize")
    if cut > max(1.5 * least, least + _NEEDLESS_CUT):
        warn(
            f'shape_mode="resize" cuts {cut:.1%} of the pixels where {least:.1%} would do, because it chooses each '
            f"image's shape by area as well as by aspect. Pass area={int(np.median(shapes.prod(axis=1)))}, or height= "
            "for text lines, to give each image the shape of nearest aspect."
        )


def _named(plan: BucketPlan, shape: int) -> str:
    return "height {}, width {}".format(*plan.shapes[shape])
