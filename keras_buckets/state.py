"""A loader's position, its saved form, and the fingerprint that ties a saved position to its data."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from keras_buckets.config import as_json
from keras_buckets.errors import InputError, whole_number
from keras_buckets.plan.base import Plan
from keras_buckets.plan.resuming import continued, plan_on_ranks

_VERSION = 2
_T = TypeVar("_T")
State = Mapping[str, Any]


def fingerprint(*parts: Any) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        part = part.tolist() if isinstance(part, np.ndarray) and part.dtype == object else part
        digest.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else ascii(part).encode())
        digest.update(b"\0")
    return digest.hexdigest()


@dataclass
class Cursor:
    epoch: int = 0  # The epoch that is being read, or will be read next.
    next_batch: int = 0  # The first batch that has not been handed out.
    resuming: bool = False  # The place comes from a saved state, so the next pass begins there and not at the start.
    earlier: tuple[Any, ...] = ()  # The parts of this epoch that ran on other ranks; see `continued`.
    plan: Plan | None = None  # The one that finishes such an epoch.
    _pass: int = 0  # Counts the passes and jumps, so that only the latest pass moves the cursor.
    _in_pass: bool = False
    _finished: bool = False  # A pass has handed out the epoch's last batch.

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A place within it from a saved state is kept."""
        epoch = whole_number("epoch", epoch, minimum=0)
        if epoch != self.epoch or not self.resuming:
            self.jump(epoch, 0)
        self._finished = False

    def next_epoch(self, *, restarts: bool = False) -> int:
        """That of the next pass. One that was broken off counts as ended, unless the loader `restarts` it."""
        return self.epoch + (self._finished or (self._in_pass and not restarts))

    def jump(self, epoch: int, next_batch: int, *, resuming: bool = False) -> None:
        if not (epoch == self.epoch and next_batch == self.next_batch and self.resuming):
            self.earlier, self.plan = (), None
        self.epoch, self.next_batch, self.resuming = epoch, next_batch, resuming
        self._pass, self._in_pass, self._finished = self._pass + 1, False, False

    def plan_in(self, epoch: int) -> Plan | None:
        return self.plan if epoch == self.epoch else None

    def finish(self, batches: int) -> None:
        self.next_batch, self._finished = batches, True

    def begin_pass(self, *, finished_at: int | None = None) -> "Pass":
        """Begin a pass. Each is the next epoch; with `finished_at`, only if the last one gave so many batches."""
        epoch = self.next_epoch(restarts=finished_at is not None)
        start = self.next_batch if self.resuming and epoch == self.epoch else 0
        self.jump(epoch, start)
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


class Resumable:
    """What has a position that can be saved. One whose rows are not divided among ranks needs no `_plan`."""

    _cursor: Cursor
    _plan: Plan

    def __len__(self) -> int:
        return len(self._plan)

    def _fingerprint(self, plan: Plan | None = None) -> str:
        """That of the table and the options, under the own plan or another."""
        raise NotImplementedError

    def _migrated(self, state: State) -> State:
        """A state of version 1 as the newest."""
        return state

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next pass. If `load_state_dict` set a position in that epoch, it is kept."""
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch, the next batch, and what tells the table, the options and the ranks, as JSON values."""
        cursor, plan = self._cursor, getattr(self, "_plan", None)
        state: dict[str, Any] = {"version": _VERSION, "fingerprint": self._fingerprint()}
        state |= {"epoch": cursor.epoch, "batch": cursor.next_batch}
        if plan is not None:
            state["ranks"] = as_json([*cursor.earlier, (*astuple(plan.ranks)[1:], plan.options.batch_size)])
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, without reading the batches before it.

        If the state is from another number of processes, that pass gives the rows which its epoch has not had yet.
        `batch_size` may then differ too.
        """
        if not isinstance(state, Mapping) or state.get("version") not in (1, _VERSION):
            raise InputError(f"This is not a state_dict() of a version that this keras_buckets reads: {state!r}.")
        epoch, _ = (whole_number(f"The state's {key}", state.get(key), minimum=0) for key in ("epoch", "batch"))
        state, batches = self._migrated(state) if state["version"] == 1 else state, len(self)
        *earlier, last = (hasattr(self, "_plan") and state.get("ranks")) or [None]
        start, plan = int(state["batch"]), None
        is_own = last is None or last[:2] == [*astuple(self._plan.ranks)[1:]]
        saved = None if is_own else plan_on_ranks(self._plan, *last)
        if state.get("fingerprint") != self._fingerprint(saved) or start > (len(saved) if saved else batches):
            way_out = f"Use the same ones, or start that epoch afresh with set_epoch({epoch})."
            raise InputError(f"The state was saved with another table, seed, batch size or options. {way_out}")
        if saved is not None and (start or earlier):
            earlier.append([*last, start])
        if earlier:
            plan, first = continued(self._plan, epoch, earlier)
            start = start if saved is None else first
        self._cursor.jump(epoch, start, resuming=True)
        self._cursor.earlier, self._cursor.plan = tuple(earlier), plan
