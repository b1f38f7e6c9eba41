"""A custom loop under MultiWorkerMirroredStrategy, where Keras's `fit` fails. Run it on each worker:

TF_CONFIG='{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}' \\
    python tf_multi_worker.py index.pkl
"""

import job
import keras
import tensorflow as tf

options = job.arguments(__doc__).parse_args()
strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():  # The sequence finds its rank from the strategy in scope.
    seq = job.make_sequence(options)
    model = job.make_model(len(seq.class_names))
    model.optimizer.build(model.trainable_variables)

devices = len(strategy.extended.worker_devices)
dataset = seq.to_tf_dataset()
if devices > 1:  # Each device takes its part of this worker's batch.
    dataset = dataset.flat_map(
        lambda *batch: tf.data.Dataset.from_tensor_slices(batch).batch(tf.shape(batch[0], tf.int64)[0] // devices)
    )
batches = strategy.distribute_datasets_from_function(lambda _: dataset)


def replica_step(images: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        losses = keras.losses.sparse_categorical_crossentropy(labels, model(images, training=True))
        loss = tf.reduce_mean(losses * weights) / strategy.num_replicas_in_sync
    model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


@tf.function(input_signature=[batches.element_spec])
def step(batch: tuple[tf.Tensor, ...]) -> tf.Tensor:
    return strategy.reduce("sum", strategy.run(replica_step, batch), axis=None)


for epoch in range(options.epochs):
    seq.set_epoch(epoch)
    losses = [float(step(batch)) for batch in batches]
    print(f"epoch {epoch + 1}: mean loss of a step {sum(losses) / len(losses):.4f}")
if strategy.cluster_resolver.task_id == 0:
    model.save_weights(options.out)
