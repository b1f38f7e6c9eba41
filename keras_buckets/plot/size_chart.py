"""The sizes of an index, and the shapes that serve them."""

from typing import TYPE_CHECKING, Any

import numpy as np

from keras_buckets.errors import InputError, counted
from keras_buckets.index.columns import integers
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.options import PlanOptions
from keras_buckets.plan.base import Plan, PlanInput
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.plan.summary import summarise
from keras_buckets.plot.grids import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def sizes(
    source: Any,
    *,
    max_shapes: int | str | None = None,
    shapes: Any = None,
    shape_mode: str = "pad",
    multiple_of: int = 1,
) -> "Figure":
    """Draw the sizes of the images as dots, with the shapes over them. A larger dot stands for more images.

    Args:
        source: An index, or a `BucketSequence`, which brings its own shapes.
        max_shapes: For an index, the most shapes to choose, or `"auto"` for those that a sequence takes by default.
        shapes: For an index, the shapes to draw, if you want to choose them yourself.
        shape_mode: `"pad"`, `"crop"`, `"resize"` or `"stretch"`, as in `BucketSequence`.
        multiple_of: Both sides of every chosen shape are multiples of this number.
    """
    options = PlanOptions(max_shapes=max_shapes, shapes=shapes, shape_mode=shape_mode, multiple_of=multiple_of)
    plan = source if isinstance(source, Plan) else getattr(source, "_plan", None)
    if plan is None:
        has_sizes = {"width", "height"} <= set(getattr(source, "columns", ()))
        table = source if has_sizes else open_index(source, x_col="filename", directory=None, options=ScanOptions())[0]
        plan = BucketPlan(PlanInput(np.stack([integers(table, "height"), integers(table, "width")], axis=1)), options)
    elif options != PlanOptions(max_shapes=None):
        raise InputError("A sequence brings its own shapes. To try others, pass its index.")
    figure = new_figure(7, 6)
    axes = figure.subplots()
    counts = np.bincount(plan.size_ids)
    title = f"{counted(len(plan.size_ids), 'image')} in {counted(len(plan.sizes), 'size')}"
    colours: Any = "tab:blue"
    if not plan.exact:
        colours = [f"C{shape % 10}" for shape in plan.shape_of_size]
        for number, (height, width) in enumerate(plan.shapes):
            if plan.shape_mode == "pad":
                axes.plot([1, width, width], [height, height, 1], color=f"C{number % 10}", linewidth=0.6, alpha=0.6)
        axes.scatter(plan.shapes[:, 1], plan.shapes[:, 0], marker="+", s=90, color="black", zorder=3, label="shapes")
        axes.legend(loc="lower right")
        figures = summarise(plan, None)
        loss = f"{figures.padding:.1%} padding" if plan.shape_mode == "pad" else f"{figures.cropped:.1%} cropped"
        title += f"; {counted(len(plan.shapes), 'shape')}, {loss}"
    areas = 6 + 300 * counts / counts.max()
    axes.scatter(plan.sizes[:, 1], plan.sizes[:, 0], s=areas, c=colours, alpha=0.55, linewidths=0)
    everything = np.concatenate([plan.sizes, plan.shapes])
    least, most = everything.min(axis=0) * 0.85, everything.max(axis=0) * 1.08
    if (most / least).max() > 30:
        axes.set(xscale="log", yscale="log")
    axes.set(title=title, xlabel="width", ylabel="height", xlim=(least[1], most[1]), ylim=(least[0], most[0]))
    return figure
