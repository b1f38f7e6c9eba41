"""A loader's position, its saved form, and the fingerprint that ties a saved position to its data."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from keras_buckets.checks import whole_number
from keras_buckets.errors import InputError

_VERSION = 1
_T = TypeVar("_T")


def fingerprint(*parts: Any) -> str:
    """A digest of arrays and plain values."""
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else ascii(part).encode())
        digest.update(b"\0")
    return digest.hexdigest()


@dataclass
class Cursor:
    """The position of a loader, which all faces keep in the same way.

    Attributes:
        epoch: The epoch that is being read, or will be read next.
        next_batch: The first batch that has not been handed out.
        resuming: The place comes from a saved state, so the next pass begins there and not at the start.
    """

    epoch: int = 0
    next_batch: int = 0
    resuming: bool = False
    _pass: int = 0  # Counts the passes and jumps, so that only the latest pass moves the cursor.
    _in_pass: bool = False

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A place within it from a saved state is kept."""
        epoch = whole_number("epoch", epoch, minimum=0)
        if epoch != self.epoch or not self.resuming:
            self._jump(epoch, 0, resuming=False)

    def _jump(self, epoch: int, next_batch: int, *, resuming: bool) -> None:
        self.epoch, self.next_batch, self.resuming = epoch, next_batch, resuming
        self._pass, self._in_pass = self._pass + 1, False

    def state(self, mark: str) -> dict[str, Any]:
        """The place as JSON values. `mark` is the loader's fingerprint."""
        return {"version": _VERSION, "fingerprint": mark, "epoch": self.epoch, "batch": self.next_batch}

    def load(self, state: Mapping[str, Any], marks: Collection[str], batches: int) -> None:
        """Go to a saved place, which must bear one of the `marks`."""
        if not isinstance(state, Mapping) or state.get("version") != _VERSION:
            raise InputError(f"This is not a state_dict() of version {_VERSION}: {state!r}.")
        epoch, batch = (whole_number(f"The state's {key}", state.get(key), minimum=0) for key in ("epoch", "batch"))
        if state.get("fingerprint") not in list(marks) or batch > batches:
            raise InputError(
                "The state was saved with another table, seed, world size or options, so its place means nothing "
                f"here. Use the same ones, or start that epoch afresh with set_epoch({epoch})."
            )
        self._jump(epoch, batch, resuming=True)

    def begin_pass(self, *, advances: bool) -> "Pass":
        """Begin a pass. With `advances`, each pass is the next epoch, also after one that was broken off."""
        epoch, start = self.epoch + (advances and self._in_pass), self.next_batch if self.resuming else 0
        self._jump(epoch, start, resuming=False)
        self._in_pass = True
        return Pass(self, epoch, start, self._pass, advances)


class Pass(NamedTuple):
    """One reading of an epoch, from batch `start` on. It has its own position, which other readers cannot move."""

    cursor: Cursor
    epoch: int
    start: int
    number: int
    advances: bool

    def counted(self, batches: Iterable[_T]) -> Iterator[_T]:
        """Yield the same batches, and move the cursor along until another pass begins or the cursor is set."""
        cursor = self.cursor
        for handed_out, batch in enumerate(batches, self.start + 1):
            if cursor._pass == self.number:
                cursor.next_batch = handed_out
            yield batch
        if self.advances and cursor._pass == self.number:
            cursor.set_epoch(self.epoch + 1)
