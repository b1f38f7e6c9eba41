"""Guessing which batches a consumer will ask for next. A wrong guess costs only speed."""

import random
from collections.abc import Sequence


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

    def after(self, index: int, count: int) -> Sequence[int]:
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
