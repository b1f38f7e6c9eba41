"""Which rank this process is, by the word of the engine that is running. No framework is started here."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from keras_buckets.errors import InputError
from keras_buckets.feed import habits


@dataclass(frozen=True)
class Engine:
    """This process's share of each step. `gather` collects a few integers from every rank."""

    rank: int = 0
    world_size: int = 1
    devices: int = 1
    name: str = field(default="", compare=False)
    gather: Callable[[Any], Any] | None = field(default=None, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.rank, self.world_size, self.devices, self.name)

    def overridden(self, rank: int | None, world_size: int | None) -> "Engine":
        """With the user's word in place of the engine's."""
        if (rank is None) != (world_size is None):
            raise InputError("Give both rank and world_size, or neither to have them found from the running engine.")
        if rank is None or world_size is None:
            return self
        return replace(
            self,
            rank=rank,
            world_size=world_size,
            gather=self.gather if world_size == self.world_size else None,
        )

    def check_agreement(self, fingerprint: str, epoch: int) -> None:
        """Fail on every rank if any two would plan differently. Every rank has to call this."""
        if self.gather is None or self.world_size == 1:
            return
        own = np.array([self.rank, epoch, *np.frombuffer(bytes.fromhex(fingerprint), np.int32)], np.int32)
        everyone = np.asarray(self.gather(own)).reshape(-1, len(own))
        odd = sorted(set(everyone[(everyone[:, 1:] != everyone[0, 1:]).any(axis=1), 0].tolist()))
        if odd:
            raise InputError(
                f"Ranks {odd} differ from rank {everyone[0, 0]} in their table, seed, options or epoch. Give every "
                "rank the whole table and the same arguments; the sequence does the sharding."
            )
        if len(set(everyone[:, 0].tolist())) != self.world_size:
            raise InputError("Two processes were given the same rank. Leave out rank and world_size.")


def torch_engine() -> Engine:
    """From `torch.distributed`, if it is initialised."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return Engine()

    def gather(values: Any) -> Any:
        everyone = [None] * distributed.get_world_size()
        distributed.all_gather_object(everyone, values)
        return everyone

    return Engine(distributed.get_rank(), distributed.get_world_size(), 1, "torch", gather)


def keras_engine(strategy: Any = None) -> Engine:
    """From the backend that Keras runs on, if Keras is loaded."""
    keras = sys.modules.get("keras")
    backend = None if keras is None else keras.backend.backend()
    if backend == "torch":
        return torch_engine()
    if backend == "tensorflow":
        return _strategy_engine(strategy or sys.modules["tensorflow"].distribute.get_strategy())
    distribution = None if keras is None else keras.distribution.distribution()
    if backend != "jax" or distribution is None:
        return Engine()
    from jax.experimental import multihost_utils

    jax, mesh = sys.modules["jax"], distribution.device_mesh
    replicas = mesh.shape[
        list(mesh.axis_names).index(getattr(distribution, "batch_dim_name", None) or mesh.axis_names[0])
    ]
    if replicas % jax.process_count():
        raise InputError("The mesh's batch axis must span all processes. Otherwise, shard with your own loop.")
    devices = replicas // jax.process_count()
    return Engine(jax.process_index(), jax.process_count(), devices, "jax", multihost_utils.process_allgather)


def _strategy_engine(strategy: Any) -> Engine:
    if strategy.num_replicas_in_sync == 1:
        return Engine()
    tf, devices = sys.modules["tensorflow"], len(strategy.extended.worker_devices)
    if devices == strategy.num_replicas_in_sync:
        return Engine(devices=devices)
    resolver = strategy.cluster_resolver
    rank = resolver.task_id + (resolver.task_type == "worker" and "chief" in resolver.cluster_spec().jobs)

    def gather(values: Any) -> Any:
        return strategy.gather(strategy.experimental_distribute_values_from_function(lambda _: tf.constant(values)), 0)

    return Engine(rank, strategy.num_replicas_in_sync // devices, devices, "tensorflow", gather)


def refuse_what_keras_gets_wrong(engine: Engine) -> None:
    """For the start of `fit`, `evaluate` or `predict`."""
    if engine.world_size == 1:
        return
    if engine.name == "tensorflow":
        raise InputError(
            "Keras's fit, evaluate and predict fail under MultiWorkerMirroredStrategy, whatever the data. "
            "Use a custom loop over seq.to_tf_dataset(); see docs/many-machines.md."
        )
    if habits.shuffles_differently_on_each_rank():
        raise InputError(
            "This version of Keras shuffles batches differently on each rank, which would mix shapes within a step. "
            "Pass shuffle=False to fit; the sequence does its own shuffling."
        )
    if getattr(sys.modules["keras"].distribution.distribution(), "auto_shard_dataset", False):
        raise InputError(
            "Keras would shard these batches a second time, and mix shapes within a step. Change the line that "
            "makes the distribution to: keras.distribution.DataParallel(auto_shard_dataset=False)"
        )


def compiles_each_shape() -> bool:
    """Whether Keras's defaults compile a program for each shape: always on JAX, and on TensorFlow with a GPU."""
    backend = sys.modules["keras"].backend.backend()
    return bool(
        backend == "jax" or (backend == "tensorflow" and sys.modules["tensorflow"].config.list_physical_devices("GPU"))
    )
