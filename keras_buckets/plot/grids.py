"""Images side by side under their titles: a data set, its augmentations, or the worst mistakes on it."""

import difflib
import functools
import io
import itertools
import math
import os
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import with_channels
from keras_buckets.errors import InputError, optional_module, whole_number
from keras_buckets.fields.base import FieldSpec
from keras_buckets.fields.classes import MultiHot
from keras_buckets.fields.columns import Columns
from keras_buckets.index.classes import class_key, label_column
from keras_buckets.load.items.images import ImageDataset
from keras_buckets.load.transforms import SampleTransform
from keras_buckets.options import Options
from keras_buckets.tables.cells import as_list, is_empty
from keras_buckets.tables.columns import find_column, require_column

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN_SIDE = 1024  # Files are shrunk to this for drawing.
_WIDTH = 2.6  # This is the side of one cell, in inches.
_LINE_ASPECT = 4  # Images that are so much wider than high are text lines, and get a whole row each.
_LETTERS_PER_INCH = 11
if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
