"""Segmentation: a class number for each pixel, read from an image file."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_buckets import files
from keras_buckets.errors import ImageError, InputError
from keras_buckets.index.numbering import IntArray
from keras_buckets.load.fields.base import Field, Weights
from keras_buckets.load.fields.image import checked_pixels
from keras_buckets.load.image_ref import ImageRef
from keras_buckets.load.layout import ArraySpec
from keras_buckets.load.pixels.arrays import Pixels
from keras_buckets.load.pixels.geometry import warped
from keras_buckets.load.pixels.reader import Reader
from keras_buckets.load.pixels.resize import resize
from keras_buckets.plan.warp import Size, Warp

if TYPE_CHECKING:
    from keras_buckets.load.fields.columns import Columns


class MaskPixels:
    """See `Spatial`. Between the steps, a mask has a channel axis of length one."""

    keyword, batch_keyword = "mask", "segmentation_masks"

    def spec(self, canvas: Size) -> ArraySpec:
        return ArraySpec(canvas, "int32")

    def read(self, cell: Any, ref: ImageRef, reader: Reader) -> Pixels:
        try:
            (height, width), values = reader.decoder.stored_values(cell, (ref.height, ref.width))
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Decoders raise many kinds.
            raise ImageError(
                f"{ref}: its mask {cell} cannot be read: {files.reason(error)}. "
                "Relative names of masks resolve against directory=, or else the index's folder."
            ) from error
        if values is None:
            raise ImageError(
                f"{ref} is {ref.width}x{ref.height}, but its mask {cell} is {width}x{height}. "
                "A mask must have its image's size as displayed."
            )
        if values.shape[2] > 2 and (values[:, :, 1:3] != values[:, :, :1]).any():
            raise ImageError(f"{ref}: its mask {cell} is in colour. Save class numbers, as grey or palette.")
        return resize(values[:, :, :1], (ref.out_height, ref.out_width), "nearest")

    def warp(self, value: Pixels, warp: Warp, out: Pixels | None = None) -> Pixels:
        return warped(value, warp, "nearest", None if out is None else out[:, :, None])

    def to_transform(self, value: Pixels) -> Any:
        return np.ascontiguousarray(value[:, :, 0], np.uint8 if 0 <= value.min() <= value.max() < 256 else None)

    def from_transform(self, result: Any, size: Size | None) -> Pixels:
        return checked_pixels(result, size)


class Masks(Field):
    """`label_mode="segmentation"`."""

    holds_class_numbers = per_pixel = True

    def __init__(self, columns: "Columns", column: Any, class_names: Sequence[Any] | None) -> None:
        self.spatial = MaskPixels()
        self.class_names = None if class_names is None else list(class_names)
        self._names = np.array(columns.file_names(column), dtype=object)

    def take(self, rows: IntArray) -> Any:
        return self._names[rows].tolist()

    def check(self, y: Pixels, rows: IntArray) -> None:
        if self.class_names is not None and y.max() >= len(self.class_names):
            row = rows[np.argmax(y.max(axis=(1, 2)))]
            raise InputError(
                f"row {row}: the mask {self._names[row]} holds the value {y.max()}, "
                f"but class_names has {len(self.class_names)} classes. Masks hold class numbers, from 0."
            )

    def weights(self, y: Pixels, of_rows: Weights, inside: Pixels | None, of_classes: Weights | None) -> Weights:
        weights: Weights = of_rows[:, None, None] * np.asarray(inside)
        return weights if of_classes is None else weights * of_classes[y]
