"""A scale for each batch."""

import itertools

import numpy as np
from numpy.typing import NDArray

from keras_buckets.arrays import IntArray


def scaled(sizes: IntArray, scale: float | NDArray[np.float64]) -> IntArray:
    """Sizes times one scale, or times a column of scales."""
    result: IntArray = np.maximum(sizes * scale + 0.5, 1).astype(np.int64)
    return result


def draw_scales(rng: np.random.Generator, scales: int, batches: int) -> IntArray:
    """The number of each batch's scale. The scales share an epoch as evenly as they can, so all epochs cost alike."""
    return rng.permutation(np.resize(rng.permutation(scales), batches))


def lead_with_unlike_scales(drawn: IntArray, leaders: IntArray, canvases: IntArray) -> None:
    """Swap into places 0 and 1 scales at which those two batches differ on every axis that can vary.

    `canvases` is (scales, shapes, 2), and `leaders` is the same for the shapes of the first two batches. On TensorFlow,
    Keras freezes each axis on which they agree.
    """
    varies = (canvases != canvases[0, 0]).any(axis=(0, 1))
    pairs = (drawn[:2].tolist(), *itertools.product(range(len(canvases)), repeat=2))
    pair = next((pair for pair in pairs if ((leaders[pair[0], 0] != leaders[pair[1], 1]) == varies).all()), ())
    for place, scale in enumerate(pair):
        other = place + int(np.argmax(drawn[place:] == scale))
        drawn[other], drawn[place] = drawn[place], scale
