"""A sequence as a `tf.data.Dataset`."""

from typing import Any

import numpy as np
import tensorflow as tf


def to_dataset(sequence: Any, samples: list[Any], *, one_length: bool, whole: bool) -> Any:
    """Build the dataset for `EpochSequence.to_tf_dataset`.

    The `samples` are batches that differ on every axis that can vary, except the first axis. `one_length` says whether
    that axis is the same in all batches. `whole` says that the first pass starts at the beginning of an epoch.
    """

    def spec(*arrays: Any) -> Any:
        if arrays[0] is None:  # A batch may have weights and no targets.
            return tf.NoneTensorSpec()
        sides = [axis[0] if len(set(axis)) == 1 else None for axis in zip(*map(np.shape, arrays), strict=True)]
        return tf.TensorSpec([sides[0] if one_length else None, *sides[1:]], tf.as_dtype(np.asarray(arrays[0]).dtype))

    signature = tf.nest.map_structure(spec, *samples)

    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    dataset = tf.data.Dataset.from_generator(sequence.__iter__, output_signature=signature).with_options(options)
    return dataset.apply(tf.data.experimental.assert_cardinality(len(sequence))) if whole else dataset
