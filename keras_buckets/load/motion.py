"""Telling whether a transform moves pixels, by what it does to one bright pixel on a black image."""

from typing import Any

import numpy as np

from keras_buckets.arrays import Array

TRIALS = 8


def _place(size: tuple[int, ...]) -> tuple[int, int]:
    """No mirror and no turn leaves this place where it is."""
    return size[0] // 5, size[1] // 3


def marked(like: Array, value: Any = None) -> Array:
    """A black (height, width, channels) with the mark, which is white unless it has a `value`."""
    pixels = np.zeros_like(like)
    pixels[_place(like.shape)] = value or (np.iinfo(like.dtype).max if like.dtype.kind in "iu" else 255)
    return pixels


def has_moved(size: tuple[int, ...], with_mark: Array, without: Array) -> bool:
    """Compare what one draw made of an image of this `size` with the mark and without it. Blur does not count."""
    if not with_mark.shape[:2] == without.shape[:2] == size[:2]:
        return True
    change = np.abs(np.nan_to_num(with_mark.astype(np.float32) - without)).reshape(*size[:2], -1).sum(axis=2)
    strong = change > change.max() / 2
    if strong[_place(size)] or not len(places := np.argwhere(strong)):
        return False
    return bool(np.ptp(places, axis=0).max() <= 8 and np.abs(places.mean(axis=0) - _place(size)).max() > 0.75)
