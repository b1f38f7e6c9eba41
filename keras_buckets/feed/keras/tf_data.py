"""A sequence as a `tf.data.Dataset`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf


def to_dataset(sequence: Any) -> Any:
    """See `EpochSequence.to_tf_dataset`."""
    lengths = np.unique(sequence._plan.batch_length).tolist()

    def spec(*arrays: Any) -> Any:
        sides = [axis[0] if len(set(axis)) == 1 else None for axis in zip(*map(np.shape, arrays), strict=True)]
        return tf.TensorSpec(
            [sides[0] if len(lengths) == 1 else None, *sides[1:]], tf.as_dtype(np.asarray(arrays[0]).dtype)
        )

    # Batches 0 and 1 differ on every image axis that varies.
    signature = tf.nest.map_structure(spec, *sequence._peek(range(min(len(sequence), 2))))

    def batches() -> Iterator[Any]:
        sequence.on_epoch_end()  # If the last pass was whole: tf.data need not run a generator to its end.
        yield from sequence

    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature).with_options(options)
    return dataset if sequence._resume_at else dataset.apply(tf.data.experimental.assert_cardinality(len(sequence)))
