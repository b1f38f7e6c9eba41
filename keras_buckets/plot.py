"""Pictures of sizes, batches, augmentation and mistakes. Each function returns a matplotlib figure.

The figures do not belong to pyplot, so they need no screen: show one as a notebook cell's value, or `savefig` it.
"""

import copy
import difflib
import functools
import io
import itertools
import math
import os
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from keras_buckets.arrays import Array, Size, leaves, mapped, to_numpy, with_channels
from keras_buckets.box_formats import to_xyxy
from keras_buckets.errors import InputError, counted, optional_module, whole_number
from keras_buckets.feed.base import changing_batches
from keras_buckets.fields.base import Field, FieldSpec
from keras_buckets.fields.classes import MultiHot
from keras_buckets.fields.collection import LABEL_MODES, SINGLE
from keras_buckets.fields.columns import Columns
from keras_buckets.fields.objects import Objects
from keras_buckets.index.classes import class_key, label_column
from keras_buckets.index.columns import integers
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.load.items.arrays import ImageDataset
from keras_buckets.load.loader import Loader
from keras_buckets.load.transforms import SampleTransform
from keras_buckets.options import IMAGE_KEY, Options, PlanOptions
from keras_buckets.plan.base import Plan, PlanInput
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.plan.summary import summarise
from keras_buckets.tables.cells import as_list, find_column, is_empty, require_column

__all__ = ["augmentations", "batch", "errors", "image_grid", "sizes"]
if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN_SIDE = 1024  # Files are shrunk to this for drawing.
_WIDTH = 2.6  # This is the side of one cell, in inches.
_LINE_ASPECT = 4  # Images that are so much wider than high are text lines, and get a whole row each.
_LETTERS_PER_INCH = 11
if TYPE_CHECKING:
    from matplotlib.figure import Figure
if TYPE_CHECKING:
    from matplotlib.figure import Figure
if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GREY = 14  # Its number among the colours of classes.


def image_grid(
    images: Sequence[Any],
    labels: Sequence[Any] | None = None,
    predictions: Sequence[Any] | None = None,
    *,
    class_names: Sequence[Any] | None = None,
    columns: int = 4,
) -> "Figure":
    """Draw images under their labels.

    Args:
        images: The images, as arrays or paths.
        labels: For each image, a name, the number of a class, or a row of scores.
        predictions: The same for the model's answers. A title is green if the two agree, and red if they do not.
        class_names: The names that the numbers of the classes stand for.
        columns: The number of images side by side.
    """
    if not len(images):
        raise InputError("There is no image to draw.")
    truths = names_of("labels", labels, len(images), class_names)
    guesses = names_of("predictions", predictions, len(images), class_names)
    titles, colours = [str(title) for title in truths or guesses or [""] * len(images)], ["black"] * len(images)
    if truths and guesses:
        for number, (truth, guess) in enumerate(zip(truths, guesses, strict=True)):
            right = class_key(truth) == class_key(guess)
            titles[number], colours[number] = (str(truth), "green") if right else (f"{guess} (is {truth})", "red")
    read = functools.partial(ImageDataset, label_mode=None, max_side=SHOWN_SIDE, verify=False)
    return grid([read([x])[0] if isinstance(x, str | os.PathLike) else x for x in images], titles, colours, columns)


def grid(images: Sequence[Any], titles: Sequence[str], colours: Sequence[str], columns: int) -> "Figure":
    """One axes for each image, in which coordinates are the package's: a pixel's centre is at 0.5."""
    pictures = [displayable(image) for image in images]
    columns = min(whole_number("columns", columns), len(images))
    width, height = _WIDTH, 2.8
    if np.median([picture.shape[1] / picture.shape[0] for picture in pictures]) >= _LINE_ASPECT:
        columns, width, height = 1, 4 * _WIDTH, 1.2
    rows = math.ceil(len(images) / columns)
    figure = new_figure(width * columns, height * rows)
    for number, (picture, title, colour) in enumerate(zip(pictures, titles, colours, strict=True), 1):
        axes = figure.add_subplot(rows, columns, number, xticks=[], yticks=[])
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1, extent=(0, picture.shape[1], picture.shape[0], 0))
        axes.autoscale(False)
        lines = [textwrap.fill(line, round(width * _LETTERS_PER_INCH)) for line in title.split("\n")]
        axes.set_title("\n".join(lines), color=colour, parse_math=False)
    return figure


def names_of(name: str, values: Any, count: int, class_names: Sequence[Any] | None) -> list[Any]:
    """Names for the argument `name`, which holds names, class numbers or scores."""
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


def displayable(image: Any) -> Any:
    """Scale an image to values from 0 to 1. A normalised one is stretched. Of many bands, the first are shown."""
    pixels = np.nan_to_num(with_channels(np.asarray(image)))
    pixels = pixels[:, :, : {2: 1, 4: 4}.get(pixels.shape[2], 3)]
    least, most = float(pixels.min()), float(pixels.max())
    if pixels.dtype.kind == "u":
        least, most = 0, np.iinfo(pixels.dtype).max
    elif least >= 0 and most <= 255:
        least, most = 0, 1 if most <= 1.001 else 255
    scaled = np.clip((pixels.astype(np.float32) - least) / (most - least or 1), 0, 1)
    return scaled[:, :, 0] if scaled.shape[2] == 1 else scaled


def augmentations(image: Any, transform: Any, *, count: int = 7, seed: int = 0, columns: int = 4) -> "Figure":
    """Draw an image beside several results of a transform.

    Args:
        image: The image, as an array or a path.
        transform: An albumentations pipeline, or a callable that is called in the same way.
        count: The number of results to draw.
        seed: The same seed gives the same results.
        columns: The number of images side by side.
    """
    if not hasattr(image, "shape"):
        image = ImageDataset([image], label_mode=None, verify=False)[0]
    pixels, apply = with_channels(np.asarray(image)), SampleTransform(transform)
    draws = range(whole_number("count", count))
    results = [apply.run({"image": pixels.copy()}, "the image", seed, (draw,))["image"] for draw in draws]
    return image_grid([pixels, *results], ["original", *(f"draw {draw + 1}" for draw in range(count))], columns=columns)


def new_figure(width: float, height: float) -> "Figure":
    base = optional_module("matplotlib.figure", extra="plot").Figure

    def as_png(self: Any) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()

    figure: Figure = base(figsize=(width, height), layout="constrained")
    vars(figure)["_repr_png_"] = as_png.__get__(figure)  # Notebooks draw figures only once pyplot is in use.
    return figure


def errors(
    source: Any,
    model: Any = None,
    *,
    y_col: str | None = None,
    count: int = 12,
    columns: int = 4,
    from_logits: bool | None = None,
) -> "Figure":
    """Draw a model's worst mistakes, with the worst first.

    Those are the wrong classes that it was surest of, the numbers that are furthest off, or the texts and lists that
    differ most.

    Args:
        source: A sequence or `BucketLoader` with labels, or the table that its `predict_table` gave.
        model: For a sequence or loader, the model to judge.
        y_col: The column of true labels. With several outputs, it chooses the one to judge. By default it is the
            sequence's own.
        count: The most images to show.
        columns: The number of images side by side.
        from_logits: Whether the model's scores are logits, as in `predict_table`.
    """
    whole_number("count", count)
    options: dict[str, Any] = {}
    table, storage = source, None
    if not isinstance(source, pd.DataFrame):
        if model is None or not hasattr(source, "predict_table"):
            raise InputError("errors takes a sequence and a model, or the table that predict_table gave.")
        options, table = source.get_config()["options"], source.predict_table(model, from_logits=from_logits)
        table, storage = table.rename(columns={options["x_col"]: "filename"}), source._options.table.storage_options
    truth, suffix, mode = _judged(table, y_col, options)
    guesses, confidences = table[f"predicted{suffix}"].tolist(), table.get(f"confidence{suffix}")
    truths, found = table[truth].tolist(), []
    if confidences is not None and any(isinstance(guess, list) for guess in guesses):
        names = names.get(suffix[1:]) if isinstance(names := options.get("class_names"), dict) else names
        settings = Options.from_keywords(label_separator=options.get("label_separator"))
        (field := MultiHot(FieldSpec("", "multi", truth, names), settings)).read_table(Columns(table, ""))
        truths = [list(itertools.compress(field.class_names, row)) for row in field.take(np.arange(len(table)))]
    for row, (true, guess) in enumerate(zip(truths, guesses, strict=True)):
        if not is_empty(guess):
            found.append((*_mistake(true, guess, None if confidences is None else confidences.iloc[row], mode), row))
    worst = sorted((each for each in found if each[0] > 0), key=lambda each: -each[0])[:count]
    if not worst:
        figure = new_figure(4, 1)
        figure.suptitle(f"No mistake in {len(found):,} images")
        return figure
    shown = table.iloc[[row for _, _, row in worst]]
    images = ImageDataset(shown, label_mode=None, max_side=SHOWN_SIDE, verify=False, storage_options=storage)
    return grid([images[n] for n in range(len(worst))], [title for _, title, _ in worst], ["red"] * len(worst), columns)


def _judged(table: pd.DataFrame, y_col: Any, options: dict[str, Any]) -> tuple[Any, str, Any]:
    """The column of true labels, the ending of the names of its predictions, and its `label_mode` if that is known."""
    own, mode, key = options.get("y_col"), options.get("label_mode"), y_col
    if isinstance(own, dict):
        key = next((name for name, column in own.items() if y_col in (name, column, None)), y_col)
        y_col, mode = own.get(key, y_col), mode.get(key) if isinstance(mode, dict) else mode
    elif y_col is None:
        key = y_col = own[0] if isinstance(own, list) else own
    if y_col in (None, "label") and find_column(table, "label") is None:
        ours = [name for name in table.columns if str(name).startswith(("predicted", "confidence"))]
        given = table.drop(columns=ours)
        y_col = find_column(table, "text") or label_column(given)
    truth = require_column(table, y_col or "label", "y_col")
    suffix = f"_{key}" if f"predicted_{key}" in table.columns else ""
    require_column(table, f"predicted{suffix}", "y_col")
    return truth, suffix, mode or ("text" if truth == "text" else None)


def _mistake(true: Any, guess: Any, confidence: Any, mode: Any) -> tuple[float, str]:
    """Return how bad a prediction is, which is 0 if it is right, and the title for its picture."""
    if mode == "text":
        return 1 - difflib.SequenceMatcher(None, true, guess, autojunk=False).ratio(), f"read: {guess}\ntrue: {true}"
    if confidence is None:
        true, guess = (np.array(as_list(each) or each, np.float64) for each in (true, guess))
        with np.printoptions(precision=3):
            return float(np.abs(true - guess).sum()), f"{np.array2string(guess)} (is {np.array2string(true)})"
    if isinstance(guess, list):
        wrong = set(map(class_key, true)) ^ set(map(class_key, guess))
        return len(wrong), f"{', '.join(map(str, guess)) or 'none'} (is {', '.join(map(str, true)) or 'none'})"
    badness, sure = (1, "") if is_empty(confidence) else (1 + confidence, f", {confidence:.0%}")
    return 0 if class_key(true) == class_key(guess) else badness, f"{guess}{sure} (is {true})"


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


def batch(source: Any, index: int = 0, *, class_names: Sequence[Any] | None = None, columns: int = 4) -> "Figure":
    """Draw one batch as the model gets it.

    Classes and text become titles. Boxes, keypoints and masks are drawn over the image, and pairs and maps beside it.

    Args:
        source: A sequence, a `BucketLoader`, or a batch `(x, y)` itself.
        index: The number of the batch to take from a sequence or loader.
        class_names: The names that the numbers of the classes stand for. By default they are the sequence's own.
        columns: The number of images side by side.
    """
    loader: Loader | None = getattr(source, "_bucket_loader", None)
    kind, options = type(source), Options() if loader is None else loader.options
    if options.plan.batch_format is not None:
        raise InputError("A batch_format is not drawn. Draw loader.like(table, batch_format=None) instead.")
    if hasattr(source, "state_dict"):
        source = source._peek([index])[0] if hasattr(source, "_peek") else source[index]
    x, y, weights = cast(Any, (*source, None, None)[:3] if isinstance(source, tuple | list) else (source, None, None))
    if isinstance(x, dict) and "patches" in x and IMAGE_KEY not in x:
        raise InputError("A batch of patches holds no whole images. Draw seq.like(table, patch_size=None) instead.")
    images: Any = to_numpy(x[IMAGE_KEY] if isinstance(x, dict) and IMAGE_KEY in x else leaves(x)[0])
    y = mapped(to_numpy, np.asarray(y) if isinstance(y, list) else y)
    looks_planar = images.ndim == 4 and images.shape[1] in (1, 3, 4) and images.shape[3] > 4
    if first := options.batch.channels_first or looks_planar:
        images = np.moveaxis(images, 1, -1)
    if loader is not None and options.batch.map_batch is None and not changing_batches(kind):
        fields = [(field, y[name] if options.fields.several else y) for name, field in loader.fields.targets.items()]
        further = list(loader.fields.inputs.values())[1:]
        fields += [(field, to_numpy(x[field.name])) for field in further if field.per_pixel]
    else:
        class_names = class_names or (loader and not options.fields.several and loader.fields.class_names) or None
        mode = _likely_mode(y, images, first, class_names)
        fields = [(LABEL_MODES[mode](FieldSpec(SINGLE, mode, None, class_names), options), y)] if mode else []
    if class_names is not None and len(fields) == 1:
        fields = [(copy.copy(fields[0][0]), fields[0][1])]
        fields[0][0].class_names = list(class_names)
    words = [field.titles(values) for field, values in fields]
    titles = [", ".join(each[row] for each in words if each) for row in range(len(images))]
    if weights is not None:
        counts = np.any([to_numpy(each).reshape(len(images), -1).any(axis=1) for each in leaves(weights)], axis=0)
        titles = [title if used else f"{title} (weight 0)" for title, used in zip(titles, counts, strict=True)]
    shown = (pair for pair in fields if pair[0].per_pixel and not pair[0].holds_class_numbers)
    beside = {"its target" if each.name == SINGLE else each.name: _picture(each, y, first) for each, y in shown}
    pictures = [each for row in zip(images, *beside.values(), strict=True) for each in row]
    titles = [each for title in titles for each in (title, *beside)]
    figure = grid(pictures, titles, ["black"] * len(pictures), columns + -columns % (1 + len(beside)))
    for row, axes in enumerate(figure.axes[:: 1 + len(beside)]):
        for field, values in fields:
            if isinstance(field, Objects):
                parts = values if isinstance(values, dict) else {"keypoints": values}
                _draw_objects(axes, {name: part[row] for name, part in parts.items()}, field, images.shape[1:3])
            elif field.per_pixel and field.holds_class_numbers:
                _draw_classes(axes, values[row])
    return figure


def _likely_mode(y: Any, images: Any, channels_first: bool, class_names: Sequence[Any] | None) -> str | None:
    """The `label_mode` that a batch looks like, where no field says."""
    if isinstance(y, dict) or y is None:
        return "boxes" if {"boxes", "labels"} <= set(y or ()) else None
    if y.ndim == 4:
        size = y.shape[2:] if channels_first else y.shape[1:3]
        factor = size[0] // images.shape[1]
        is_picture = size == (images.shape[1] * factor, images.shape[2] * factor)
        return "image" if is_picture else "keypoints" if y.shape[3] == 3 else None
    if y.ndim > 2 or class_names is None:
        return "segmentation" if y.shape == images.shape[:3] else "raw" if y.ndim == 1 else None
    if y.ndim == 1:
        return "int" if y.dtype.kind in "iu" and 0 <= y.min() <= y.max() < len(class_names) else "raw"
    by_width = {1: "binary", len(class_names): "multi"}
    return "text" if class_names[0] == "" else by_width.get(y.shape[1])


def _picture(field: Any, values: Array, channels_first: bool) -> Array:
    """A map is shown by its values, or the lengths of its vectors, from black for the least to white."""
    values = np.moveaxis(values, 1, -1) if channels_first else values
    if field.is_picture:
        return values
    values = values if values.shape[3] == 1 else np.linalg.norm(values, axis=3, keepdims=True)
    return np.asarray((values - values.min()) / (np.ptp(values) or 1))


def _draw_classes(axes: Any, classes: Array) -> None:
    colours = {"cmap": "tab20", "vmin": 0, "vmax": 19, "interpolation": "nearest", "alpha": 0.55}
    axes.imshow(np.ma.masked_where(classes == 0, classes % 20), extent=axes.images[0].get_extent(), **colours)


def _draw_objects(axes: Any, parts: dict[str, Array], field: Field, size: Size) -> None:
    if "ignore" in parts:  # Crowds are grey, and each object has the next colour.
        _draw_classes(axes, parts["ignore"] * _GREY)
        for number, mask in enumerate(filter(np.any, parts.get("masks", ()))):
            _draw_classes(axes, mask * (number % (_GREY - 1) + 1))
    for number, points in enumerate(parts.get("keypoints", ())):
        if (points[:, 2] > 0).any():
            axes.scatter(*points[points[:, 2] > 0, :2].T, s=9, color=f"C{number % 10}")
    if "boxes" in parts:
        boxes = to_xyxy(parts["boxes"], field.options.bounding_box_format, size)
        _draw_boxes(axes, boxes, parts["labels"], field.class_names)


def _draw_boxes(axes: Any, boxes: Any, labels: Any, class_names: Sequence[Any] | None) -> None:
    from matplotlib.patches import Rectangle

    for (left, top, right, bottom), label in zip(boxes.tolist(), labels.astype(int).tolist(), strict=True):
        if label >= 0:
            colour, name = f"C{label % 10}", label if class_names is None else class_names[label]
            axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, edgecolor=colour))
            patch = {"facecolor": colour, "linewidth": 0, "pad": 1}
            axes.text(left, top, str(name), va="top", size=7, color="white", bbox=patch, clip_on=True, parse_math=False)
