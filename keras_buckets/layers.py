"""Keras layers that ignore the padding of a batch, and layers for packed patches.

Import this module before you load a saved model that holds one of them. They also take the usual arguments of a layer,
such as `name`.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_buckets.errors import InputError, one_of, whole_number
from keras_buckets.files import PathLike

__all__ = ["MaskedGlobalAveragePooling2D", "MaskedGlobalMaxPooling2D"]
__all__ += ["GridPositions", "SegmentAttentionMask", "SegmentPooling"]


class _MaskedPooling(keras.layers.Layer):
    """Called as `layer([features, mask])` or `layer(features, mask)`.

    The features are (batch, height, width, channels), at any stride of the mask, which is (batch, H, W) or
    (batch, H, W, 1). A cell of the features counts if any pixel of its share of the mask is set. With
    `data_format="channels_first"`, the channels of both come after the batch. The default is Keras's.
    """

    def __init__(self, *, keepdims: bool = False, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        one_of("data_format", data_format, ("channels_first", "channels_last", None))
        self.keepdims, self.data_format = keepdims, data_format or keras.config.image_data_format()
        self._channel_axis, self._axes = (1, (2, 3)) if self.data_format == "channels_first" else (3, (1, 2))

    def __call__(self, inputs: Any, mask: Any = None, **kwargs: Any) -> Any:
        pair = inputs if mask is None else [inputs, mask]
        if not isinstance(pair, list | tuple) or len(pair) != 2 or len(pair[0].shape) != 4:
            raise InputError(f"{type(self).__name__} takes [features, mask], the features with four axes.")
        return super().__call__(list(pair), **kwargs)

    def call(self, inputs: Any) -> Any:
        features, mask = inputs
        mask = ops.cast(ops.not_equal(ops.cast(mask, "float32"), 0), "int32")
        if len(mask.shape) == 3:
            mask = ops.expand_dims(mask, self._channel_axis)
        for axis in self._axes:
            mask = _any_in_cells(mask, ops.shape(features)[axis], axis)
        return self._pool(features, ops.greater(mask, 0))

    def _pool(self, features: Any, inside: Any) -> Any:
        raise NotImplementedError

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        shape = input_shape[0]
        if not self.keepdims:
            return shape[0], shape[self._channel_axis]
        return tuple(1 if axis in self._axes else side for axis, side in enumerate(shape))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "keepdims": self.keepdims, "data_format": self.data_format}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """A layer that was saved without a `data_format` had its channels last."""
        return super().from_config({"data_format": "channels_last", **config})


def _any_in_cells(mask: Any, cells: Any, axis: int) -> Any:
    """Sum `mask` over `cells` equal stretches of an axis. Prefix sums do that when the sizes are not yet known."""
    length = ops.shape(mask)[axis]
    sums = ops.cumsum(mask, axis=axis)
    sums = ops.concatenate([ops.zeros_like(ops.take(sums, [0], axis=axis)), sums], axis=axis)
    numbers = ops.arange(cells, dtype="int32")
    starts = numbers * length // cells
    ends = ops.maximum((numbers + 1) * length // cells, starts + 1)
    return ops.take(sums, ends, axis=axis) - ops.take(sums, starts, axis=axis)


@keras.saving.register_keras_serializable(package="keras_buckets")
class MaskedGlobalAveragePooling2D(_MaskedPooling):
    """Gives the mean of each channel over an image's own pixels. Call it as `layer([features, mask])`.

    Args:
        keepdims: Whether the height and width stay in the result, as axes of length 1.
        data_format: `"channels_last"` or `"channels_first"`. The default is `keras.config.image_data_format()`.
    """

    def _pool(self, features: Any, inside: Any) -> Any:
        wide = ops.cast(features, keras.backend.result_type(features.dtype, "float32"))  # Half precision overflows.
        total = ops.sum(ops.where(inside, wide, ops.zeros_like(wide)), axis=self._axes, keepdims=self.keepdims)
        count = ops.sum(ops.cast(inside, wide.dtype), axis=self._axes, keepdims=self.keepdims)
        return ops.cast(total / ops.maximum(count, 1), self.compute_dtype)


@keras.saving.register_keras_serializable(package="keras_buckets")
class MaskedGlobalMaxPooling2D(_MaskedPooling):
    """Gives the maximum of each channel over an image's own pixels. Call it as `layer([features, mask])`.

    Args:
        keepdims: Whether the height and width stay in the result, as axes of length 1.
        data_format: `"channels_last"` or `"channels_first"`. The default is `keras.config.image_data_format()`.
    """

    def _pool(self, features: Any, inside: Any) -> Any:
        lowest = ops.cast(float("-inf"), features.dtype)
        highest = ops.max(ops.where(inside, features, lowest), axis=self._axes, keepdims=self.keepdims)
        # Not `ops.any`, which on PyTorch reduces the wrong axes when given two.
        cells = ops.sum(ops.cast(inside, "int32"), axis=self._axes, keepdims=self.keepdims)
        return ops.where(ops.greater(cells, 0), highest, ops.zeros_like(highest))


@keras.saving.register_keras_serializable(package="keras_buckets")
class GridPositions(keras.layers.Layer):
    """Turns `x["positions"]` into `width` features for each token, which you add to those of its patch.

    The features are sines and cosines of the patch's row and column, so the layer has no weights and serves a grid of
    any size.
    """

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})  # Half precision cannot count far.
        self.width = whole_number("width", width)
        if width % 4:
            raise InputError(f"width must be a multiple of 4, for a sine and a cosine on each axis, not {width}.")

    def call(self, positions: Any) -> Any:
        frequencies = ops.convert_to_tensor(np.geomspace(1, 1e-3, self.width // 4, dtype=np.float32))
        rows, columns = (axis * frequencies for axis in ops.split(ops.cast(positions, "float32"), 2, axis=-1))
        waves = ops.concatenate([ops.sin(rows), ops.cos(rows), ops.sin(columns), ops.cos(columns)], axis=-1)
        return ops.cast(waves, self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return *input_shape[:-1], self.width

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "width": self.width}


@keras.saving.register_keras_serializable(package="keras_buckets")
class SegmentAttentionMask(keras.layers.Layer):
    """Turns `x["segments"]` into an `attention_mask` under which a token sees only its own image.

    Unused tokens see each other, so that every token has something to attend to.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})

    def call(self, segments: Any) -> Any:
        return ops.equal(ops.expand_dims(segments, -1), ops.expand_dims(segments, -2))


@keras.saving.register_keras_serializable(package="keras_buckets")
class SegmentPooling(keras.layers.Layer):
    """Gives the mean of each image's tokens. Call it as `layer([tokens, segments])`.

    The result has the shape (batch, images_per_row, features), and an empty slot holds zeros.

    Args:
        images_per_row: The number of slots in a row of the batches, which `summary().images_per_row` gives.
    """

    def __init__(self, images_per_row: int, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.images_per_row = whole_number("images_per_row", images_per_row)

    def call(self, inputs: Any) -> Any:
        tokens, segments = inputs
        dtype = keras.backend.result_type(tokens.dtype, "float32")  # Half precision overflows.
        numbers = ops.expand_dims(ops.arange(1, self.images_per_row + 1, dtype="int32"), -1)
        members = ops.cast(ops.equal(ops.expand_dims(ops.cast(segments, "int32"), -2), numbers), dtype)
        counts = ops.maximum(ops.sum(members, axis=-1, keepdims=True), 1)
        return ops.cast(ops.matmul(members, ops.cast(tokens, dtype)) / counts, self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return input_shape[0][0], self.images_per_row, input_shape[0][-1]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "images_per_row": self.images_per_row}


def load_model(path: PathLike) -> Any:
    try:
        return keras.saving.load_model(path, compile=False)
    except (ValueError, TypeError, OSError) as error:
        raise InputError(f"The model {path} cannot be loaded: {error}") from error
