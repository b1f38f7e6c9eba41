"""When the epoch of a Keras sequence ends.

Keras reads a sequence like this, where W is a read of `workers`, B and E are the hooks `on_epoch_begin` and
`on_epoch_end`, and digits are calls of `__getitem__`:

    fit, evaluate    W  [probes: 0 1 on TensorFlow, 0 on JAX, B 0 on PyTorch]  E   then B ... E for each pass
    predict          W  [probes]  B ... E
    validation       W once, then  E B ... E  for each pass

So the hooks do not count epochs, and the batches between W and the first E are not trained on. With
`steps_per_epoch` the hooks fire while the indices run on, and `stop_training` gives no closing E.

The epoch therefore advances at an E, but only once every batch has been handed out. A loop over the sequence advances
it by itself. At each B, `fit`'s own epoch is looked up, so that a resumed run goes on where it was. While `fit` trains
on a sequence, every other consumer is a guest: it gets the batches of the current epoch, and its reads are not counted.
"""

import contextlib
import random
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from keras_buckets.feed import keras_internals
from keras_buckets.feed.keras.supervision import Supervision
from keras_buckets.state import Cursor

# The clocks' methods are brief, and a lock of the module's own keeps sequences picklable.
_lock = threading.RLock()
_thread = threading.local()
_MOST_AHEAD = 256


class Consumer:
    """One party that reads a sequence: a Keras call, a loop, or the user's own `seq[i]`.

    Attributes:
        epoch: The epoch of its pass, or `None` if it follows the sequence.
        guest: What it reads is not counted.
        probing: Keras is looking at batches before its first real pass.
        is_keras: Keras is reading, and not the user's code.
        trains: The consumer is `fit`.
        ordered: For `model.predict`, what gives the batches in the table's order.
        supervision: What takes part in the steps of its call.
    """

    def __init__(self, batches: int, *, epoch: int | None = None, guest: bool = False, is_keras: bool = False) -> None:
        self.order = OrderGuess(batches)
        self.epoch, self.guest, self.is_keras, self.probing = epoch, guest, is_keras, is_keras
        self.in_pass = self.has_read = self.trains = False
        self.ordered: Any = None
        self.supervision: Supervision | None = None
        self.first_of_fit: int | None = None
        self.latest_pass = -1


def pass_beginning_at(progress: keras_internals.Progress, first: int, batches: int) -> int | None:
    """The number of the pass that begins with this epoch of a `fit` which started at `first`, if one does.
    With `steps_per_epoch`, several of Keras's epochs make one pass. Keras rounds their steps up to whole executions."""
    steps = -(-progress.steps // progress.steps_per_execution) * progress.steps_per_execution
    per_pass = -(-batches // steps)
    return None if (progress.epoch - first) % per_pass else -(-progress.epoch // per_pass)


class EpochClock:
    """Tells each consumer its epoch, and moves the `cursor`."""

    def __init__(self, batches: int, epoch: int = 0) -> None:
        self.cursor = Cursor(epoch)
        self._batches, self._user = batches, Consumer(batches)
        self._keras_consumers: weakref.WeakKeyDictionary[Any, Consumer] = weakref.WeakKeyDictionary()
        self._training: weakref.ref[Any] | None = None  # The adapter of the latest `fit`.
        self._goes_on = False  # The user or an earlier `fit` has chosen the epoch at which a new `fit` starts.
        self._just_set = False  # The user has chosen the epoch since `fit` started or last began a pass.
        self._sync()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_keras_consumers": None, "_training": None}

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update(values, _keras_consumers=weakref.WeakKeyDictionary())

    def _sync(self) -> None:
        """After the cursor has been moved to a saved position, count the batches before that position as read."""
        done = self.cursor.next_batch
        self._handed_out = bytearray(b"\1" * done + b"\0" * (self._batches - done))
        self._half_read = False

    def set_epoch(self, epoch: int) -> None:
        with _lock:
            self._move_to(epoch)
            self._goes_on = self._just_set = True

    def _move_to(self, epoch: int) -> None:
        self.cursor.set_epoch(epoch)
        self._sync()

    def loaded(self) -> None:
        with _lock:
            self._sync()
            self._goes_on = True

    def fit_is_running(self) -> bool:
        if self._training is not None and not keras_internals.is_training(self._training()):
            self._training = None
        return self._training is not None

    def keras_starts(self, call: keras_internals.KerasCall) -> Consumer:
        """Note that a Keras call begins. Unless it is a guest, it ends any epoch that an earlier one left half read."""
        with _lock:
            guest = self.fit_is_running() or call.kind == "predict"
            consumer = self._keras_consumers[call.adapter] = Consumer(self._batches, guest=guest, is_keras=True)
            consumer.trains = call.kind == "fit"
            if not guest:
                self.cursor.resuming = self._just_set = False
                self._move_to(self.cursor.epoch + self._half_read)
            return consumer

    def pass_begins(self) -> Consumer:
        with _lock:
            consumer = self._consumer()
            consumer.in_pass = True
            if consumer.is_keras and consumer.guest:
                consumer.epoch = self.cursor.epoch
            elif consumer.trains and (progress := keras_internals.progress()) is not None:
                self._follow_fit(consumer, progress)
            return consumer

    def _follow_fit(self, consumer: Consumer, progress: keras_internals.Progress) -> None:
        """A `fit` has its own epochs. But one that starts from 0 after another goes on, so that it repeats none."""
        if starts := consumer.first_of_fit is None:
            consumer.first_of_fit = progress.epoch
            keras_internals.skip_shuffles(keras_internals.calling_adapter(), progress.epoch)
            consumer.order.passes_ended += progress.epoch
        if (own := pass_beginning_at(progress, consumer.first_of_fit or 0, self._batches)) is None:
            return
        if starts and not self._just_set and (own or not self._goes_on):
            self._move_to(own)
        elif not self._just_set and self.cursor.epoch == consumer.latest_pass:  # A subclass may leave batches out.
            self._move_to(self.cursor.epoch + 1)
        self._goes_on, self._just_set, consumer.latest_pass = True, False, self.cursor.epoch

    def pass_ends(self) -> None:
        with _lock:
            consumer = self._consumer()
            is_probe = consumer.is_keras and consumer.probing
            if is_probe and keras_internals.is_training(adapter := keras_internals.calling_adapter()):
                self._training = weakref.ref(adapter)
            if not consumer.guest and 0 not in self._handed_out:
                self._move_to(self.cursor.epoch + 1)
            consumer.probing = consumer.in_pass = False
            consumer.order.passes_ended += 1

    def loop(self) -> tuple[Consumer, int]:
        """A consumer for a loop over the batches in order, and its first batch."""
        with _lock:
            guest, start = self.fit_is_running(), 0
            if not guest:
                start = self.cursor.begin_pass(finished_at=self._batches).start
                self._sync()
            consumer = Consumer(self._batches, epoch=self.cursor.epoch, guest=guest)
            consumer.order.expect(start)
            return consumer, start

    def loop_ends(self, consumer: Consumer) -> None:
        """Note that a loop has read its last batch. Its epoch is then complete, even if another loop has begun."""
        with _lock:
            if not consumer.guest and consumer.epoch == self.cursor.epoch:
                self.cursor.finish(self._batches)
                self._sync()

    def after_a_loop(self, consumer: Consumer) -> None:
        """Go on to the next epoch, unless that has happened, or the user has chosen another."""
        with _lock:
            if not consumer.guest and consumer.epoch == self.cursor.epoch and 0 not in self._handed_out:
                self._move_to(self.cursor.epoch + 1)

    @contextlib.contextmanager
    def reading_as(self, consumer: Consumer) -> Iterator[None]:
        """Within this, every `seq[i]` counts as a read by `consumer`, even one that passes through a subclass."""
        before, _thread.reading = getattr(_thread, "reading", None), (self, consumer)
        try:
            yield
        finally:
            _thread.reading = before

    def request(self, index: int) -> tuple[Consumer, int, Sequence[int]]:
        """Who is asking for a batch, its epoch, and the indices that are likely to follow."""
        with _lock:
            consumer, epoch = self.caller()
            consumer.has_read = True
            only_looks = consumer.probing and not consumer.in_pass
            return consumer, epoch, () if only_looks else consumer.order.after(index)

    def caller(self) -> tuple[Consumer, int]:
        """The consumer and the epoch that `request` would give."""
        with _lock:
            consumer = self._consumer()
            return consumer, self.cursor.epoch if consumer.epoch is None else consumer.epoch

    def handed_out(self, consumer: Consumer, epoch: int, index: int) -> None:
        with _lock:
            if consumer.guest or consumer.probing or epoch != self.cursor.epoch:
                return
            self._handed_out[index] = 1
            self._half_read |= consumer.in_pass
            if index == self.cursor.next_batch:
                self.cursor.next_batch = self._handed_out.find(0, index) % (self._batches + 1)

    def _consumer(self) -> Consumer:
        clock, consumer = getattr(_thread, "reading", None) or (None, self._user)
        if clock is self:
            return consumer
        adapter = keras_internals.calling_adapter()
        if adapter is not None and adapter in self._keras_consumers:
            return self._keras_consumers[adapter]
        # A subclass may fetch `fit`'s batches in threads of its own, and those must count.
        training = self._keras_consumers.get(self._training()) if self.fit_is_running() and self._training else None
        self._user.guest = training is not None and training.has_read
        return self._user


class OrderGuess:
    """Guesses the order of one consumer. `fit` seeds its shuffling with the number of passes that it has finished."""

    def __init__(self, batches: int) -> None:
        self.passes_ended = 0
        self._batches = batches
        self._order: Sequence[int] = ()
        self._place = self._previous = -1
        self._shuffled: tuple[int, list[int]] = (-1, [])

    def expect(self, index: int) -> None:
        """The consumer is about to go through the batches in order, from `index` on."""
        self._order, self._place = range(self._batches), index - 1

    def after(self, index: int) -> Sequence[int]:
        self._place += 1
        if self._place >= len(self._order) or self._order[self._place] != index:
            self._order, self._place = self._recognise(index)
        self._previous = index
        return self._order[self._place + 1 : self._place + 1 + _MOST_AHEAD]

    def _recognise(self, index: int) -> tuple[Sequence[int], int]:
        """An order that fits the last two requests: sequential, or the permutation that `fit` makes."""
        if index == 0 or index == self._previous + 1:
            return range(self._batches), index
        if self.passes_ended:
            order = self._keras_order()
            place = order.index(index)
            if place == 0 or order[place - 1] == self._previous:
                return order, place
        return (), -1

    def _keras_order(self) -> list[int]:
        if self._shuffled[0] != self.passes_ended:
            self._shuffled = (self.passes_ended, list(range(self._batches)))
            random.Random(self.passes_ended).shuffle(self._shuffled[1])
        return self._shuffled[1]
