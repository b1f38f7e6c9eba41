"""The last steps from a batch's images to `x`, which training and serving share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_buckets.fields.options import IMAGE_KEY, MASK_KEY
from keras_buckets.load.batch_transform import Parts
from keras_buckets.options import BatchOptions
from keras_buckets.pixels.arrays import Pixels


def rescaled(parts: Parts, rescale: float | None) -> Parts:
    """Workers rescale, unless a batch transform has to come first. Paired images have a channel axis."""
    if rescale is None:
        return parts
    factor = np.float32(rescale)
    if parts.dense is not None and parts.dense.ndim == 4:
        parts = parts._replace(dense=np.multiply(parts.dense, factor, dtype=np.float32))
    return parts._replace(images=np.multiply(parts.images, factor, dtype=np.float32))


def model_inputs(parts: Parts, columns: Mapping[str, Pixels], options: BatchOptions) -> Any:
    """The images; with `return_mask` a pair; with further `columns` a dict."""
    x = {IMAGE_KEY: parts.images}
    if options.return_mask and parts.inside is not None:
        x[MASK_KEY] = np.expand_dims(parts.inside, 1 if options.channels_first else -1)
    if columns:
        return {**x, **columns}
    return tuple(x.values()) if options.return_mask else parts.images
