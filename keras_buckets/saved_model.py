"""Opening a saved model for the commands."""

from typing import Any

import keras

import keras_buckets.layers  # noqa: F401  (it registers the layers that a model may hold)
from keras_buckets.errors import InputError
from keras_buckets.files import PathLike


def load_model(path: PathLike) -> Any:
    """The model in a `.keras` file, which may hold this package's layers."""
    try:
        return keras.saving.load_model(path, compile=False)
    except (ValueError, TypeError, OSError) as error:
        raise InputError(f"The model {path} cannot be loaded: {error}") from error
