"""One batch, with its targets drawn on it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_buckets.errors import InputError
from keras_buckets.fields.options import IMAGE_KEY
from keras_buckets.fields.text import decode
from keras_buckets.nested import leaves, mapped, to_numpy
from keras_buckets.plan.box_formats import to_xyxy
from keras_buckets.plot.grids import grid, names_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def batch(source: Any, index: int = 0, *, class_names: Sequence[Any] | None = None, columns: int = 4) -> "Figure":
    """Draw one batch as the model gets it.

    Classes and text become titles. Boxes, keypoints and masks are drawn over the image, and a paired image beside it.

    Args:
        source: A sequence, a `BucketLoader`, or a batch `(x, y)` itself.
        index: The number of the batch to take from a sequence or loader.
        class_names: The names that the numbers of the classes stand for. By default they are the sequence's own.
        columns: The number of images side by side.
    """
    options = source.get_config()["options"] if hasattr(source, "get_config") else {}
    if hasattr(source, "state_dict"):
        class_names = class_names or getattr(source, "class_names", None)
        source = source._peek([index])[0] if hasattr(source, "_peek") else source[index]
    x, y, weights = (*source, None, None)[:3] if isinstance(source, tuple | list) else (source, None, None)
    if isinstance(x, dict) and "patches" in x and IMAGE_KEY not in x:
        raise InputError(
            "A batch of patches holds no whole images. Draw seq.like(table, patch_size=None) in its place."
        )
    images: Any = to_numpy(x[IMAGE_KEY] if isinstance(x, dict) and IMAGE_KEY in x else leaves(x)[0])
    if y is not None:
        y = mapped(to_numpy, y) if isinstance(y, dict) else to_numpy(y)
    first = options.get("data_format") == "channels_first"
    if first := first or (images.ndim == 4 and images.shape[1] in (1, 3, 4) and images.shape[3] > 4):
        images = np.moveaxis(images, 1, -1)
    titles = _titles(y, len(images), class_names, options.get("label_mode"))
    if weights is not None and not isinstance(weights, dict):
        counts = [to_numpy(weight).any() for weight in weights]
        titles = [title if used else f"{title} (weight 0)" for title, used in zip(titles, counts, strict=True)]

    if (paired := _paired_images(y, images, first)) is not None:
        both = [each for pair in zip(images, paired, strict=True) for each in pair]
        titles = [each for title in titles for each in (title, "its target")]
        return grid(both, titles, ["black"] * len(both), columns + columns % 2)
    figure = grid(images, titles, ["black"] * len(images), columns)
    _draw_targets(figure, y, images.shape[:3], options.get("bounding_box_format", "xyxy"), class_names)
    return figure


def _draw_targets(figure: Any, y: Any, shape: tuple[int, int, int], box_format: str, class_names: Any) -> None:
    """Boxes, keypoints or masks, over images of this (rows, height, width)."""
    for row, axes in enumerate(figure.axes):
        if isinstance(y, dict) and {"boxes", "labels"} <= set(y):
            _draw_boxes(axes, to_xyxy(y["boxes"][row], box_format, shape[1:]), y["labels"][row], class_names)
        elif getattr(y, "ndim", 0) == 4 and y.shape[3] == 3:
            for number, points in enumerate(y[row]):
                if (points[:, 2] > 0).any():
                    axes.scatter(*points[points[:, 2] > 0, :2].T, s=9, color=f"C{number % 10}")
        elif getattr(y, "shape", None) == shape:
            colours = {"cmap": "tab20", "vmin": 0, "vmax": 19, "interpolation": "nearest", "alpha": 0.55}
            axes.imshow(np.ma.masked_where(y[row] == 0, y[row] % 20), extent=axes.images[0].get_extent(), **colours)


def _paired_images(y: Any, images: Any, channels_first: bool) -> Any:
    """`y` with its channels last, if it holds images of a whole multiple of the size."""
    if getattr(y, "ndim", 0) != 4:
        return None
    paired = np.moveaxis(y, 1, -1) if channels_first else y
    factor = paired.shape[1] // images.shape[1]
    return paired if factor and paired.shape[1:3] == (images.shape[1] * factor, images.shape[2] * factor) else None


def _titles(y: Any, count: int, class_names: Sequence[Any] | None, mode: Any) -> list[str]:
    axes = getattr(y, "ndim", 0)
    if axes == 2 and class_names is not None and not isinstance(class_names, dict):
        if class_names[0] == "" and y.dtype.kind in "iu":
            return decode(y, class_names)
        if mode == "multi" or (y.shape[1] == len(class_names) and ((y > 0).sum(axis=1) != 1).any()):
            return [", ".join(str(class_names[number]) for number in np.flatnonzero(row >= 0.05).tolist()) for row in y]
    elif axes != 1:
        return [""] * count
    return [str(title) for title in names_of("labels", y, count, class_names)]


def _draw_boxes(axes: Any, boxes: Any, labels: Any, class_names: Sequence[Any] | None) -> None:
    from matplotlib.patches import Rectangle

    for (left, top, right, bottom), label in zip(boxes.tolist(), labels.astype(int).tolist(), strict=True):
        if label >= 0:
            colour, name = f"C{label % 10}", label if class_names is None else class_names[label]
            axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, edgecolor=colour))
            patch = {"facecolor": colour, "linewidth": 0, "pad": 1}
            axes.text(left, top, str(name), va="top", size=7, color="white", bbox=patch, clip_on=True, parse_math=False)
