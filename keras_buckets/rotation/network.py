"""The network that is trained, and the plain Keras model that is saved.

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
_SCALES = 3  # A page is judged at its size, at half of it and at a quarter.
_DOUBT = 10.0  # This much weight is given to no answer at all, so that a few specks cannot decide a blank page.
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
    ink, unchanged = keras.Input((None, None, 1)), (np.ones(1), np.zeros(1))
    scalings = [*[unchanged] * _FIRST_NORMALISED, *scalings, unchanged]
    x = layers.ZeroPadding2D(_MARGIN, **_LAST)(ink)
    for layer, (factor, offset) in zip(convolutions, scalings, strict=True):
        activation = None if layer is convolutions[-1] else "relu"
        plain = layers.Conv2D(TURNS * layer.filters, layer.side, layer.stride, activation=activation, **_LAST)
        x = plain(x)
        kernel, bias = map(ops.convert_to_numpy, (layer.whole_kernel(), layer.whole_bias()))
        plain.set_weights([kernel * factor, bias * factor + offset])
    return keras.Model(ink, x)


def _mean_of_the_surest(scores: Any) -> Any:
    """The mean of an image's scores over its places, in which those with a clear answer count most."""
    weights = ops.square(ops.max(ops.softmax(scores), axis=-1, keepdims=True) - 1 / TURNS)
    return ops.sum(weights * scores, axis=(1, 2)) / (ops.sum(weights, axis=(1, 2)) + _DOUBT)


def _lead(scores: Any) -> Any:
    """How far the best of the four scores is ahead of the second."""
    ranked = ops.sort(scores, axis=-1)
    return ranked[:, -1:] - ranked[:, -2:-1]


def page_model(network: keras.Model) -> keras.Model:
    """The model to save, made of Keras's own layers. It gives the probabilities of 0, 90, 180 and 270 degrees.

    It scores a page at several scales, and the scale with the clearest answer counts most. The last layer multiplies
    the scores by a factor that `set_sharpness` sets.
    """
    pages, scorer = keras.Input((None, None, 1)), place_scorer(network)
    ink, totals, weights = _ink(pages), [], []
    ink -= ops.mean(ink, axis=(1, 2), keepdims=True)  # The margin then has the page's own shade, and makes no edge.
    for scale in range(_SCALES):
        ink = layers.AveragePooling2D(2, padding="same", **_LAST)(ink) if scale else ink
        scores = _mean_of_the_surest(scorer(ink))
        weights.append(_lead(scores) + 1e-6)
        totals.append(weights[-1] * scores)
    mean = layers.Add()(totals) / layers.Add()(weights)
    model = keras.Model(pages, layers.Dense(TURNS, "softmax", use_bias=False)(mean))
    set_sharpness(model, 1)
    return model


def set_sharpness(model: keras.Model, factor: float) -> None:
    """Make a `page_model` more or less confident. Its answers stay the same."""
    model.layers[-1].set_weights([factor * np.eye(TURNS)])
