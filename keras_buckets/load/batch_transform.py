"""`batch_transform=`. It runs in the caller, since a Keras layer must not run in a worker."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_buckets.arrays import Array, Size, mapped, to_numpy
from keras_buckets.errors import InputError, takes_rng
from keras_buckets.fields.base import Field, WorkerField
from keras_buckets.fields.collection import Fields
from keras_buckets.fields.raster import Raster
from keras_buckets.load.transforms import TRIALS, has_moved, marked
from keras_buckets.options import Options
from keras_buckets.patching import patched
from keras_buckets.plan.streams import Stream, generator

_MIXING = {"MixUp", "CutMix", "Mosaic"}


@dataclass
class Contents:
    rasters: dict[Raster, Array]  # The pixels of each raster, the image first.
    labels: dict[Field, Array]  # The targets that do not lie on the pixels.
    weights: Array | None  # The weights that the user gave to the rows, if any.
    inside: Array | None  # (rows, height, width) and false on padding, if that is needed.


def _from_keras(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("keras.")


def _keras_kinds(step: Any) -> set[str]:
    return {kind.__name__ for kind in type(step).__mro__ if _from_keras(kind)}


def _is_image_layer(step: Any) -> bool:
    """Whether it takes a dict of images and targets. A subclass with a `call` of its own may not."""
    kinds = _keras_kinds(step)
    return bool(kinds & _MIXING) or ("BaseImagePreprocessingLayer" in kinds and _from_keras(type(step).call))


def _steps_of(transform: Any) -> list[Any]:
    """The layers of a `Pipeline` or `Sequential`, since not all of them take the same arguments."""
    if _keras_kinds(transform) & {"Pipeline", "Sequential"} and _from_keras(type(transform).call):
        steps = [step for layer in transform.layers for step in _steps_of(layer)]
        if any(map(_is_image_layer, steps)):
            return steps
    return [transform]


class BatchTransform:
    """It sees images in the batch's data format, unless it is a Keras layer that states another."""

    def __init__(self, options: Options, fields: Fields) -> None:
        self._transform = transform = options.batch.batch_transform
        self._steps, self._takes_rng = _steps_of(transform), takes_rng("batch_transform", transform)
        self._axis, self._image = 1 if options.batch.channels_first else -1, fields.image
        self._rasters = [field for field in fields.in_workers if isinstance(field, Raster)]
        mixing = sorted({kind for step in self._steps for kind in _keras_kinds(step) & _MIXING})
        for field in fields.all[1:]:
            follows = isinstance(field, Raster) and field.factor == 1
            if isinstance(field, WorkerField) and field.keywords and not follows:
                problem = "batch_transform would move the pixels, but not boxes, keypoints or a target of another size."
                raise InputError(f"{problem} Augment with transform=, or change both with map_batch=.")
            if field.per_pixel and "MixUp" in mixing:
                raise InputError("MixUp blends whole images, which would blend the classes of masks. Use CutMix.")
            if mixing and not (field.per_pixel or field.mixable or field.is_input):
                problem = f"{mixing[0]} mixes the labels of several images, which class numbers cannot express."
                raise InputError(f'{problem} Pass label_mode="categorical", with a loss that suits it.')

    def _moving_trials(self, canvas: Size, rows: int) -> Iterator[list[bool]]:
        """For each trial in which a mark on the image moved, whether each further raster stayed as it was."""
        blacks = {each: np.zeros((*canvas, each.form.channels), each.form.dtype) for each in self._rasters}
        marks = {field: marked(black, None if field.is_picture else 1) for field, black in blacks.items()}
        for number in range(TRIALS):
            results = []
            for images in (marks, blacks):
                batches = {key: np.moveaxis(np.stack([x] * rows), -1, self._axis) for key, x in images.items()}
                with np.errstate(all="ignore"):
                    self(contents := Contents(batches, {}, None, None), 0, (number,))
                results.append([np.moveaxis(each, self._axis, -1)[0] for each in contents.rasters.values()])
            if results[0][0].ndim == 3 and has_moved(canvas, results[0][0], results[1][0]):
                yield list(map(np.array_equal, list(marks.values())[1:], results[0][1:]))

    def moves_pixels(self, canvas: Size) -> bool:
        """An image layer does so if it touches masks, however rarely it acts. Any other step has to be tried."""
        blank = np.zeros((1, *canvas, self._image.form.channels), np.float32)
        layers = [step for step in self._steps if _is_image_layer(step) and not _keras_kinds(step) & _MIXING]
        declared = any(_touches_masks(layer, blank) for layer in layers)
        return declared or next(self._moving_trials(canvas, 1), None) is not None

    def check(self, canvas: Size, rows: int, *, marks_padding: bool) -> None:
        """Refuse a function that moves the images, if it leaves a raster or the marks of the padding behind."""
        doubtful = (marks_padding or len(self._rasters) > 1) and not any(map(_is_image_layer, self._steps))
        for stayed in self._moving_trials(canvas, rows) if doubtful else ():
            if marks_padding or any(stayed):
                what = "the padding that return_mask or the weights mark" if marks_padding else "their masks"
                raise InputError(f"batch_transform moves the images, but not {what}. Use transform= or a Keras layer.")

    def __call__(self, contents: Contents, seed: int, draw: tuple[int, ...]) -> None:
        """Change the `contents`. Every raster but the image keeps its dtype."""
        extra = {"rng": generator(seed, Stream.BATCH, *draw)} if self._takes_rng else {}
        for step in self._steps:
            stated = getattr(step, "data_format", None)
            axis = 1 if stated == "channels_first" else -1 if stated == "channels_last" else self._axis
            images, *others = (np.moveaxis(pixels, self._axis, axis) for pixels in contents.rasters.values())
            inside = None if contents.inside is None else np.expand_dims(contents.inside, axis)
            if _is_image_layer(step):
                moved, others, inside = _through_layer(step, contents, images, others, inside)
            elif step is self._transform and others:
                returned = step({"images": images, "segmentation_masks": np.concatenate(others, axis)}, **extra)
                moved = to_numpy(returned["images"])
                ends = np.cumsum([each.shape[axis] for each in others[:-1]], dtype=int)
                others = np.split(to_numpy(returned["segmentation_masks"]), ends, axis)
            else:
                moved = to_numpy(step(images, **extra))
            size = slice(2, 4) if axis == 1 else slice(1, 3)
            if moved.shape[:1] != images.shape[:1] or (inside is not None and moved.shape[size] != images.shape[size]):
                problem = f"batch_transform turned a batch of shape {images.shape} into {moved.shape}."
                raise InputError(f"{problem} It must keep the rows, and with return_mask or masks their size.")
            contents.inside = None if inside is None else inside.squeeze(axis)
            for (field, before), after in zip(contents.rasters.items(), (moved, *others), strict=True):
                after = after if axis == self._axis else np.ascontiguousarray(np.moveaxis(after, axis, self._axis))
                contents.rasters[field] = after if field is self._image else _like(before, after, field)


def _touches_masks(layer: Any, blank: Array) -> bool:
    images = np.moveaxis(blank, -1, 1) if layer.data_format == "channels_first" else blank
    images = sys.modules["keras"].ops.convert_to_tensor(images)
    drawn = layer.get_random_transformation(images, training=True)
    return layer.transform_segmentation_masks(images, drawn, training=True) is not images


def _through_layer(
    layer: Any, contents: Contents, images: Array, others: list[Array], inside: Array | None
) -> tuple[Array, list[Array], Array | None]:
    """Apply one draw of a Keras image layer to the images, the `others` and the padding, and mix the labels.
    The layer's own call would resample masks as it does images, and before Keras 3.16 it overwrites its draw."""
    keras, mixing = sys.modules["keras"], bool(_keras_kinds(layer) & _MIXING)
    drawn = layer.get_random_transformation(keras.ops.convert_to_tensor(images), training=True)

    def through(method: Any, array: Array, *, nearest: bool = False, fill: float | None = None) -> Array:
        given = keras.ops.convert_to_tensor(array if array is images else array.astype(np.float32))
        own = mapped(lambda part: keras.ops.copy(part) if keras.ops.is_tensor(part) else part, drawn)
        settings = [(layer, "interpolation", "nearest")] * nearest + [(layer, "fill_value", fill)] * (fill is not None)
        with patched(settings):
            return array if (result := method(given, own, training=True)) is given else to_numpy(result)

    def followed(plane: Array, fill: float | None, *, is_picture: bool = False) -> Array:
        """A change of colour leaves the plane alone."""
        moved = through(layer.transform_segmentation_masks, plane, nearest=True, fill=fill)
        return through(layer.transform_images, plane) if is_picture and moved is not plane else moved

    labels = contents.labels
    if mixing and labels:  # All labels and the weights are the columns of one matrix, so they are mixed alike.
        arrays = [*labels.values(), *([] if contents.weights is None else [contents.weights])]
        matrix = np.concatenate([each.reshape(len(each), -1) for each in arrays], axis=1)
        ends = np.cumsum([y[0].size for y in labels.values()])
        *columns, rest = np.split(through(layer.transform_labels, matrix).astype(np.float32), ends, 1)
        labels.update({key: new.reshape(labels[key].shape).copy() for key, new in zip(labels, columns, strict=True)})
        contents.weights = None if contents.weights is None else rest[:, 0]
    elif len(labels) == 1 and not _from_keras(type(layer).transform_labels):
        labels.update({key: through(layer.transform_labels, y).astype(y.dtype) for key, y in labels.items()})
    pairs = zip(others, list(contents.rasters)[1:], strict=True)
    others = [followed(plane, field.no_value, is_picture=field.is_picture) for plane, field in pairs]
    if inside is not None and not _keras_kinds(layer) & {"MixUp"}:
        inside = np.abs(followed(inside, 0.0) - 1.0) < 0.5
    return through(layer.transform_images, images), others, inside


def _like(before: Array, after: Array, field: Raster) -> Array:
    whole = np.rint(after) if after.dtype.kind == "f" and before.dtype.kind != "f" else after
    if field.holds_class_numbers and (np.abs(after - whole) > 1e-3).any():
        problem = "batch_transform blended the classes of the masks into fractions."
        raise InputError(f"{problem} It must resample masks with nearest interpolation. Or augment with transform=.")
    return whole.astype(before.dtype, order="C")
