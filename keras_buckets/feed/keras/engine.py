"""Refusing the setups with several ranks in which Keras would go wrong without an error."""

from typing import Any

import keras

from keras_buckets.errors import InputError
from keras_buckets.feed.ranks import Engine


def refuse_what_keras_gets_wrong(engine: Engine, adapter: Any) -> None:
    """Check the setup at the start of a `fit`, `evaluate` or `predict` that reads through `adapter`."""
    if engine.ranks.world_size == 1:
        return
    if engine.name == "tensorflow":
        raise InputError(
            "Keras's fit, evaluate and predict fail under MultiWorkerMirroredStrategy, whatever the data. "
            "Use a custom loop over seq.to_tf_dataset(); see docs/many-machines.md."
        )
    # Before 3.16, `fit` permutes the batches with a global generator.
    if adapter.shuffle and tuple(int(part) for part in keras.__version__.split(".")[:2]) < (3, 16):
        raise InputError(
            "This version of Keras shuffles batches differently on each rank, which would mix shapes within a step. "
            "Pass shuffle=False to fit; the sequence does its own shuffling."
        )
    if getattr(keras.distribution.distribution(), "auto_shard_dataset", False):
        raise InputError(
            "Keras would shard these batches a second time, and mix shapes within a step. Change the line that "
            "makes the distribution to: keras.distribution.DataParallel(auto_shard_dataset=False)"
        )


def compiles_each_shape() -> bool:
    """Whether Keras's defaults compile a program for each shape: always on JAX, and on TensorFlow with a GPU."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return bool(tf.config.list_physical_devices("GPU"))
    return bool(keras.backend.backend() == "jax")
