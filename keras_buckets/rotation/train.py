"""The rotation network in Keras, and teaching it a user's upright pages.

The saved one does what `scoring` does. It holds only Keras's own layers, so that it opens without this package.
"""

import functools
import json
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import keras
import numpy as np
import pandas as pd
from keras import layers, ops

import keras_buckets as kb
from keras_buckets.files import write_bytes
from keras_buckets.index.split import ANGLES
from keras_buckets.rotation import THRESHOLD, augment, scoring
from keras_buckets.rotation.augment import CROPS_IN_A_WINDOW
from keras_buckets.rotation.scoring import MAX_SIDE, PLACES, STEP, TILE, TILES, TURNS, Scorer, Weights, softmax

_LAST = {"data_format": "channels_last"}
_CROPS, _PAGES_IN_A_STEP = 40_000, 32  # The default number of epochs gives about this many crops.
_MOST_DEFAULT_EPOCHS, _MOST_TO_CALIBRATE, _MOST_WRONG = 150, 100, 0.01
_RATE = 6e-4  # A higher one makes the model forget the scripts that the user's pages lack.
_PAGES: dict[str, Any] = {"y_col": "rotation", "class_names": list(ANGLES), "pad_value": augment.PAPER}
_PAGES |= {"color_mode": "grayscale", "data_format": "channels_last"}
Say = Callable[[str], None]


class TurnedConvolution(layers.Layer):
    """A convolution whose output has `filters` channels for each of the four turns."""

    def __init__(self, filters: int, side: int, stride: int, **options: Any) -> None:
        super().__init__(**options)
        self.filters, self.side, self.stride = filters, side, stride

    def build(self, shape: tuple[int, ...]) -> None:
        self.kernel = self.add_weight((self.side**2 * shape[-1], self.filters), "he_normal")
        self.bias = self.add_weight((self.filters,), "zeros")
        self._places = scoring.turned_copies(self.kernel.shape, self.side)

    def call(self, x: Any) -> Any:
        kernel = ops.take(ops.reshape(self.kernel, [-1]), self._places)
        return ops.conv(x, kernel, self.stride, **_LAST) + ops.tile(self.bias, [TURNS])


def _ink_of(tiles: Any) -> Any:
    """Grey tiles with their paper near 0 and their ink positive, whichever of the two is the darker."""
    offsets = tiles - ops.mean(tiles, axis=(1, 2), keepdims=True)
    squares = ops.square(offsets)
    side = ops.sign(ops.mean(squares * offsets, axis=(1, 2), keepdims=True))
    return offsets * (
        side / (ops.power(ops.mean(ops.square(squares), axis=(1, 2), keepdims=True), 0.25) + scoring.FAINTEST)
    )


def new_network(dtype: str = "float32") -> keras.Model:
    """Takes the crops that `augment.stacked_crops` gives, and scores the four angles at each of their places."""
    stacks = keras.Input((CROPS_IN_A_WINDOW * TILE, TILE, 1))
    x = _ink_of(ops.reshape(stacks, (-1, TILE, TILE, 1)))
    for sizes in scoring.CONVOLUTIONS[:-1]:
        x = layers.ReLU(dtype=dtype)(TurnedConvolution(*sizes, dtype=dtype)(x))
    scores = TurnedConvolution(*scoring.CONVOLUTIONS[-1], dtype="float32")(x)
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
    differences = (
        pages[:, : -1 : scoring.SAMPLED, : -1 : scoring.SAMPLED] - pages[:, 1 :: scoring.SAMPLED, 1 :: scoring.SAMPLED]
    )
    edges, side = ops.minimum(ops.square(differences), float(scoring.CLEAR_EDGE**2)), STEP // scoring.SAMPLED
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
    return scoring.PICTURE * ops.sum(
        ops.minimum(spreads / scoring.CONTRAST, 1.0) * ops.relu(1 - skews / scoring.SKEWNESS), 1, keepdims=True
    )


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
    shares = ops.power(ops.max(chances, axis=-1, keepdims=True) - 1 / TURNS, scoring.POWER)
    total = ops.maximum(ops.sum(shares, axis=1) + scoring.DOUBT, _weight_of_pictures(tiles[:, :, ::3, ::3]))
    mean = ops.sum(shares * chances, axis=1) / total
    model = keras.Model(scaled[0], layers.Dense(TURNS, "softmax", use_bias=False)(mean))
    model.layers[-1].set_weights([weights.sharpness * np.eye(TURNS)])
    return model


@dataclass(frozen=True)
class Recipe:
    """How to train. `crop_epochs=None` chooses a number that suits the number of pages."""

    work: Path
    max_side: int = MAX_SIDE
    crop_epochs: int | None = None
    seed: int = 0


def crops_of(pages: pd.DataFrame, recipe: Recipe, scale: float = 1) -> kb.BucketSequence:
    """Worn crops of upright pages, which are decoded once into the work folder."""
    table, pack = kb.assign_batches(pages.assign(rotation=0), batch_size=None), recipe.work / "pages.pack"
    kb.build_pack(table, pack, color_mode="grayscale", max_side=recipe.max_side)
    options: dict[str, Any] = {"max_side": recipe.max_side, "pack": pack, "crop": (augment.WINDOW, augment.WINDOW)}
    options["transform"] = functools.partial(augment.stacked_crops, scale=scale)
    options |= {"output_size": (augment.CROPS_IN_A_WINDOW * TILE, TILE), "map_batch": augment.label_each_place}
    options |= {"batch_size": _PAGES_IN_A_STEP, "seed": recipe.seed, "use_multiprocessing": True}
    return kb.BucketSequence(table, label_mode="categorical", **options, **_PAGES)


def fit(network: keras.Model, crops: kb.BucketSequence, epochs: int, rate: float, optimizer: Any, say: Say) -> None:
    """Train with the class `optimizer`. The learning rate rises to `rate`, and then falls to zero."""
    steps, start = epochs * len(crops), time.perf_counter()
    rising = max(steps // 50, 1)
    rates = keras.optimizers.schedules.CosineDecay(0.0, max(steps - rising, 1), warmup_target=rate, warmup_steps=rising)
    network.compile(optimizer(rates), keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.01))

    def report(epoch: int, logs: dict[str, float]) -> None:
        if (epoch + 1) % -(-epochs // 10) == 0:
            say(f"  epoch {epoch + 1}/{epochs}: loss {logs['loss']:.3f}, after {time.perf_counter() - start:.0f} s")

    with crops:
        network.fit(crops, epochs=epochs, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=report)])


def _harder_copies(page: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """A grey page, and three copies that are harder to judge: worn, a strip of a few lines, and shrunk. Validation
    pages resemble the training pages, so on them alone a model would be made too sure of other collections."""
    yield page
    yield augment.worn(page, rng)
    height = max(int(len(page) * rng.uniform(0.05, 0.15)), 1)
    top = rng.integers(len(page) - height + 1)
    yield augment.worn(page[top : top + height], rng)
    size = np.ceil(np.array(page.shape[::-1]) * rng.uniform(0.3, 0.6)).astype(int)
    yield augment.worn(cv2.resize(page, size.tolist(), interpolation=cv2.INTER_AREA), rng)


def best_sharpness(scores: np.ndarray, *, most: float) -> float:
    """The greatest factor on the `scores` of upright pages, up to `most`, with which fewer than `_MOST_WRONG` of the
    answers that reach `THRESHOLD` are wrong. A few easy pages thus never make a model surer than it came."""
    factors = np.linspace(most, 0, 50)
    sure = softmax(factors[:, None, None] * scores).max(axis=2) >= THRESHOLD
    wrong = (sure & (scores.argmax(axis=1) != 0)).sum(axis=1) / np.maximum(sure.sum(axis=1), 1)
    return float(factors[np.argmax(wrong < _MOST_WRONG)])


def trained_weights(pages: pd.DataFrame, recipe: Recipe, say: Say) -> Weights:
    """A tenth of the pages, and at most a hundred, serve to calibrate the model and not to train it."""
    keras.utils.set_random_seed(recipe.seed)
    pages, validation = kb.split_index(pages, test_size=min(0.1, _MOST_TO_CALIBRATE / len(pages)), seed=recipe.seed)
    shipped, network, epochs = Weights.read(), new_network(), recipe.crop_epochs
    network.set_weights(shipped.arrays)
    if epochs is None:
        epochs = min(-(-_CROPS // (augment.CROPS_IN_A_WINDOW * len(pages))), _MOST_DEFAULT_EPOCHS)
    if epochs:
        say(f"Training on crops of {len(pages):,} pages")
        fit(network, crops_of(pages, recipe), epochs, _RATE, keras.optimizers.Adam, say)
    say(f"Calibrating on {len(validation):,} pages")
    weights = Weights(network.get_weights(), shipped.sharpness, recipe.max_side)
    rng = np.random.default_rng(recipe.seed)
    images = kb.ImageDataset(validation, label_mode=None, color_mode="grayscale", max_side=recipe.max_side)
    copies = (copy for row in range(len(images)) for copy in _harder_copies(images[row][:, :, 0], rng))
    scores = np.array(list(map(Scorer(weights).scores, copies)))
    return weights._replace(sharpness=best_sharpness(scores, most=shipped.sharpness))


def save(weights: Weights, path: Path) -> None:
    """Write a Keras model and its config. The model's file also holds the plain weights, for a `fix` without Keras."""
    sample = kb.build_index([np.zeros((1, 1), np.uint8)]).assign(rotation=0)
    config = kb.BucketLoader(sample, max_side=weights.max_side, batch_size=1, shuffle=False, **_PAGES)
    write_bytes(str(path.with_suffix(".buckets.json")), json.dumps(config.get_config(), indent=2).encode())
    unfinished = path.with_suffix(".partial.keras")
    page_model(weights).save(unfinished)
    with zipfile.ZipFile(unfinished, "a") as archive, archive.open(scoring.SHIPPED.name, "w") as member:
        weights.write(member)
    unfinished.replace(path)
