"""The rotation model in Keras: the network that is trained, and the model that is saved.

The saved one does what `scoring` does. It holds only Keras's own layers, so that it opens without this package.
"""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_buckets.rotation.augment import CROPS_IN_A_WINDOW
from keras_buckets.rotation.scoring import (
    CLEAR_EDGE,
    CONTRAST,
    CONVOLUTIONS,
    DOUBT,
    FAINTEST,
    PICTURE,
    PLACES,
    POWER,
    SAMPLED,
    SKEWNESS,
    STEP,
    TILE,
    TILES,
    TURNS,
    Weights,
    turned_copies,
)

_LAST = {"data_format": "channels_last"}


class TurnedConvolution(layers.Layer):
    """A convolution whose output has `filters` channels for each of the four turns."""

    def __init__(self, filters: int, side: int, stride: int, **options: Any) -> None:
        super().__init__(**options)
        self.filters, self.side, self.stride = filters, side, stride

    def build(self, shape: tuple[int, ...]) -> None:
        self.kernel = self.add_weight((self.side**2 * shape[-1], self.filters), "he_normal")
        self.bias = self.add_weight((self.filters,), "zeros")
        self._places = turned_copies(self.kernel.shape, self.side)

    def call(self, x: Any) -> Any:
        kernel = ops.take(ops.reshape(self.kernel, [-1]), self._places)
        return ops.conv(x, kernel, self.stride, **_LAST) + ops.tile(self.bias, [TURNS])


def _ink_of(tiles: Any) -> Any:
    """Grey tiles with their paper near 0 and their ink positive, whichever of the two is the darker."""
    offsets = tiles - ops.mean(tiles, axis=(1, 2), keepdims=True)
    squares = ops.square(offsets)
    side = ops.sign(ops.mean(squares * offsets, axis=(1, 2), keepdims=True))
    return offsets * (side / (ops.power(ops.mean(ops.square(squares), axis=(1, 2), keepdims=True), 0.25) + FAINTEST))


def new_network(dtype: str = "float32") -> keras.Model:
    """Takes the crops that `augment.stacked_crops` gives, and scores the four angles at each of their places."""
    stacks = keras.Input((CROPS_IN_A_WINDOW * TILE, TILE, 1))
    x = _ink_of(ops.reshape(stacks, (-1, TILE, TILE, 1)))
    for sizes in CONVOLUTIONS[:-1]:
        x = layers.ReLU(dtype=dtype)(TurnedConvolution(*sizes, dtype=dtype)(x))
    scores = TurnedConvolution(*CONVOLUTIONS[-1], dtype="float32")(x)
    return keras.Model(stacks, ops.reshape(scores, (-1, CROPS_IN_A_WINDOW * PLACES, TURNS)))


def _length(images: Any, axis: int) -> Any:
    """The height or width of each image, as a column. It is counted, since it is unknown while the model is built."""
    return ops.sum(ops.ones_like(images[:, :, 0] if axis == 1 else images[:, 0], "int32"), axis=1)


def _along_each_tile(squares: Any, length: Any) -> Any:
    """The rows or the columns of each tile, moved into the page."""
    starts = ops.maximum(ops.minimum(squares * STEP - (TILE - STEP) // 2, length - TILE), 0)
    steps = ops.cumsum(ops.tile(ops.ones_like(length), (1, TILE)), axis=1) - 1
    return ops.minimum(ops.expand_dims(starts, 2) + ops.expand_dims(steps, 1), ops.expand_dims(length - 1, 2))


def _busiest_tiles(pages: Any, count: int) -> Any:
    """The `count` tiles of each page that hold the most print. A page that has fewer gets blank ones."""
    differences = pages[:, :-1:SAMPLED, :-1:SAMPLED] - pages[:, 1::SAMPLED, 1::SAMPLED]
    edges, side = ops.minimum(ops.square(differences), float(CLEAR_EDGE**2)), STEP // SAMPLED
    grid = layers.AveragePooling2D(side, **_LAST)(layers.ZeroPadding2D(((0, side),) * 2, **_LAST)(edges))
    amounts, squares = ops.top_k(ops.pad(layers.Reshape((-1,))(grid), ((0, 0), (0, count))), count)
    height, width, across = _length(pages, 1), _length(pages, 2), _length(grid, 2)
    rows, columns = _along_each_tile(squares // across, height), _along_each_tile(squares % across, width)
    # This subtracts, because Keras 3.8 on TensorFlow would add along the tiles if there are as many pages as tiles.
    starts = (rows - ops.expand_dims(height - ops.cumsum(height, axis=0), 2)) * ops.expand_dims(width, 2)
    tiles = ops.take(ops.reshape(pages, (-1,)), ops.expand_dims(starts, 3) + ops.expand_dims(columns, 2), axis=0)
    return tiles * ops.reshape(ops.cast(amounts > 0, "float32"), (-1, count, 1, 1))


def _weight_of_pictures(samples: Any) -> Any:
    offsets = samples - ops.mean(samples, axis=(2, 3), keepdims=True)
    spreads = ops.sqrt(ops.mean(ops.square(offsets), axis=(2, 3)))
    skews = ops.abs(ops.mean(offsets * ops.square(offsets), axis=(2, 3))) / (spreads**3 + 1e-3)
    return PICTURE * ops.sum(ops.minimum(spreads / CONTRAST, 1.0) * ops.relu(1 - skews / SKEWNESS), 1, keepdims=True)


def page_model(weights: Weights) -> keras.Model:
    """A model that takes grey pages of any size, and gives the probabilities of 0, 90, 180 and 270 degrees."""
    scaled = [keras.Input((None, None, 1))]
    for _ in TILES[1:]:
        scaled.append(ops.floor(layers.AveragePooling2D(2, padding="same", **_LAST)(scaled[-1]) + 0.5))
    tiles = ops.concatenate(list(map(_busiest_tiles, scaled, TILES)), axis=1)
    x = _ink_of(ops.reshape(tiles, (-1, TILE, TILE, 1)))
    for kernel, bias, stride in weights.layers():
        activation = "softmax" if len(bias) == TURNS else "relu"
        x = (layer := layers.Conv2D(len(bias), len(kernel), stride, activation=activation, **_LAST))(x)
        layer.set_weights([kernel, bias])
    chances = ops.reshape(x, (-1, sum(TILES) * PLACES, TURNS))
    shares = ops.power(ops.max(chances, axis=-1, keepdims=True) - 1 / TURNS, POWER)
    total = ops.maximum(ops.sum(shares, axis=1) + DOUBT, _weight_of_pictures(tiles[:, :, ::3, ::3]))
    mean = ops.sum(shares * chances, axis=1) / total
    model = keras.Model(scaled[0], layers.Dense(TURNS, "softmax", use_bias=False)(mean))
    model.layers[-1].set_weights([weights.sharpness * np.eye(TURNS)])
    return model
