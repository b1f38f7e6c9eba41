"""Fields with a value for each pixel: the image, and pictures that go with it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from keras_buckets.arrays import Array, IntArray, Size, with_channels
from keras_buckets.errors import InputError
from keras_buckets.fields.base import BatchContext, FieldSpec, TransformCall, TransformError, Weights, WorkerField
from keras_buckets.fields.layout import ArraySpec
from keras_buckets.fields.restoring import Outputs, Restorer
from keras_buckets.options import OF_EACH_PICTURE, Options
from keras_buckets.pixels.geometry import PixelForm, warped
from keras_buckets.pixels.image_ref import ImageRef
from keras_buckets.pixels.survey import options_for
from keras_buckets.plan.warp import Warp
from keras_buckets.store.reader import ImageReader


class Raster(WorkerField):
    """Its value is (height, width, channels), and is `factor` times as high and wide as the image.

    Attributes:
        is_picture: Whether it holds shades, which can be blended and rescaled.
        no_value: What marks a pixel that has no value, if anything does.
    """

    form: PixelForm
    no_value: float | None = None
    factor, is_picture, per_pixel, pads_unasked = 1, False, True, False

    def __init__(self, spec: FieldSpec, options: Options) -> None:
        super().__init__(spec, options)
        self.keywords, self.planar = (self.name,), options.batch.channels_first and options.plan.patch_size is None

    def specs(self, canvas: Size) -> dict[str, ArraySpec]:
        shape = canvas[0] * self.factor, canvas[1] * self.factor, self.form.channels
        return {"pixels": ArraySpec(shape, self.form.dtype if self.form.rescale is None else "float32", self.planar)}

    def warp(self, value: Any, warp: Warp) -> Any:
        return warped(value, warp.scaled(self.factor), self.form._replace(padding=0, rescale=None))

    def write(self, value: Any, warp: Warp, out: Mapping[str, Array]) -> None:
        warped(value, warp if self.factor == 1 else warp.scaled(self.factor), self.form, out["pixels"])

    def to_transform(self, value: Any, call: TransformCall) -> dict[str, Any]:
        return {self.keywords[0]: np.require(value, requirements=["C", "W"])}

    def from_transform(self, result: Mapping[str, Any], value: Any, call: TransformCall) -> Any:
        (keyword,) = self.keywords
        if np.ndim(result.get(keyword, 0)) not in (2, 3):
            raise TransformError(f"must return a dict with an array under {keyword!r}, as albumentations does.")
        pixels = with_channels(np.asarray(result[keyword]))
        if pixels.shape[:2] != call.after:
            raise TransformError(
                f"turned (height, width) {call.before} into {pixels.shape[:2]} for the {keyword}, but the batch was "
                f"planned for {call.after}. A transform must keep each image's size, or give all images one size, "
                "declared as output_size=(height, width). To size images, use max_side, min_side, height, area or crop."
            )
        return pixels

    def finish(self, values: Any, batch: BatchContext) -> tuple[Any, Weights | None]:
        return values["pixels"], self.pixel_weights(batch)

    def pixel_weights(self, batch: BatchContext, ignored: Array | None = None) -> Weights | None:
        """A loss is the mean over the canvas. So a padded image's own pixels weigh more, as if it had no padding."""
        if batch.weights is None or batch.inside is None or self.is_input:
            return None
        inside = batch.inside if self.factor == 1 else batch.inside.repeat(self.factor, 1).repeat(self.factor, 2)
        of_rows = batch.weights.values * inside[0].size / np.maximum(np.count_nonzero(inside, axis=(1, 2)), 1)
        values, real = of_rows.astype(np.float32)[:, None, None] * inside, batch.weights.real[:, None, None] & inside
        return Weights(values, real) if ignored is None else Weights(values * ~ignored, real, ignored & real)

    def restore(self, outputs: Outputs, restorer: Restorer) -> Outputs:
        return restorer.unmatched(outputs, channels=False)


class Image(Raster):
    """The image itself. With a batch transform, rescaling has to wait until after that."""

    is_picture = True

    def __init__(self, spec: FieldSpec, options: Options) -> None:
        super().__init__(spec, options)
        own = {name: value for name, value in self.settled.items() if name in OF_EACH_PICTURE}
        self.pixels = pixels = options_for(replace(options.pixels, **own)) if own else options.pixels
        rescale = options.sample.rescale if options.batch.batch_transform is None else None
        has_alpha = pixels.color_mode == "rgba"
        self.form = PixelForm(pixels.channels, pixels.dtype, pixels.filter, has_alpha, options.sample.padding, rescale)
        kind, pad_value = np.dtype(pixels.dtype), options.sample.pad_value
        limits = np.finfo(kind) if kind.kind == "f" else np.iinfo(kind)
        if options.sample.pads_in_file_units:
            scaled = isinstance(pad_value, float) and 0 < pad_value <= 1 and options.sample.transform is not None
            if not float(limits.min) <= pad_value <= float(limits.max) or (scaled and kind.kind != "f"):
                problem = f"pad_value is in the files' units, {limits.min} to {limits.max}, before any transform"
                raise InputError(f"{problem} or rescale. It cannot be {pad_value}.")

    def take(self, rows: IntArray) -> Any:
        return [None] * len(rows)

    def read(self, cell: Any, ref: ImageRef, reader: ImageReader, /) -> Any:
        return reader.image(ref)
