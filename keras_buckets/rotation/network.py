"""The network that is trained.

Every filter exists in four turned copies that share their weights. Turning a page therefore only moves the four scores
round by one place. So the network can learn from upright pages alone, what it learns of one angle holds for all four,
and blank paper gets four equal scores.
"""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_buckets.rotation.augment import CROP, CROPS_IN_A_WINDOW, PAPER

TURNS = 4
# The filters (before they are turned), the kernel's side and the stride. Together they see 48 pixels at a time.
CONVOLUTIONS = [(8, 6, 3), (12, 3, 2), (24, 3, 2), (48, 3, 2), (48, 1, 1)]
_FIRST_NORMALISED = 2  # Normalising the large outputs of earlier layers would make training take 60% longer.
_MARGIN = 24  # Paper that is put around a page, so that the smallest one fills the network's view.
_LAST = {"data_format": "channels_last"}


class TurnedConvolution(layers.Layer):
    """A convolution whose output has `filters` channels for each of the four turns."""

    def __init__(self, filters: int, side: int, stride: int, **options: Any) -> None:
        super().__init__(**options)
        self.filters, self.side, self.stride = filters, side, stride

    def build(self, shape: tuple[int, ...]) -> None:
        spread = keras.initializers.RandomNormal(stddev=(self.side**2 * shape[-1]) ** -0.5)
        self.kernel = self.add_weight((self.side, self.side, shape[-1], self.filters), spread)
        self.bias = self.add_weight((self.filters,), "zeros")
        places = np.arange(np.prod(self.kernel.shape)).reshape(self.kernel.shape)
        self._places = np.concatenate(
            [np.roll(np.rot90(places, turn), turn * (shape[-1] // TURNS), axis=2) for turn in range(TURNS)], axis=3
        )

    def whole_kernel(self) -> Any:
        """The kernel with its turned copies. A turned filter reads the channels that are turned as far.

        A filter that reads the page itself sums to zero, so that it ignores the shade of the paper.
        """
        kernel = self.kernel - ops.mean(self.kernel, axis=(0, 1)) if self.kernel.shape[2] == 1 else self.kernel
        return ops.take(ops.reshape(kernel, [-1]), self._places)

    def whole_bias(self) -> Any:
        """The bias, which is the same for all four turns."""
        return ops.tile(self.bias, [TURNS])

    def call(self, x: Any) -> Any:
        return ops.conv(x, self.whole_kernel(), self.stride, **_LAST) + self.whole_bias()


class SharedNormalization(layers.Layer):
    """BatchNormalization with the same statistics for all four turns of a filter."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.normalization = layers.BatchNormalization(momentum=0.9)
        self.normalization.build((None, shape[-1] // TURNS))

    def call(self, x: Any, training: bool | None = None) -> Any:
        rows = ops.reshape(x, (-1, x.shape[-1] // TURNS))
        return ops.reshape(self.normalization(rows, training=training), ops.shape(x))

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def factor_and_offset(self) -> tuple[np.ndarray, np.ndarray]:
        """What the layer does to each channel at inference."""
        gamma, beta, mean, variance = (np.tile(each, TURNS) for each in self.normalization.get_weights())
        factor = gamma / np.sqrt(variance + self.normalization.epsilon)
        return factor, beta - mean * factor


def _ink(pages: Any) -> Any:
    return layers.Rescaling(-1 / PAPER, offset=1)(pages)


def new_network() -> keras.Model:
    """Takes images of ink, from 0 for paper to 1, and gives the mean of the scores of all their places."""
    x = ink = keras.Input((None, None, 1))
    for number, (filters, side, stride) in enumerate(CONVOLUTIONS):
        x = TurnedConvolution(filters, side, stride)(x)
        x = layers.ReLU()(SharedNormalization()(x) if number >= _FIRST_NORMALISED else x)
    return keras.Model(ink, layers.GlobalAveragePooling2D(**_LAST)(TurnedConvolution(1, 1, 1)(x)))


def for_stacked_crops(network: keras.Model) -> keras.Model:
    """The network as a model that scores each of the crops that `augment.stacked_crops` gives."""
    stacks = keras.Input((CROPS_IN_A_WINDOW * CROP, CROP, 1))
    scores = network(ops.reshape(_ink(stacks), (-1, CROP, CROP, 1)))
    return keras.Model(stacks, ops.reshape(scores, (-1, CROPS_IN_A_WINDOW, TURNS)))


def for_whole_pages(network: keras.Model) -> keras.Model:
    """The network as a model that scores grey pages of any size."""
    pages = keras.Input((None, None, 1))
    return keras.Model(pages, network(layers.ZeroPadding2D(_MARGIN, **_LAST)(_ink(pages))))


def place_scorer(network: keras.Model) -> keras.Model:
    """The trained convolutions as ordinary layers, which give four scores for each place of an image of ink."""
    convolutions = [layer for layer in network.layers if isinstance(layer, TurnedConvolution)]
    scalings = [layer.factor_and_offset() for layer in network.layers if isinstance(layer, SharedNormalization)]
    unchanged = np.ones(1), np.zeros(1)
    scalings = [*[unchanged] * _FIRST_NORMALISED, *scalings, unchanged]
    x = ink = keras.Input((None, None, 1))
    for layer, (factor, offset) in zip(convolutions, scalings, strict=True):
        activation = None if layer is convolutions[-1] else "relu"
        plain = layers.Conv2D(TURNS * layer.filters, layer.side, layer.stride, activation=activation, **_LAST)
        x = plain(x)
        kernel, bias = map(ops.convert_to_numpy, (layer.whole_kernel(), layer.whole_bias()))
        plain.set_weights([kernel * factor, bias * factor + offset])
    return keras.Model(ink, x)
