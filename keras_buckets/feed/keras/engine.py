"""Mending or refusing the setups with several ranks in which Keras would go wrong without an error."""

import sys
from collections.abc import Sequence
from typing import Any

import keras

from keras_buckets.errors import InputError
from keras_buckets.feed import keras_internals
from keras_buckets.feed.arrange import Framework
from keras_buckets.feed.ranks import Engine, keras_engine


def refuse_what_keras_gets_wrong(engine: Engine, call: keras_internals.KerasCall) -> None:
    """Check the setup at the start of a `fit`, `evaluate` or `predict`."""
    if engine.ranks.world_size == 1:
        return
    if engine.name == "tensorflow":
        problem = "Keras's fit, evaluate and predict fail under MultiWorkerMirroredStrategy, whatever the data."
        raise InputError(f"{problem} Use a custom loop over seq.to_tf_dataset(); see docs/many-machines.md.")
    on_torch = engine.name == "torch" and call.model is not None
    if on_torch and not keras_internals.synchronises_torch_ranks(call.model, training=call.kind == "fit"):
        problem = f"Keras {keras.__version__} does not join PyTorch's ranks, so each would train or score on its own."
        raise InputError(f"{problem} Upgrade to Keras 3.16, or use DistributedDataParallel with BucketLoader.")
    # Before 3.16, `fit` permutes the batches with a global generator.
    if call.adapter.shuffle and tuple(int(part) for part in keras.__version__.split(".")[:2]) < (3, 16):
        problem = "This Keras shuffles batches differently on each rank, which would mix shapes within a step."
        raise InputError(f"{problem} Pass shuffle=False to fit; the sequence does its own shuffling.")
    if getattr(keras.distribution.distribution(), "auto_shard_dataset", False):
        problem = "Keras would shard these batches a second time, and mix shapes within a step."
        raise InputError(f"{problem} Use keras.distribution.DataParallel(auto_shard_dataset=False).")


def keep_torch_ranks_together(model: Any, batch_norm_layers: Sequence[Any], steps_done: int) -> None:
    """After a step, average the ranks' moving statistics, which Keras leaves apart, and check their weights."""
    if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
        return
    torch = sys.modules["torch"]
    with torch.no_grad():
        if statistics := [each.value for layer in batch_norm_layers for each in layer.non_trainable_weights]:
            torch.distributed.all_reduce(joined := torch.cat(statistics))
            for each, total in zip(statistics, joined.split([len(each) for each in statistics]), strict=True):
                each.copy_(total / torch.distributed.get_world_size())
        if steps_done.bit_count() == 1 and model.trainable_weights:  # Ranks that drift apart do so early.
            sums = torch.stack([each.value.float().sum() for each in model.trainable_weights])
            torch.distributed.all_reduce(highest := sums.clone(), torch.distributed.ReduceOp.MAX)
            torch.distributed.all_reduce(lowest := sums.clone(), torch.distributed.ReduceOp.MIN)
            if ((highest - lowest) > 1e-6 * highest.abs()).any():
                way_out = "A train_step of your own must call self.ddp_model in place of self, and needs Keras 3.16."
                raise InputError(f"The ranks' weights differ, so each has a model of its own. {way_out}")


class Keras(Framework):
    """Keras as it is set up now. Its defaults compile for each shape on JAX, and on TensorFlow with a GPU."""

    def __init__(self) -> None:
        backend, self.data_format = keras.backend.backend(), keras.config.image_data_format()
        gpus = backend == "tensorflow" and sys.modules["tensorflow"].config.list_physical_devices("GPU")
        self.compiles_each_shape = backend == "jax" or bool(gpus)

    def engine(self) -> Engine:
        return keras_engine()
