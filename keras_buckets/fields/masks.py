"""Segmentation: a class number for each pixel, read from an image file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from keras_buckets.arrays import IntArray
from keras_buckets.errors import ImageError, InputError, counted, listing, warn
from keras_buckets.fields import companions
from keras_buckets.fields.base import Call, Field, Finishing, Given, TransformError, Weights
from keras_buckets.fields.layout import ArraySpec
from keras_buckets.fields.raster import checked_pixels
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.geometry import warped
from keras_buckets.pixels.image_ref import ImageRef
from keras_buckets.pixels.reader import Reader
from keras_buckets.pixels.resize import resize
from keras_buckets.plan.warp import Size, Warp

_USUAL_VOID = 255
_ADVICE = "Masks hold class numbers, from 0. If 255 marks pixels that have no class, pass ignore_class=255."


@dataclass(frozen=True)
class MaskPixels:
    """Moves a mask with its image; see `Spatial`. Between the steps, a mask has a channel axis of length one.

    `doubts_255` means that 255 is no class and was not named as `ignore_class`, so a black-and-white mask is a mistake.
    A mask is normally resampled once. With `shrinks_first`, which holds under `max_side` alone, it is shrunk in a step
    of its own, as released versions do.
    """

    doubts_255: bool
    shrinks_first: bool
    keyword = "mask"

    def spec(self, canvas: Size) -> ArraySpec:
        return ArraySpec(canvas, "int32")

    def read(self, cell: Any, ref: ImageRef, reader: Reader) -> Pixels:
        with companions.opened("mask", cell, ref, reader.decoder) as mask:
            values = mask.values()
        if values.shape[2] > 2 and (values[:, :, 1:3] != values[:, :, :1]).any():
            raise ImageError(f"{ref}: its mask {cell} is in colour. Save class numbers, as grey or palette.")
        values = values[:, :, :1]
        if self.doubts_255 and values.max() == _USUAL_VOID and not (values % _USUAL_VOID).any():
            raise InputError(
                f"{ref}: its mask {cell} holds the value 255, and otherwise only 0. {_ADVICE} If white is a class, "
                'save it as 1, or load the files with label_mode="image".'
            )
        return resize(values, (ref.out_height, ref.out_width), "nearest") if self.shrinks_first else values

    def warp(self, value: Pixels, warp: Warp, out: Pixels | None = None) -> Pixels:
        return warped(value, warp, "nearest", None if out is None else out[:, :, None])

    def to_transform(self, value: Pixels, call: Call) -> dict[str, Any]:
        return {
            "mask": np.array(value[:, :, 0], np.uint8 if 0 <= value.min() <= value.max() < 256 else None, order="C")
        }

    def from_transform(self, result: Mapping[str, Any], value: Pixels, call: Call) -> Pixels:
        mask = checked_pixels(result, "mask", call)
        if (blend := blended_value(value, mask)) is not None:
            raise TransformError(
                f"blended the classes of the mask into the value {blend:g}. Pass the mask as a mask, not as an "
                "image, and resample it with nearest interpolation."
            )
        return mask


def blended_value(before: Pixels, after: Pixels) -> float | None:
    """A value that shows that classes were interpolated, if there is one.

    A transform may renumber classes, or fill an area with a new one. A blend is a fraction, or else a new value
    between two old ones that forms only thin seams, while all old ones remain.
    """
    if after.dtype.kind == "f" and (fractions := after[np.abs(after - np.rint(after)) > 1e-3]).size:
        return float(fractions[0])
    old, new = _distinct(before), _distinct(after)
    if old <= new:
        for value in new - old:
            if min(old) < value < max(old) and not cv2.erode((after == value).astype(np.uint8), np.ones((3, 3))).any():
                return value
    return None


def _distinct(mask: Pixels) -> set[float]:
    """Looks only where the value changes, which is far quicker than sorting a whole mask."""
    flat = mask.ravel()
    return {flat[0].item(), *np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist()}


class Masks(Field):
    """`label_mode="segmentation"`."""

    holds_class_numbers = per_pixel = True
    pads_unasked = False

    def __init__(self, given: Given) -> None:
        self.class_names = None if given.class_names is None else list(given.class_names)
        self._ignored = given.options.ignore_class
        self.needs_weights = self._ignored is not None
        self._guesses_void = self._ignored is None and self.class_names is not None and len(self.class_names) <= 255
        self.spatial = MaskPixels(self._guesses_void, given.image is None or given.image.only_capped)
        names = given.columns.file_names(given.column)
        self._names = np.array(names, dtype=object)
        if lossy := [name for name in names if name[-5:].lower().endswith((".jpg", ".jpeg", ".jpe", ".jfif"))]:
            warn(
                f"{counted(len(lossy), 'mask')} in JPEG:{listing(lossy)}\nJPEG changes values near edges, which makes "
                "up classes that were never drawn. Save masks as PNG."
            )

    def take(self, rows: IntArray) -> Any:
        return self._names[rows].tolist()

    def identity(self) -> tuple[Any, ...]:
        return () if self._ignored is None else (int(self._ignored),)

    def ignored_pixels(self, y: Pixels) -> Pixels | None:
        if self._ignored is None and not self._guesses_void:
            return None
        return np.asarray(y == (_USUAL_VOID if self._ignored is None else self._ignored))

    def finish(self, y: Pixels, batch: Finishing) -> tuple[Any, Weights | None]:
        if self.class_names is not None and y.max() >= len(self.class_names):
            row = batch.rows[np.argmax(y.max(axis=(1, 2)))]
            raise InputError(
                f"row {row}: the mask {self._names[row]} holds the value {y.max()}, "
                f"but class_names has {len(self.class_names)} classes. {_ADVICE}"
            )
        if batch.weights is None or batch.of_classes is None:
            return y, batch.weights
        return y, batch.weights * batch.of_classes[y]
