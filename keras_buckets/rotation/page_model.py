"""The model that is saved, which judges a whole page by the tiles that hold the most print.

It is made of Keras's own layers and operations, so that it opens without this package, on any backend.
"""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_buckets.rotation.augment import PAPER
from keras_buckets.rotation.network import TURNS

_TILES = (16, 8, 4)  # So many tiles are read at the page's size, at half of it and at a quarter.
_STEP, _OVERLAP = 96, 12  # A tile is a square of a grid, with some more pixels on each side.
_SIDE = _STEP + 2 * _OVERLAP
_SAMPLED = 4  # To find the print, one pixel in so many is looked at, across and down.
_CLEAR_EDGE = 40.0  # A greater difference between neighbouring pixels counts for no more than this one.
_DOUBT = 20.0  # This much weight is given to no answer at all, so that a few specks cannot decide a blank page.
_SKEW_OF_PRINT = 1.2  # Nearly all printed pages have at least this skewness, and most photos have less than half of it.
_LAST = {"data_format": "channels_last"}


def _length(images: Any, axis: int) -> Any:
    """The height or width of each image, as a column. It is counted, since it is unknown while the model is built."""
    return ops.sum(ops.ones_like(images[:, :, 0] if axis == 1 else images[:, 0], "int32"), axis=1)


def _print_in_each_square(pages: Any) -> Any:
    """A grid that is high where many pixels differ from their diagonal neighbours."""
    differences = pages[:, :-1:_SAMPLED, :-1:_SAMPLED] - pages[:, 1::_SAMPLED, 1::_SAMPLED]
    edges, side = ops.square(ops.minimum(ops.abs(differences), _CLEAR_EDGE)), _STEP // _SAMPLED
    return layers.AveragePooling2D(side, **_LAST)(layers.ZeroPadding2D(((0, side),) * 2, **_LAST)(edges))


def _along_each_tile(squares: Any, length: Any) -> tuple[Any, Any]:
    """The rows or the columns of each tile, moved into the page, and ones for those that lay in it already."""
    steps = ops.cumsum(ops.tile(ops.ones_like(length), (1, _SIDE)), axis=1) - (1 + _OVERLAP)
    wanted = ops.expand_dims(squares * _STEP, 2) + ops.expand_dims(steps, 1)
    inside = ops.minimum(ops.maximum(wanted, 0), ops.expand_dims(length - 1, 2))
    return inside, ops.cast(ops.equal(wanted, inside), "float32")


def _busiest_tiles(pages: Any, shade: Any, count: int) -> Any:
    """The ink of the `count` tiles of each page that hold the most print. A page that has fewer gets blank ones.

    What lies outside the page gets the page's mean `shade`, so that it makes no edge.
    """
    grid, height, width = _print_in_each_square(pages), _length(pages, 1), _length(pages, 2)
    amounts, squares = ops.top_k(ops.pad(layers.Flatten(**_LAST)(grid), ((0, 0), (0, count))), count)
    across = _length(grid, 2)
    rows, real_rows = _along_each_tile(squares // across, height)
    columns, real_columns = _along_each_tile(squares % across, width)
    starts = (rows + ops.expand_dims(ops.cumsum(height, axis=0) - height, 2)) * ops.expand_dims(width, 2)
    tiles = ops.take(ops.reshape(pages, (-1,)), ops.expand_dims(starts, 3) + ops.expand_dims(columns, 2), axis=0)
    real_rows *= ops.expand_dims(ops.cast(amounts > 0, "float32"), 2) / PAPER
    return (shade - tiles) * ops.expand_dims(real_rows, 3) * ops.expand_dims(real_columns, 2)


def _mean_of_the_surest(tiles: Any, scorer: keras.Model) -> Any:
    """The mean of a page's scores over all places of its tiles, in which those with a clear answer count most."""
    scores = scorer(ops.reshape(tiles, (-1, _SIDE, _SIDE, 1)))
    scores = ops.reshape(scores, (-1, tiles.shape[1] * scores.shape[1] * scores.shape[2], TURNS))
    weights = ops.square(ops.max(ops.softmax(scores), axis=-1, keepdims=True) - 1 / TURNS)
    return ops.sum(weights * scores, axis=1) / (ops.sum(weights, axis=1) + _DOUBT)


def _likeness_to_print(tiles: Any) -> Any:
    """For each page, a factor that is 1 for print and falls towards 0 for a photo.

    Print is much paper and a little ink, so its shades are skewed to one side. Those of grass or fur are not, although
    the network can take such a texture for letters. Tiles of high contrast count most.
    """
    offsets = tiles - ops.mean(tiles, axis=(2, 3), keepdims=True)
    squares = ops.square(offsets)
    variances = ops.mean(squares, axis=(2, 3)) + 1e-8
    skews = ops.sum(ops.mean(squares * offsets, axis=(2, 3)) / variances, axis=1, keepdims=True)
    return ops.minimum(ops.abs(skews) / ops.sum(ops.sqrt(variances), axis=1, keepdims=True) / _SKEW_OF_PRINT, 1.0)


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
    scaled = [pages]
    for _ in _TILES[1:]:
        scaled.append(layers.AveragePooling2D(2, padding="same", **_LAST)(scaled[-1]))
    shade = ops.mean(scaled[-1], axis=(1, 2), keepdims=True)
    tiles = [_busiest_tiles(each, shade, count) for each, count in zip(scaled, _TILES, strict=True)]
    for each in tiles:
        scores = _mean_of_the_surest(each, scorer)
        weights.append(_lead(scores) + 1e-6)
        totals.append(weights[-1] * scores)
    mean = _likeness_to_print(tiles[0]) * layers.Add()(totals) / layers.Add()(weights)
    model = keras.Model(pages, layers.Dense(TURNS, "softmax", use_bias=False)(mean))
    set_sharpness(model, 1)
    return model


def set_sharpness(model: keras.Model, factor: float) -> None:
    """Make a `page_model` more or less confident. Its answers stay the same."""
    model.layers[-1].set_weights([factor * np.eye(TURNS)])
