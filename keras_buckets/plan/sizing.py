"""How large images are loaded: the sizing rule, and a scale for each batch. Sizes are rows of (height, width)."""

import itertools

import numpy as np

from keras_buckets.arrays import FloatArray, IntArray
from keras_buckets.options import PixelOptions


def sized(sizes: IntArray, options: PixelOptions, *, stored: bool = False) -> IntArray:
    """The sizes that the plan groups, or those at which the images are `stored`: decoded, cached and packed.

    A stored image is never enlarged, and it suits any `turn`, because its turned copies share its pixels.
    """
    if not options.resizes:
        return sizes
    long, short = sizes.max(axis=1, keepdims=True), sizes.min(axis=1, keepdims=True)
    if options.max_side is not None and not options.measures():
        long = np.maximum(long, options.max_side)
        return np.asarray(np.maximum((sizes * options.max_side + long // 2) // long, 1))
    ((kind, value),) = options.measures().items()
    side = sizes[:, :1] if kind == "height" and not stored else short  # After a quarter turn the width is the height.
    factors = np.sqrt(value / (long * short)) if kind == "area" else value / side
    factors = np.minimum(factors, (options.max_side or np.inf) / long)
    result = scaled(sizes, factors := np.minimum(factors, 1) if stored else factors)
    return np.where(factors == value / side, sizes * value // side, result) if options.round_down else result


def scaled(sizes: IntArray, scale: float | FloatArray) -> IntArray:
    return np.asarray(np.maximum(sizes * scale + 0.5, 1).astype(np.int64))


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
