"""Images side by side, under their titles."""

import functools
import io
import math
import os
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_buckets.arrays import with_channels
from keras_buckets.errors import InputError, optional_module, whole_number
from keras_buckets.index.classes import class_key
from keras_buckets.load.items.images import ImageDataset
from keras_buckets.load.transforms import SampleTransform

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN_SIDE = 1024  # Files are shrunk to this for drawing.
_WIDTH = 2.6  # This is the side of one cell, in inches.
_LINE_ASPECT = 4  # Images that are so much wider than high are text lines, and get a whole row each.
_LETTERS_PER_INCH = 11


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
    """Return an empty figure of this size in inches."""
    base = optional_module("matplotlib.figure", extra="plot").Figure

    def as_png(self: Any) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()

    figure: Figure = base(figsize=(width, height), layout="constrained")
    vars(figure)["_repr_png_"] = as_png.__get__(figure)  # Notebooks draw figures only once pyplot is in use.
    return figure
