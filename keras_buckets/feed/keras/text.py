"""Text in a batch. Keras takes it only as TensorFlow's string tensors."""

from typing import Any

import keras

from keras_buckets.errors import InputError
from keras_buckets.load.items.arrays import named_arrays
from keras_buckets.nested import is_text, mapped


def with_text_as_tensors(batch: Any) -> Any:
    """The batch as Keras takes it. Text that it cannot take is an error that names the array."""
    on_tensorflow, found = keras.backend.backend() == "tensorflow", False
    for part, data in zip(("x", "y"), batch if isinstance(batch, tuple) else (batch,), strict=False):
        for name, array in named_arrays(data, part):
            usable, found = on_tensorflow and part == "x", found or is_text(array)
            if is_text(array) and not (usable and all(isinstance(cell, str | bytes) for cell in array.flat)):
                raise InputError(
                    f"{name} holds text or other objects, such as {array.flat[0]!r}. Keras takes text only as an "
                    "input, and only on TensorFlow. Convert it to numbers, for example with pd.factorize."
                )
    if not found:
        return batch
    import tensorflow as tf

    return mapped(lambda array: tf.constant(array.tolist()) if is_text(array) else array, batch)
