"""What the package's Keras sequences share: epochs, ranks, resuming and tf.data."""

import copy
import operator
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras

from keras_buckets.checks import whole_number
from keras_buckets.feed import habits
from keras_buckets.feed.ranks import Engine, keras_engine, refuse_what_keras_gets_wrong
from keras_buckets.feed.state import make_state, read_state
from keras_buckets.plan.buckets import Plan

# The clocks' methods are brief, and a lock of the module's own keeps sequences picklable.
_clocks = threading.RLock()


class EpochSequence(keras.utils.Sequence):
    """Keras is shown one reader in its own process, whatever the workers are: its pool repeats batches."""

    _plan: Plan
    _engine: Engine
    _ranks: tuple[int | None, int | None] = (None, None)

    def _start_clock(self, epoch: int = 0) -> None:
        self._clock = habits.EpochClock(len(self._plan), epoch)
        self._resume_at = 0
        self._agreed = False

    def _plan_for(self, engine: Engine) -> None:
        """Plan again, for an engine that was not running at construction."""
        raise NotImplementedError

    def _fingerprint(self) -> str:
        raise NotImplementedError

    def _configure_workers(self, **changes: Any) -> None:
        """For sequences that have workers."""

    def __len__(self) -> int:
        return len(self._plan)

    def _checked(self, index: int) -> int:
        count = len(self._plan)
        if not -count <= operator.index(index) < count:
            raise IndexError(f"There is no batch {index}: the sequence has {count}.")
        return operator.index(index) % count

    def _hand_out(self, index: int, ahead: int = 0) -> tuple[int, int, Any]:
        """Note a request. Returns the epoch, the index from 0, and the indices that are likely to follow."""
        index = self._checked(index)
        with _clocks:
            self._clock.hand_out(index)
            return self._clock.epoch, index, self._clock.guess(index, ahead) if ahead else ()

    def __iter__(self) -> Iterator[Any]:
        """This epoch's batches, or after `load_state_dict` the rest of them."""
        self._agree()
        start, self._resume_at = self._resume_at, 0
        with _clocks:
            self._clock.expect(start)
        return (self[index] for index in range(start, len(self)))

    def _peek(self, indices: Iterable[int]) -> list[Any]:
        """Batches of this epoch, without counting them as handed out."""
        twin = copy.copy(self)
        twin._start_clock(self._clock.epoch)
        return [twin[index] for index in indices]

    def _agree(self) -> None:
        if self._engine.gather is not None and not self._agreed:
            self._engine.check_agreement(self._fingerprint(), self._clock.epoch)
            self._agreed = True

    @property
    def workers(self) -> int:
        """Reads 1, which is what Keras must see. Setting it configures the package's own pool."""
        if habits.keras_is_calling():
            engine = keras_engine(habits.callers_argument("distribute_strategy")).overridden(*self._ranks)
            refuse_what_keras_gets_wrong(engine)
            if engine != self._engine:
                self._plan_for(engine)
            self._engine, self._resume_at = engine, 0
            self._agree()
            with _clocks:
                self._clock.keras_starts()
        return 1

    @workers.setter
    def workers(self, value: int | None) -> None:
        self._configure_workers(workers=value)

    @property
    def use_multiprocessing(self) -> bool:
        """Reads False, which is what Keras must see. Setting it configures the package's own pool."""
        return False

    @use_multiprocessing.setter
    def use_multiprocessing(self, value: bool | None) -> None:
        self._configure_workers(use_multiprocessing=value)

    def on_epoch_begin(self) -> None:
        with _clocks:
            self._clock.pass_begins()

    def on_epoch_end(self) -> None:
        """Go on to the next epoch, if every batch of this one has been handed out."""
        with _clocks:
            epoch = self._clock.epoch
            self._clock.pass_ends()
            if epoch != self._clock.epoch:
                self._resume_at = 0

    def set_epoch(self, epoch: int) -> None:
        """Give the batches of `epoch` from now on. A place within it, from `load_state_dict`, is kept."""
        epoch = whole_number("epoch", epoch, minimum=0)
        with _clocks:
            if epoch != self._clock.epoch:
                self._resume_at = 0
            self._clock.set_epoch(epoch, done=self._resume_at)

    def epoch_callback(self) -> Any:
        """A callback that tells this sequence `fit`'s epoch, for `initial_epoch` and `BackupAndRestore`."""
        return _EpochCallback(self)

    def state_dict(self) -> dict[str, Any]:
        """The epoch, the next batch, and a fingerprint of the table and options, as JSON values."""
        return make_state(self._fingerprint(), self._clock.epoch, self._clock.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved place. The next `for batch in seq` gives the rest of that epoch."""
        epoch, self._resume_at = read_state(state, self._fingerprint(), len(self))
        with _clocks:
            self._clock.set_epoch(epoch, done=self._resume_at)

    def to_tf_dataset(self) -> Any:
        """A `tf.data.Dataset` of one epoch; each full pass over it is the next epoch.

        Its signature is exact: an axis is `None` only if it varies.
        """
        from keras_buckets.feed.keras.tf_data import to_dataset

        self._agree()
        return to_dataset(self)


class _EpochCallback(keras.callbacks.Callback):
    def __init__(self, sequence: EpochSequence) -> None:
        super().__init__()
        self._sequence = sequence
        self._first = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._first = -1

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # With steps_per_epoch, several of Keras's epochs make one pass, which must not be disturbed.
        per_pass = -(-len(self._sequence) // (self.params.get("steps") or len(self._sequence)))
        if self._first < 0:
            self._first = epoch
        if (epoch - self._first) % per_pass == 0:
            self._sequence.set_epoch(-(-epoch // per_pass))
