"""The rotation network as Keras layers, for training."""

from typing import Any

import keras
from keras import layers, ops

from keras_buckets.rotation.augment import CROPS_IN_A_WINDOW
from keras_buckets.rotation.weights import CONVOLUTIONS, FAINTEST, PLACES, TILE, TURNS, turned_copies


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
        return ops.conv(x, kernel, self.stride, data_format="channels_last") + ops.tile(self.bias, [TURNS])


def ink_of(tiles: Any) -> Any:
    """Grey tiles with their paper near 0 and their ink positive, whichever of the two is the darker."""
    offsets = tiles - ops.mean(tiles, axis=(1, 2), keepdims=True)
    squares = ops.square(offsets)
    side = ops.sign(ops.mean(squares * offsets, axis=(1, 2), keepdims=True))
    return offsets * (side / (ops.power(ops.mean(ops.square(squares), axis=(1, 2), keepdims=True), 0.25) + FAINTEST))


def new_network(dtype: str = "float32") -> keras.Model:
    """Takes the crops that `augment.stacked_crops` gives, and scores the four angles at each of their places."""
    stacks = keras.Input((CROPS_IN_A_WINDOW * TILE, TILE, 1))
    x = ink_of(ops.reshape(stacks, (-1, TILE, TILE, 1)))
    for sizes in CONVOLUTIONS[:-1]:
        x = layers.ReLU(dtype=dtype)(TurnedConvolution(*sizes, dtype=dtype)(x))
    scores = TurnedConvolution(*CONVOLUTIONS[-1], dtype="float32")(x)
    return keras.Model(stacks, ops.reshape(scores, (-1, CROPS_IN_A_WINDOW * PLACES, TURNS)))
