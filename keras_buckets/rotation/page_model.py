"""The model that is saved, which judges a whole page by the tiles that hold the most print.

It is made of Keras's own layers and operations, so that it opens without this package, on any backend.
"""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_buckets.rotation.augment import PAPER
from keras_buckets.rotation.network import TURNS

_TILES = (24, 12, 6)  # So many tiles are read at the page's size, at half of it and at a quarter.
_STEP, _OVERLAP = 96, 12  # A tile is a square of a grid, with some more pixels on each side.
_SIDE = _STEP + 2 * _OVERLAP
_SAMPLED = 4  # To find the print, one pixel in so many is looked at, across and down.
_CLEAR_EDGE = 0.15  # A greater difference between neighbouring pixels counts for no more than this one.
_DOUBT = 10.0  # This much weight is given to no answer at all, so that a few specks cannot decide a blank page.
_LAST = {"data_format": "channels_last"}


def _flat(x: Any) -> Any:
    return layers.Flatten(**_LAST)(x)


def _sums(first: Any, second: Any) -> Any:
    """For each image, every number of `first` plus every number of `second`."""
    return _flat(ops.expand_dims(first, 2) + ops.expand_dims(second, 1))


def _width(images: Any) -> Any:
    """The width of each image, as a column. It is counted, because it is unknown while the model is built."""
    return ops.sum(ops.ones_like(images[:, 0], "int32"), axis=1)


def _print_in_each_square(padded: Any) -> Any:
    here, beside = (slice(_OVERLAP + shift, shift - _OVERLAP - _SAMPLED, _SAMPLED) for shift in (0, 1))
    edges = ops.minimum(ops.abs(padded[:, here, here] - padded[:, beside, beside]), _CLEAR_EDGE)
    return layers.AveragePooling2D(_STEP // _SAMPLED, **_LAST)(ops.square(edges))


def _busiest_tiles(ink: Any, count: int) -> Any:
    """The `count` tiles of each page that hold the most print. A page that has fewer gets blank ones."""
    padded = layers.ZeroPadding2D(((_OVERLAP, _SIDE),) * 2, **_LAST)(ink)
    grid = _print_in_each_square(padded)
    amounts, squares = ops.top_k(ops.pad(_flat(grid), ((0, 0), (0, count))), count)
    printed, width, columns = amounts > 0, _width(padded), _width(grid)
    corners = ops.where(printed, (squares // columns * width + squares % columns) * _STEP, 0)
    steps = ops.cumsum(ops.tile(ops.ones_like(width), (1, _SIDE)), axis=1) - 1
    pixels = ops.take_along_axis(_flat(padded), _sums(_sums(corners, steps * width), steps), axis=1)
    tiles = layers.Reshape((count, _SIDE, _SIDE))(pixels)
    return tiles * layers.Reshape((count, 1, 1))(ops.cast(printed, "float32"))


def _mean_of_the_surest(tiles: Any, scorer: keras.Model) -> Any:
    """The mean of a page's scores over all places of its tiles, in which those with a clear answer count most."""
    scores = scorer(ops.reshape(tiles, (-1, _SIDE, _SIDE, 1)))
    scores = ops.reshape(scores, (-1, tiles.shape[1] * scores.shape[1] * scores.shape[2], TURNS))
    weights = ops.square(ops.max(ops.softmax(scores), axis=-1, keepdims=True) - 1 / TURNS)
    return ops.sum(weights * scores, axis=1) / (ops.sum(weights, axis=1) + _DOUBT)


def _lead(scores: Any) -> Any:
    """How far the best of the four scores is ahead of the second."""
    ranked = ops.sort(scores, axis=-1)
    return ranked[:, -1:] - ranked[:, -2:-1]


def page_model(scorer: keras.Model) -> keras.Model:
    """A model that gives the probabilities of 0, 90, 180 and 270 degrees, made from a `network.place_scorer`.

    It scores a page at several scales, and the scale with the clearest answer counts most. The last layer multiplies
    the scores by a factor that `set_sharpness` sets.
    """
    pages, totals, weights = keras.Input((None, None, 1)), [], []
    # The padding then has the page's own shade, and makes no edge.
    ink = (ops.mean(pages, axis=(1, 2), keepdims=True) - pages) / PAPER
    for scale, count in enumerate(_TILES):
        ink = layers.AveragePooling2D(2, padding="same", **_LAST)(ink) if scale else ink
        scores = _mean_of_the_surest(_busiest_tiles(ink, count), scorer)
        weights.append(_lead(scores) + 1e-6)
        totals.append(weights[-1] * scores)
    mean = layers.Add()(totals) / layers.Add()(weights)
    model = keras.Model(pages, layers.Dense(TURNS, "softmax", use_bias=False)(mean))
    set_sharpness(model, 1)
    return model


def set_sharpness(model: keras.Model, factor: float) -> None:
    """Make a `page_model` more or less confident. Its answers stay the same."""
    model.layers[-1].set_weights([factor * np.eye(TURNS)])
