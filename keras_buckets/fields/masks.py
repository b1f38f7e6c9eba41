"""Segmentation: a class number for each pixel, read from an image file."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from keras_buckets.arrays import Array
from keras_buckets.checks import whole_number
from keras_buckets.errors import ImageError, InputError
from keras_buckets.fields.base import BatchContext, FieldSpec, TransformCall, TransformError, Weights
from keras_buckets.fields.companions import Companion, OpenedFile
from keras_buckets.fields.raster import PixelForm
from keras_buckets.options import Options
from keras_buckets.pixels.image_ref import ImageRef
from keras_buckets.store.reader import ImageReader

_USUAL_VOID = 255
_ADVICE = "Masks hold class numbers, from 0. If 255 marks pixels that have no class, pass ignore_class=255."


class Mask(Companion):
    """`"segmentation"`. Until it is finished, a mask has a channel axis of length one."""

    form, noun, own_options, holds_class_numbers = PixelForm(1, "int32"), "mask", ("ignore_class",), True

    def __init__(self, spec: FieldSpec, options: Options) -> None:
        super().__init__(spec, options)
        self.ignored = self.own("ignore_class")
        if self.ignored is not None:
            self.ignored = whole_number("ignore_class", self.ignored, minimum=-(2**31), maximum=2**31 - 1)
        self.needs_weights = self.ignored is not None and not self.is_input

    def read(self, cell: Any, ref: ImageRef, reader: ImageReader) -> Any:
        with self.opened(cell, ref, reader) as file:
            return _classes_in(file)

    def to_transform(self, value: Any, call: TransformCall) -> dict[str, Any]:
        small = 0 <= value.min() <= value.max() < 256
        return {self.keywords[0]: np.array(value[:, :, 0], np.uint8 if small else np.int32, order="C")}

    def from_transform(self, result: Mapping[str, Any], value: Any, call: TransformCall) -> Any:
        mask = super().from_transform(result, value, call)
        if (blend := _blended_value(value, mask)) is not None:
            raise TransformError(
                f"blended the classes of the mask into the value {blend:g}. Pass the mask as a mask, not as an "
                "image, and resample it with nearest interpolation."
            )
        return mask

    def finish(self, values: Any, batch: BatchContext) -> tuple[Any, Weights | None]:
        y = values["pixels"].squeeze(1 if self.planar else 3)
        ignored = y == self.ignored if self.needs_weights else None
        y, weights = y if ignored is None else y * ~ignored, self.pixel_weights(batch, ignored)
        if self.class_names is not None and y.max() >= len(self.class_names):
            row = batch.rows[np.argmax(y.max(axis=(1, 2)))]
            raise InputError(
                f"row {row}: the mask {self.cells[row]} holds the value {y.max()}, "
                f"but class_names has {len(self.class_names)} classes. {_ADVICE}"
            )
        if weights is not None and self.class_weights is not None:
            weights = weights._replace(values=weights.values * self.class_weights[y])
        return y, weights


def _classes_in(file: OpenedFile) -> Array:
    values = file.values()
    if values.dtype.kind == "f" and (values % 1).any():
        raise ImageError("it holds fractions, which are no class numbers")
    if values.shape[2] > 2 and (values[:, :, 1:3] != values[:, :, :1]).any():
        raise ImageError("it is in colour. Save class numbers, as grey or palette")
    return values[:, :, :1].astype(np.uint8 if values.dtype in (np.uint8, np.bool_) else np.int32)


def _blended_value(before: Array, after: Array) -> float | None:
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


def _distinct(mask: Array) -> set[float]:
    """Looks only where the value changes, which is far quicker than sorting a whole mask."""
    flat = mask.ravel()
    return {flat[0].item(), *np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist()}
