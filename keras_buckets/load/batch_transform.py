"""`batch_transform=`. It runs in the caller, since a Keras layer must not run in a worker."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_buckets.errors import InputError
from keras_buckets.fields.base import Field
from keras_buckets.load.transforms import takes_rng
from keras_buckets.nested import to_numpy
from keras_buckets.options import Options
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.plan.streams import Stream, generator

_MIXING = {"MixUp", "CutMix", "Mosaic"}


class Parts(NamedTuple):
    """What a batch transform can change.

    Attributes:
        dense: Masks or paired images, if they are the target.
        labels: The other targets, under their outputs' keys.
        weights: The weights that the user gave to the rows, if any.
        inside: (rows, height, width) and false on padding, if that is needed.
    """

    images: Pixels
    dense: Pixels | None
    labels: dict[Any, Pixels]
    weights: Pixels | None
    inside: Pixels | None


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
    """It sees images in the batch's data format, unless it is a Keras layer that states another.

    Unless the images are centred, Keras's image layers also move the marks of padding where there is no dense target.
    """

    def __init__(self, options: Options, fields: Mapping[Any, Field]) -> None:
        transform = options.batch.batch_transform
        self._transform, self._steps = transform, _steps_of(transform)
        self._takes_rng = takes_rng("batch_transform", transform)
        self._axis, self._moves_padding = 1 if options.batch.channels_first else -1, options.plan.align != "center"
        mixing = sorted({kind for step in self._steps for kind in _keras_kinds(step) & _MIXING})
        for field in fields.values():
            if field.spatial is not None and field.spatial.keyword != "mask":
                raise InputError(
                    "batch_transform would move the pixels, but not boxes, keypoints or a target of another size. "
                    "Augment with transform=, or change images and targets together with map_batch=."
                )
            if field.per_pixel and "MixUp" in mixing:
                raise InputError("MixUp blends whole images, which would blend the classes of masks. Use CutMix.")
            if mixing and not field.per_pixel and not field.mixable:
                raise InputError(
                    f"{mixing[0]} mixes the labels of several images, which class numbers cannot express. "
                    'Pass label_mode="categorical", with a loss such as categorical_crossentropy.'
                )

    def __call__(self, parts: Parts, seed: int, place: tuple[int, ...]) -> Parts:
        """The dense target comes back in its own dtype."""
        extra = {"rng": generator(seed, Stream.BATCH, *place)} if self._takes_rng else {}
        for step in self._steps:
            parts = self._apply(step, parts, extra)
        return parts

    def _apply(self, step: Any, parts: Parts, extra: dict[str, Any]) -> Parts:
        stated = getattr(step, "data_format", None)
        axis = 1 if stated == "channels_first" else -1 if stated == "channels_last" else self._axis
        layer, mixing = _is_image_layer(step), bool(_keras_kinds(step) & _MIXING)
        given = {"images": np.moveaxis(parts.images, self._axis, axis)}
        # Keras's image layers want a channel axis on everything that lies on the pixels.
        planes = []
        if parts.dense is not None and (layer or step is self._transform):
            dense = parts.dense
            planes.append(np.expand_dims(dense, axis) if dense.ndim == 3 else np.moveaxis(dense, self._axis, axis))
        marks = parts.inside is not None and layer and bool(planes or (self._moves_padding and not mixing))
        if marks:
            planes.append(np.expand_dims(np.asarray(parts.inside, np.uint8), axis))
        if planes:
            given["segmentation_masks"] = np.concatenate(planes, axis)
        if layer and parts.labels and (mixing or None in parts.labels):
            given["labels"] = _side_by_side(parts) if mixing else parts.labels[None]
        if len(given) == 1:
            results = {"images": to_numpy(step(given["images"], **extra))}
        else:
            returned = step(dict(given), **extra)
            results = {name: to_numpy(returned[name]) for name in given}

        size = slice(2, 4) if axis == 1 else slice(1, 3)
        before, after = given["images"].shape, results["images"].shape
        if after[:1] != before[:1] or (parts.inside is not None and after[size] != before[size]):
            raise InputError(
                f"batch_transform turned a batch of shape {before} into {after}. It must keep the rows, "
                "and with return_mask or weighted masks the height and width too."
            )
        parts = parts._replace(images=self._in_our_format(results["images"], axis))
        if planes:
            moved = np.moveaxis(results["segmentation_masks"], axis, -1)
            if marks:
                parts, moved = parts._replace(inside=moved[..., -1] > 0.5), moved[..., :-1]
            if parts.dense is not None:
                parts = parts._replace(dense=self._like(parts.dense, moved))
        if "labels" in given:
            parts = _taken_apart(parts, results["labels"]) if mixing else _with_labels(parts, results["labels"])
        return parts

    def _in_our_format(self, array: Pixels, axis: int) -> Pixels:
        return array if axis == self._axis else np.ascontiguousarray(np.moveaxis(array, axis, self._axis))

    def _like(self, dense: Pixels, moved: Pixels) -> Pixels:
        whole = np.rint(moved) if moved.dtype.kind == "f" else moved
        if dense.ndim > 3:
            return self._in_our_format(whole, -1).astype(dense.dtype, order="C")
        if (np.abs(moved - whole) > 1e-3).any():
            raise InputError(
                "batch_transform blended the classes of the masks into fractions. It must resample masks with nearest "
                "interpolation. Or augment with transform=."
            )
        return whole[..., 0].astype(dense.dtype)


def _side_by_side(parts: Parts) -> Pixels:
    """All labels and the weights as the columns of one matrix, so that they are mixed alike."""
    arrays = [*parts.labels.values(), *([] if parts.weights is None else [parts.weights])]
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1).astype(np.float32)


def _taken_apart(parts: Parts, matrix: Pixels) -> Parts:
    *columns, rest = np.split(matrix.astype(np.float32), np.cumsum([y[0].size for y in parts.labels.values()]), axis=1)
    labels = {key: part.reshape(y.shape).copy() for (key, y), part in zip(parts.labels.items(), columns, strict=True)}
    return parts._replace(labels=labels, weights=None if parts.weights is None else rest[:, 0])


def _with_labels(parts: Parts, labels: Pixels) -> Parts:
    """Put the mixed labels back. Labels that a layer did not change are kept, since a backend may narrow their type."""
    before = parts.labels[None]
    if np.array_equal(labels, before.astype(labels.dtype)):
        return parts
    return parts._replace(labels={None: labels.astype(before.dtype)})
