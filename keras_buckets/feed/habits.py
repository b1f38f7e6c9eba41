"""All that is known of how Keras reads a `Sequence`.

With W for a read of `workers`, B and E for the epoch hooks, and digits for `__getitem__`:

    fit, evaluate    W  [probes: 0 1 on TensorFlow, 0 on JAX, B 0 on PyTorch]  E   then B ... E for each pass
    predict          W  [probes]  B ... E
    validation       W once, then  E B ... E  for each pass

So the hooks do not count epochs, but nothing between W and the first E is training. With `steps_per_epoch`
the hooks fire while the indices run on, and `stop_training` gives no closing E.
"""

import random
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any


def keras_is_calling() -> bool:
    """Whether the caller's caller is Keras, and not a user who looks at a property."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("keras.")


def callers_argument(name: str) -> Any:
    """An argument of the Keras code that is starting to read, which has no other way to reach a sequence:
    `shuffle`, or the model's `distribute_strategy`, whose scope `fit` does not enter."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if name in frame.f_code.co_varnames and str(frame.f_globals.get("__name__")).startswith("keras."):
            return frame.f_locals.get(name)
        frame = frame.f_back
    return None


def shuffles_differently_on_each_rank() -> bool:
    """Before 3.16, `fit` permutes the batches with a global generator."""
    version = tuple(int(part) for part in sys.modules["keras"].__version__.split(".")[:2])
    return version < (3, 16) and bool(callers_argument("shuffle"))


class EpochClock:
    """Tells the epoch. It advances once all batches have been handed out, and never by a probe."""

    def __init__(self, batches: int, epoch: int = 0) -> None:
        self._batches = batches
        self._probing = False
        self._ends = 0
        self._order: Sequence[int] = ()
        self._place = self._previous = -1
        self._shuffled: tuple[int, list[int]] = (-1, [])
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int, *, done: int = 0) -> None:
        """Begin `epoch`, of which the first `done` batches have been handed out."""
        self.epoch = epoch
        self._handed = bytearray(b"\1" * done + b"\0" * (self._batches - done))
        self._in_pass = self._half_read = False

    @property
    def position(self) -> int:
        """The first batch that has not been handed out in this epoch."""
        return self._handed.find(0) % (self._batches + 1)

    def keras_starts(self) -> None:
        """A `fit`, `evaluate` or `predict` begins. An epoch that an earlier one left half read is over."""
        self.set_epoch(self.epoch + self._half_read)
        self._probing, self._ends = True, 0

    def pass_begins(self) -> None:
        self._in_pass = True

    def pass_ends(self) -> None:
        if 0 not in self._handed:
            self.set_epoch(self.epoch + 1)
        self._probing = self._in_pass = False
        self._ends += 1

    def hand_out(self, index: int) -> None:
        if not self._probing:
            self._handed[index] = 1
            self._half_read |= self._in_pass

    def expect(self, index: int) -> None:
        """A loop is about to read in order from `index`. One that starts over has read nothing yet."""
        self._order, self._place = range(self._batches), index - 1
        self._probing = False
        if index == 0:
            self.set_epoch(self.epoch)

    def guess(self, index: int, count: int) -> Sequence[int]:
        """Up to `count` indices that are likely to follow a request for `index`."""
        self._place += 1
        if self._place >= len(self._order) or self._order[self._place] != index:
            self._order, self._place = self._recognise(index)
        self._previous = index
        return self._order[self._place + 1 : self._place + 1 + count]

    def _recognise(self, index: int) -> tuple[Sequence[int], int]:
        """An order that fits the last two requests: sequential, or the permutation that `fit` makes."""
        if index == 0 or index == self._previous + 1:
            return range(self._batches), index
        if self._ends:
            order = self._keras_order()
            place = order.index(index)
            if place == 0 or order[place - 1] == self._previous:
                return order, place
        return (), -1

    def _keras_order(self) -> list[int]:
        if self._shuffled[0] != self._ends:
            self._shuffled = (self._ends, list(range(self._batches)))
            random.Random(self._ends).shuffle(self._shuffled[1])
        return self._shuffled[1]
