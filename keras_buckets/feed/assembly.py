"""From loaded pixels to the tuple that Keras takes: masks, labels, weights and the batch transform."""

from typing import Any

import numpy as np

from keras_buckets.checks import one_of
from keras_buckets.errors import InputError
from keras_buckets.feed.options import Options
from keras_buckets.index.numbering import IntArray
from keras_buckets.index.targets import Targets
from keras_buckets.load.pixels.geometry import centred
from keras_buckets.load.spec import Pixels
from keras_buckets.load.transforms import BatchTransform
from keras_buckets.plan.buckets import Plan


class Assembly:
    """Every batch gets the same structure: if any can need weights, all carry them."""

    def __init__(self, options: Options, targets: Targets, plan: Plan, mask_names: list[str] | None) -> None:
        one_of("return_mask", options["return_mask"], (True, False))
        self._options, self._targets, self._plan, self._mask_names = options, targets, plan, mask_names
        self._transform = None if options["batch_transform"] is None else BatchTransform(options["batch_transform"])
        padded_masks = mask_names is not None and not plan.exact and options["shape_mode"] == "pad"
        asked = options["weight_col"] is not None or options["class_weight"] is not None
        self._weighted = plan.may_fill or options["on_error"] == "skip" or padded_masks or asked

    def __call__(
        self, images: Pixels, masks: Pixels | None, rows: IntArray, real: Pixels | None, place: tuple[int, ...]
    ) -> Any:
        """`rows` are those shown, `real` marks those that count (`None` for all), and `place` seeds the transform."""
        options, targets = self._options, self._targets
        inside = None
        if options["return_mask"] or (masks is not None and self._weighted):
            inside = np.zeros(images.shape[:3], bool)
            for mask, row in zip(inside, rows.tolist(), strict=True):
                mask[self.region(row, mask.shape)] = True
        if self._transform is not None:
            images, masks = self._transform(images, masks, options["seed"], place, keep_shape=inside is not None)
            if options["rescale"] is not None:
                images = np.multiply(images, np.float32(options["rescale"]), dtype=np.float32)
        x = (images, inside[..., None]) if options["return_mask"] and inside is not None else images
        y = targets.take(rows) if masks is None else self._checked(masks, rows)
        if y is None:
            return (x,) if options["return_mask"] else x
        if not self._weighted:
            return x, y
        weights = self._plan.weights(len(rows), real)
        if targets.weights is not None:
            weights *= targets.weights[rows]
        if masks is not None and inside is not None:
            weights = weights[:, None, None] * inside
            if targets.class_weights is not None:
                weights *= targets.class_weights[masks]
        return x, y, dict.fromkeys(y, weights) if isinstance(y, dict) else weights

    def region(self, row: int, shape: tuple[int, ...]) -> tuple[slice, slice]:
        """The part of a batch's shape that a row's own pixels cover."""
        resized = self._options["shape_mode"] == "resize"
        return centred(shape if resized else self._plan.sizes[self._plan.size_ids[row]].tolist(), shape)

    def _checked(self, masks: Pixels, rows: IntArray) -> Pixels:
        classes = self._targets.class_names
        if classes is not None and self._mask_names is not None and masks.max() >= len(classes):
            row = rows[np.argmax(masks.max(axis=(1, 2)))]
            raise InputError(
                f"row {row}: the mask {self._mask_names[row]} holds the value {masks.max()}, "
                f"but class_names has {len(classes)} classes. Masks hold class numbers, from 0."
            )
        return masks
