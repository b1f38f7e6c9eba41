"""A scale for each batch."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from keras_buckets.index.numbering import IntArray


def scaled(sizes: IntArray, scale: float | NDArray[np.float64]) -> IntArray:
    """Sizes times one scale, or times a column of scales."""
    result: IntArray = np.maximum(sizes * scale + 0.5, 1).astype(np.int64)
    return result


def draw_scales(rng: np.random.Generator, scales: int, batches: int) -> IntArray:
    """The number of each batch's scale. The scales share an epoch as evenly as they can, so all epochs cost alike."""
    return rng.permutation(np.resize(rng.permutation(scales), batches))


def unlike_scales(canvases: IntArray, shapes: Sequence[int], drawn: Sequence[int]) -> Sequence[int]:
    """Scales at which batches of two `shapes` differ on every axis that can vary; if possible, those `drawn`.

    `canvases` is (scales, shapes, 2). On TensorFlow, Keras freezes each axis on which its first two batches agree.
    """
    varies = (canvases != canvases[0, 0]).any(axis=(0, 1))
    for pair in (drawn, *itertools.product(range(len(canvases)), repeat=2)):
        if ((canvases[pair[0], shapes[0]] != canvases[pair[1], shapes[1]]) == varies).all():
            return pair
    return drawn
