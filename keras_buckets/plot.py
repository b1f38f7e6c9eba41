"""Pictures of sizes, batches and augmentation. Each function returns a matplotlib figure.

The figures do not belong to pyplot, so they need no screen: show one as a notebook cell's value, or `savefig` it.
"""

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_buckets.checks import optional_module, whole_number
from keras_buckets.errors import InputError, counted
from keras_buckets.index.classes import class_key
from keras_buckets.index.columns import integers
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.load.items.images import ImageDataset
from keras_buckets.load.nested import to_numpy
from keras_buckets.load.pixels.colour import with_channels
from keras_buckets.load.transforms import SampleTransform
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.plan.step import PlanOptions
from keras_buckets.plan.summary import summarise

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["augmentations", "batch", "image_grid", "sizes"]


def _figure(width: float, height: float) -> "Figure":
    base = optional_module("matplotlib.figure", extra="plot").Figure

    def as_png(self: Any) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()

    figure: Figure = base(figsize=(width, height), layout="constrained")
    vars(figure)["_repr_png_"] = as_png.__get__(figure)  # Notebooks draw figures only once pyplot is in use.
    return figure


def sizes(
    source: Any,
    *,
    max_shapes: int | None = None,
    shapes: Any = None,
    shape_mode: str = "pad",
    multiple_of: int = 1,
) -> "Figure":
    """The sizes in an index as dots, larger where there are more images, with the shapes over them.

    `source` is an index, or a `BucketSequence`, which brings its own shapes.
    """
    options = PlanOptions(max_shapes=max_shapes, shapes=shapes, shape_mode=shape_mode, multiple_of=multiple_of)
    plan = source if isinstance(source, BucketPlan) else getattr(source, "_plan", None)
    if plan is None:
        has_sizes = {"width", "height"} <= set(getattr(source, "columns", ()))
        table = source if has_sizes else open_index(source, x_col="filename", directory=None, options=ScanOptions())[0]
        plan = BucketPlan(integers(table, "height"), integers(table, "width"), options)
    elif options != PlanOptions():
        raise InputError("A sequence brings its own shapes. To try others, pass its index.")
    figure = _figure(7, 6)
    axes = figure.subplots()
    counts = np.bincount(plan.size_ids)
    title = f"{counted(len(plan.size_ids), 'image')} in {counted(len(plan.sizes), 'size')}"
    colours: Any = "tab:blue"
    if not plan.exact:
        shape_of = np.empty(len(plan.sizes), np.int64)
        shape_of[plan.size_ids] = plan.shape_ids
        colours = [f"C{shape % 10}" for shape in shape_of]
        for number, (height, width) in enumerate(plan.shapes):
            if plan.options.shape_mode == "pad":
                axes.plot([1, width, width], [height, height, 1], color=f"C{number % 10}", linewidth=0.6, alpha=0.6)
        axes.scatter(plan.shapes[:, 1], plan.shapes[:, 0], marker="+", s=90, color="black", zorder=3, label="shapes")
        axes.legend(loc="lower right")
        figures = summarise(plan, None, bytes_per_pixel=1)
        loss = (
            f"{figures.padding:.1%} padding" if plan.options.shape_mode == "pad" else f"{figures.cropped:.1%} cropped"
        )
        title += f"; {counted(len(plan.shapes), 'shape')}, {loss}"
    axes.scatter(
        plan.sizes[:, 1], plan.sizes[:, 0], s=6 + 300 * counts / counts.max(), c=colours, alpha=0.55, linewidths=0
    )
    everything = np.concatenate([plan.sizes, plan.shapes])
    least, most = everything.min(axis=0) * 0.85, everything.max(axis=0) * 1.08
    if (most / least).max() > 30:
        axes.set(xscale="log", yscale="log")
    axes.set(title=title, xlabel="width", ylabel="height", xlim=(least[1], most[1]), ylim=(least[0], most[0]))
    return figure


def image_grid(
    images: Sequence[Any],
    labels: Sequence[Any] | None = None,
    predictions: Sequence[Any] | None = None,
    *,
    class_names: Sequence[Any] | None = None,
    columns: int = 4,
) -> "Figure":
    """Images under their labels. With `predictions` too, a title is green if they agree and red if not.

    Labels and predictions are names, class numbers, or a row of scores for each image.
    """
    if not len(images):
        raise InputError("There is no image to draw.")
    truths, guesses = (
        _names(name, each, len(images), class_names)
        for name, each in (("labels", labels), ("predictions", predictions))
    )
    columns = min(whole_number("columns", columns), len(images))
    rows = math.ceil(len(images) / columns)
    figure = _figure(2.6 * columns, 2.8 * rows)
    for number, image in enumerate(images):
        axes = figure.add_subplot(rows, columns, number + 1, xticks=[], yticks=[])
        axes.imshow(_displayable(image), cmap="gray", vmin=0, vmax=1)
        title, colour = str((truths or guesses or [""] * len(images))[number]), "black"
        if truths and guesses:
            right = class_key(truths[number]) == class_key(guesses[number])
            title, colour = (title, "green") if right else (f"{guesses[number]} (is {title})", "red")
        axes.set_title(title, color=colour, parse_math=False)
    return figure


def _names(name: str, values: Any, count: int, class_names: Sequence[Any] | None) -> list[Any]:
    if values is None:
        return []
    values = np.asarray(values)
    if len(values) != count:
        raise InputError(f"There are {count} images but {len(values)} {name}.")
    if values.ndim == 2:
        values = values.argmax(axis=1) if values.shape[1] > 1 else np.rint(values[:, 0]).astype(int)
    if class_names is not None and values.dtype.kind in "iu" and 0 <= values.min() <= values.max() < len(class_names):
        return [class_names[number] for number in values]
    return list(values.tolist())


def _displayable(image: Any) -> Any:
    """From 0 to 1. A normalised image is stretched to that."""
    pixels = with_channels(np.asarray(image))
    least, most = float(pixels.min()), float(pixels.max())
    if pixels.dtype.kind == "u":
        least, most = 0, np.iinfo(pixels.dtype).max
    elif least >= 0 and most <= 255:
        least, most = 0, 1 if most <= 1.001 else 255
    scaled = np.clip((pixels.astype(np.float32) - least) / (most - least or 1), 0, 1)
    return scaled[:, :, 0] if scaled.shape[2] == 1 else scaled


def batch(source: Any, index: int = 0, *, class_names: Sequence[Any] | None = None, columns: int = 4) -> "Figure":
    """One batch as the model gets it: batch `index` of a sequence or `BucketLoader`, or a batch `(x, y)` itself."""
    first = False
    if hasattr(source, "get_config"):
        first = source.get_config()["options"].get("data_format") == "channels_first"
    if hasattr(source, "state_dict"):
        class_names = class_names or getattr(source, "class_names", None)
        source = source._peek([index])[0] if hasattr(source, "_peek") else source[index]
    x, y, weights = (*source, None, None)[:3] if isinstance(source, tuple | list) else (source, None, None)
    plain = (
        y is not None and not isinstance(y, dict) and (np.ndim(y) == 1 or (np.ndim(y) == 2 and class_names is not None))
    )
    images: Any = to_numpy(x[0] if isinstance(x, tuple) else x)
    if first or (images.ndim == 4 and images.shape[1] in (1, 3, 4) and images.shape[3] > 4):
        images = np.moveaxis(images, 1, -1)
    titles = _names("labels", y, len(images), class_names) if plain else [""] * len(images)
    if weights is not None and not isinstance(weights, dict):
        titles = [
            title if to_numpy(weight).any() else f"{title} (weight 0)"
            for title, weight in zip(titles, weights, strict=True)
        ]
    return image_grid(images, [str(title) for title in titles], columns=columns)


def augmentations(image: Any, transform: Any, *, count: int = 7, seed: int = 0, columns: int = 4) -> "Figure":
    """An image, as an array or a path, and `count` results of `transform` on it."""
    if not hasattr(image, "shape"):
        image = ImageDataset([image], label_mode=None, verify=False)[0]
    pixels, apply = with_channels(np.asarray(image)), SampleTransform(transform)
    results = [
        apply({"image": pixels.copy()}, "the image", seed, (draw,))[0] for draw in range(whole_number("count", count))
    ]
    return image_grid([pixels, *results], ["original", *(f"draw {draw + 1}" for draw in range(count))], columns=columns)
