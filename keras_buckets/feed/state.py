"""The few JSON values that say where a loader is, and the fingerprint that ties them to its data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from keras_buckets.checks import whole_number
from keras_buckets.errors import InputError

_VERSION = 1


def fingerprint(*parts: Any) -> str:
    """A digest of arrays and plain values."""
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else ascii(part).encode())
        digest.update(b"\0")
    return digest.hexdigest()


def make_state(identity: str, epoch: int, batch: int) -> dict[str, Any]:
    """`batch` is the next one to come."""
    return {"version": _VERSION, "fingerprint": identity, "epoch": int(epoch), "batch": int(batch)}


def read_state(state: Mapping[str, Any], identity: str, batches: int) -> tuple[int, int]:
    """The epoch and the next batch."""
    if not isinstance(state, Mapping) or state.get("version") != _VERSION:
        raise InputError(f"This is not a state_dict() of version {_VERSION}: {state!r}.")
    epoch, batch = (whole_number(f"The state's {key}", state.get(key), minimum=0) for key in ("epoch", "batch"))
    if state.get("fingerprint") != identity or batch > batches:
        raise InputError(
            "The state was saved with another table, seed, world size or options, so its place means nothing here. "
            f"Use the same ones, or start that epoch afresh with set_epoch({epoch})."
        )
    return epoch, batch


class Resumable:
    """The place of a loader that is read by iterating. Subclasses give `__len__` and `_fingerprint`."""

    _epoch = 0
    _batch = 0
    _resuming = False

    def __len__(self) -> int:
        raise NotImplementedError

    def _fingerprint(self) -> str:
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. A place within it, from `load_state_dict`, is kept."""
        epoch = whole_number("epoch", epoch, minimum=0)
        if epoch != self._epoch or not self._resuming:
            self._epoch, self._batch, self._resuming = epoch, 0, False

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the next batch, as JSON values."""
        return make_state(self._fingerprint(), self._epoch, self._batch)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, without reading the batches before it."""
        self._epoch, self._batch = read_state(state, self._fingerprint(), len(self))
        self._resuming = True
