"""Asking the running framework for this process's rank. No framework is started here."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_buckets.errors import InputError
from keras_buckets.options import ProcessOptions
from keras_buckets.plan.base import ALONE, Ranks


@dataclass(frozen=True)
class Engine:
    """What runs the training. `gather` collects a few integers from every process, if there are several."""

    ranks: Ranks = ALONE
    name: str = ""
    gather: Callable[[Any], Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.ranks, self.name)

    def overridden(self, options: ProcessOptions) -> "Engine":
        rank, world_size = options.rank, options.world_size
        if rank is None or world_size is None:
            return self
        gather = self.gather if world_size == self.ranks.world_size else None
        return Engine(Ranks(rank, world_size, self.ranks.devices), self.name, gather)

    def alone(self) -> "Engine":
        return Engine(Ranks(devices=self.ranks.devices), self.name)

    def check_agreement(self, fingerprint: str, epoch: int) -> None:
        """Fail on every rank if any two would plan differently. Every rank has to call this."""
        if self.gather is None or self.ranks.world_size == 1:
            return
        own = np.array([self.ranks.rank, epoch, *np.frombuffer(bytes.fromhex(fingerprint), np.int32)], np.int32)
        everyone = np.asarray(self.gather(own)).reshape(-1, len(own))
        odd = sorted(set(everyone[(everyone[:, 1:] != everyone[0, 1:]).any(axis=1), 0].tolist()))
        if odd:
            problem = f"Ranks {odd} differ from rank {everyone[0, 0]} in their table, seed, options or epoch."
            raise InputError(f"{problem} Give every rank the whole table and the same arguments.")
        if len(set(everyone[:, 0].tolist())) != self.ranks.world_size:
            raise InputError("Two processes were given the same rank. Leave out rank and world_size.")


def torch_engine() -> Engine:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return Engine()

    def gather(values: Any) -> Any:
        everyone, cuda = [None] * distributed.get_world_size(), sys.modules["torch"].cuda
        # NCCL hangs if two ranks are on one GPU, which is the first unless a program has chosen or used one.
        if "nccl" in distributed.get_backend() and not (cuda.current_device() or cuda.memory_allocated(0)):
            cuda.set_device(int(os.environ.get("LOCAL_RANK", distributed.get_rank())) % cuda.device_count())
        distributed.all_gather_object(everyone, values)
        return everyone

    return Engine(Ranks(distributed.get_rank(), distributed.get_world_size()), "torch", gather)


def jax_engine() -> Engine:
    jax = sys.modules.get("jax")
    if jax is None or not jax.distributed.is_initialized():
        return Engine()
    from jax.experimental import multihost_utils

    return Engine(Ranks(jax.process_index(), jax.process_count()), "jax", multihost_utils.process_allgather)


def running_engine() -> Engine:
    """Ask whichever framework is loaded and runs in several processes."""
    return next((engine for find in (keras_engine, torch_engine, jax_engine) if (engine := find()).name), Engine())


def keras_engine(strategy: Any = None) -> Engine:
    keras = sys.modules.get("keras")
    backend = None if keras is None else keras.backend.backend()
    distribution = None if keras is None else keras.distribution.distribution()
    if backend == "torch":
        engine = torch_engine()
        # The processes of one replica need the same rows.
        if engine.name and distribution is not None and hasattr(distribution, "data_shard_id"):
            return replace(engine, ranks=Ranks(distribution.data_shard_id, distribution.num_data_shards))
        return engine
    if backend == "tensorflow":
        return _strategy_engine(strategy or sys.modules["tensorflow"].distribute.get_strategy())
    if backend != "jax" or distribution is None:
        return Engine()
    from jax.experimental import multihost_utils

    jax, mesh = sys.modules["jax"], distribution.device_mesh
    batch_axis = getattr(distribution, "batch_dim_name", None) or mesh.axis_names[0]
    replicas = mesh.shape[list(mesh.axis_names).index(batch_axis)]
    if replicas % jax.process_count():
        raise InputError("The mesh's batch axis must span all processes. Otherwise, shard with your own loop.")
    devices = replicas // jax.process_count()
    return Engine(Ranks(jax.process_index(), jax.process_count(), devices), "jax", multihost_utils.process_allgather)


def _strategy_engine(strategy: Any) -> Engine:
    if strategy.num_replicas_in_sync == 1:
        return Engine()
    tf, devices = sys.modules["tensorflow"], len(strategy.extended.worker_devices)
    if devices == strategy.num_replicas_in_sync:
        return Engine(Ranks(devices=devices), "mirrored")
    resolver = strategy.cluster_resolver
    rank = resolver.task_id + (resolver.task_type == "worker" and "chief" in resolver.cluster_spec().jobs)

    def gather(values: Any) -> Any:
        return strategy.gather(strategy.experimental_distribute_values_from_function(lambda _: tf.constant(values)), 0)

    return Engine(Ranks(rank, strategy.num_replicas_in_sync // devices, devices), "tensorflow", gather)
