"""One batch, with its targets drawn on it."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from keras_buckets.arrays import Array, Size
from keras_buckets.box_formats import to_xyxy
from keras_buckets.errors import InputError
from keras_buckets.feed.base import changing_batches
from keras_buckets.fields.base import Field, FieldSpec
from keras_buckets.fields.collection import LABEL_MODES, SINGLE
from keras_buckets.fields.objects import Objects
from keras_buckets.load.loader import Loader
from keras_buckets.nested import leaves, mapped, to_numpy
from keras_buckets.options import IMAGE_KEY, Options
from keras_buckets.plot.grids import grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GREY = 14  # Its number among the colours of classes.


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
    kind = type(source)
    if hasattr(source, "state_dict"):
        source = source._peek([index])[0] if hasattr(source, "_peek") else source[index]
    x, y, weights = cast(Any, (*source, None, None)[:3] if isinstance(source, tuple | list) else (source, None, None))
    if isinstance(x, dict) and "patches" in x and IMAGE_KEY not in x:
        raise InputError("A batch of patches holds no whole images. Draw seq.like(table, patch_size=None) instead.")
    images: Any = to_numpy(x[IMAGE_KEY] if isinstance(x, dict) and IMAGE_KEY in x else leaves(x)[0])
    y = mapped(to_numpy, np.asarray(y) if isinstance(y, list) else y)
    options = Options() if loader is None else loader.options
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
