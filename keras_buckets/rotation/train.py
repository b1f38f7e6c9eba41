"""Teaching the shipped rotation model a user's upright pages."""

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

import keras_buckets as kb
from keras_buckets.files import write_bytes
from keras_buckets.index.derive import ANGLES
from keras_buckets.rotation import THRESHOLD, augment
from keras_buckets.rotation.network import new_network, page_model
from keras_buckets.rotation.scoring import MAX_SIDE, SHIPPED, TILE, Scorer, Weights, softmax

_CROPS, _PAGES_IN_A_STEP = 40_000, 32  # The default number of epochs gives about this many crops.
_MOST_DEFAULT_EPOCHS, _MOST_TO_CALIBRATE, _MOST_WRONG = 150, 100, 0.01
_RATE = 6e-4  # A higher one makes the model forget the scripts that the user's pages lack.
_PAGES: dict[str, Any] = {"y_col": "rotation", "class_names": list(ANGLES), "pad_value": augment.PAPER}
_PAGES |= {"color_mode": "grayscale", "data_format": "channels_last"}
Say = Callable[[str], None]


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
    with zipfile.ZipFile(unfinished, "a") as archive, archive.open(SHIPPED.name, "w") as member:
        weights.write(member)
    unfinished.replace(path)
