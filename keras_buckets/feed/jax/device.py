"""Putting the batches of any loader on JAX's devices."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_buckets.arrays import is_text, mapped
from keras_buckets.errors import InputError
from keras_buckets.feed.arrange import Arranged, Framework
from keras_buckets.feed.jax.samplers import jax
from keras_buckets.feed.ranks import Engine, jax_engine
from keras_buckets.fields.collection import Fields
from keras_buckets.plan.base import Ranks


def one_ahead(batches: Iterable[Any]) -> Iterator[Any]:
    """Yield the same batches, but fetch each one step early, so that its transfer overlaps the previous step."""
    return (batch for batch, _ in itertools.pairwise(itertools.chain(batches, [None])))


class DeviceArrays(Framework):
    """`framework="jax"`. See `Framework`."""

    data_format, compiles_each_shape = "channels_last", True

    def __init__(self, sharding: Any) -> None:
        known = isinstance(sharding, jax.Device | jax.sharding.SingleDeviceSharding | jax.sharding.NamedSharding)
        if sharding is not None and not known:
            raise InputError(f"sharding must be a JAX device or a NamedSharding, not {sharding!r}.")
        self._sharding = sharding
        self._named = isinstance(sharding, jax.sharding.NamedSharding)

    def engine(self) -> Engine:
        """With a sharding, processes that hold the same rows of a batch are one rank."""
        engine = jax_engine()
        if not self._named:
            return engine
        parts = collections.defaultdict(set)
        for device, (rows,) in self._for(1).devices_indices_map((self._sharding.num_devices,)).items():
            parts[device.process_index].add(rows.start or 0)
        shares = sorted({tuple(sorted(starts)) for starts in parts.values()})
        if len({len(share) for share in shares}) > 1 or len(set().union(*shares)) < sum(map(len, shares)):
            raise InputError("The sharding must give each process an equal share of the rows, or that of another.")
        own = tuple(sorted(parts[jax.process_index()]))
        gather = None if self._sharding.is_fully_addressable else engine.gather
        return Engine(Ranks(shares.index(own), len(shares), len(own)), engine.name, gather)

    def _for(self, axes: int) -> Any:
        """The sharding of an array with so many axes. Labels and weights have fewer than images."""
        spec = self._sharding.spec
        if len(spec) <= axes:
            return self._sharding
        return jax.sharding.NamedSharding(self._sharding.mesh, jax.sharding.PartitionSpec(spec[0]))

    def convert(self, batch: Arranged, fields: Fields) -> Any:
        return mapped(self._put, batch.as_tuple())

    def _put(self, array: Any) -> Any:
        if is_text(array):  # A device cannot hold text, so it stays an array of strings.
            return array
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        if narrow != array.dtype and array.dtype.kind in "iu" and (array.astype(narrow) != array).any():
            raise InputError(f"A label such as {np.abs(array).max()} does not fit {narrow}. Set jax_enable_x64.")
        if not self._named:
            return jax.device_put(array, self._sharding)
        try:
            return jax.make_array_from_process_local_data(self._for(array.ndim), array)
        except ValueError as error:
            raise InputError(f"A batch of shape {array.shape} cannot be sharded: {error}") from error

    def ahead(self, batches: Iterable[Any]) -> Iterable[Any]:
        return one_ahead(batches)

    def alone(self) -> "DeviceArrays":
        return DeviceArrays(None) if self._named and not self._sharding.is_fully_addressable else self
