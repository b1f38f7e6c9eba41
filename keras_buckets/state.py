"""A loader's position, its saved form, and the fingerprint that ties a saved position to its data."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from keras_buckets.errors import InputError, whole_number

_VERSION = 2
_T = TypeVar("_T")
State = Mapping[str, Any]


def fingerprint(*parts: Any) -> str:
    """A digest of arrays and plain values."""
    digest = xxhash.xxh3_64()
    for part in parts:
        part = part.tolist() if isinstance(part, np.ndarray) and part.dtype == object else part
        digest.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else ascii(part).encode())
        digest.update(b"\0")
    return digest.hexdigest()


@dataclass
class Cursor:
    """The position of a loader, which all kinds of loader keep in the same way."""

    epoch: int = 0  # The epoch that is being read, or will be read next.
    next_batch: int = 0  # The first batch that has not been handed out.
    resuming: bool = False  # The place comes from a saved state, so the next pass begins there and not at the start.
    _pass: int = 0  # Counts the passes and jumps, so that only the latest pass moves the cursor.
    _in_pass: bool = False
    _finished: bool = False  # A pass has handed out the epoch's last batch.

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A place within it from a saved state is kept."""
        epoch = whole_number("epoch", epoch, minimum=0)
        if epoch != self.epoch or not self.resuming:
            self._jump(epoch, 0, resuming=False)

    def _jump(self, epoch: int, next_batch: int, *, resuming: bool) -> None:
        self.epoch, self.next_batch, self.resuming = epoch, next_batch, resuming
        self._pass, self._in_pass, self._finished = self._pass + 1, False, False

    def state(self, fingerprint: str) -> dict[str, Any]:
        """The position as JSON values."""
        return {"version": _VERSION, "fingerprint": fingerprint, "epoch": self.epoch, "batch": self.next_batch}

    def load(self, state: State, fingerprint: str, batches: int, migrated: Callable[[State], State] = dict) -> None:
        """Go to a saved position. `migrated` turns a state of version 1 into the newest, where the two differ."""
        if not isinstance(state, Mapping) or state.get("version") not in (1, _VERSION):
            raise InputError(f"This is not a state_dict() of a version that this keras_buckets reads: {state!r}.")
        for key in ("epoch", "batch"):
            whole_number(f"The state's {key}", state.get(key), minimum=0)
        state = migrated(state) if state["version"] == 1 else state
        if state.get("fingerprint") != fingerprint or state["batch"] > batches:
            way_out = f"Use the same ones, or start that epoch afresh with set_epoch({state['epoch']})."
            raise InputError(f"The state was saved with another table, seed, world size or options. {way_out}")
        self._jump(int(state["epoch"]), int(state["batch"]), resuming=True)

    def finish(self, batches: int) -> None:
        """Note that the epoch's last batch has been handed out."""
        self.next_batch, self._finished = batches, True

    def begin_pass(self, *, finished_at: int | None = None) -> "Pass":
        """Begin a pass. Each is the next epoch; with `finished_at`, only if the last one gave so many batches."""
        epoch = self.epoch + (self._finished or (finished_at is None and self._in_pass))
        start = self.next_batch if self.resuming else 0
        self._jump(epoch, start, resuming=False)
        self._in_pass, self._finished = True, start == finished_at
        return Pass(self, epoch, start, finished_at, self._pass)


class Pass(NamedTuple):
    """One reading of an epoch, from batch `start` on. It has its own position, which other readers cannot move."""

    cursor: Cursor
    epoch: int
    start: int
    finished_at: int | None
    number: int

    def counted(self, batches: Iterable[_T]) -> Iterator[_T]:
        """Yield the same batches, and move the cursor along until another pass begins or the cursor is set."""
        for handed_out, batch in enumerate(batches, self.start + 1):
            if self.cursor._pass == self.number:
                self.cursor.next_batch, self.cursor._finished = handed_out, handed_out == self.finished_at
            yield batch

    def to_the_next_epoch(self, batches: Iterable[_T]) -> Iterator[_T]:
        """As `counted`, but the cursor moves on as soon as the loop has ended, and not only at the next pass."""
        yield from self.counted(batches)
        if self.cursor._pass == self.number:
            self.cursor.set_epoch(self.epoch + 1)
