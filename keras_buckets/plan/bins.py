"""Filling rows of tokens with images of different lengths."""

import collections
import itertools
from collections.abc import Sequence

_LOOK_AHEAD = 24  # Looking at more images would fill the rows at most half a point better, and take far longer.
_CLOSING_ITEMS = 4  # About this many images of a row are chosen to fit. The ones before them are taken as they come.
_GOOD_ENOUGH = 0.995


def fill_bins(lengths: Sequence[int], room: int, most: int) -> tuple[list[int], list[int]]:
    """The lengths in a new order, and how many of them go into each bin of `room` tokens and `most` items.

    A bin takes the items that are next in turn, and is closed with those among the following ones that fill it best.
    So a bin is close to a random sample if the lengths come in random order. Packing the longest first would be as
    tight, but would put like sizes together.

    >>> fill_bins([5, 4, 4, 3, 2, 2], room=10, most=3)
    ([5, 3, 2, 4, 4, 2], [3, 3])
    """
    waiting, closing = collections.deque(lengths), _CLOSING_ITEMS * sum(lengths) // len(lengths)
    order: list[int] = []
    counts = []
    while waiting:
        items = [waiting.popleft()]
        left = room - items[0]
        while waiting and len(items) < most and left - waiting[0] >= closing:
            items.append(waiting.popleft())
            left -= items[-1]
        if len(items) < most:
            best = _best_fit(itertools.islice(waiting, _LOOK_AHEAD), left, enough=left - int(room * (1 - _GOOD_ENOUGH)))
            for length in sorted(best, reverse=True)[: most - len(items)]:
                waiting.remove(length)
                items.append(length)
        order += items
        counts.append(len(items))
    return order, counts


def _best_fit(lengths: "itertools.islice[int]", room: int, *, enough: int) -> list[int]:
    """Those of the lengths whose sum is greatest within `room`, or the earliest whose sum is `enough`.

    Bit n of `sums` says that some of the lengths so far add up to n.
    """
    sums, within, steps = 1, (2 << room) - 1, []
    for length in lengths:
        if length <= room:
            steps.append((length, sums))
            sums |= sums << length & within
            if sums.bit_length() > enough:
                break
    total, chosen = sums.bit_length() - 1, []
    for length, before in reversed(steps):
        if not before >> total & 1:
            chosen.append(length)
            total -= length
    return chosen
