"""The rotation of whole pages with a convolutional net, with the same pixels for each page however it is batched."""

import functools
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import keras
import numpy as np
import pandas as pd
from keras import layers
from timed_training import Curve, Run, Stopwatch

import keras_buckets as kb
from keras_buckets.feed.keras.batch_norm import FreezeBatchNorm
from keras_buckets.rotation.pages import split_pages

TITLE, SCORE, HIGHER_IS_BETTER = "Rotation of whole pages, at equal pixels", "accuracy", True
SHAPES, SQUASHED, PADDED = WAYS = "8 shapes", "squashed to a square", "padded to a square"
SHORTER: dict[str, float] = {}

# Filters, kernel size and stride: 84,000 parameters.
CONVOLUTIONS = [(16, 4, 4), (32, 3, 2), (48, 3, 2), (64, 3, 2), (64, 3, 1)]
BATCH_SIZE, PAPER = 16, 255
NONE, GROUPS, IN_FOUR, AVERAGES = "none", "GroupNormalization", "steps of four batches", "frozen at the moving averages"
SHIPPED = "measured, then frozen"
# The share of the epochs that pass before the callback acts.
AFTER = {"measured after training": 1, SHIPPED: 0.6, "measured, then frozen early": 0.2}
CURES = (NONE, IN_FOUR, AVERAGES, *AFTER)
RATES = (3e-3, 1e-2)

Fit = Callable[[np.ndarray, int], np.ndarray]


def settings(way: str) -> list[dict[str, Any]]:
    return [{"cure": cure, "rate": rate} for cure in (NONE, SHIPPED, GROUPS) for rate in RATES]


def _resized(image: np.ndarray, factor: float) -> np.ndarray:
    size = np.maximum(np.rint(np.array(image.shape[1::-1]) * factor), 1).astype(int)
    return cv2.resize(image, tuple(size), interpolation=cv2.INTER_AREA)


def to_long_side(image: np.ndarray, side: int) -> np.ndarray:
    return _resized(image, side / max(image.shape))


def _padded(image: np.ndarray, side: int) -> np.ndarray:
    small = to_long_side(image, side)
    spare = [side - length for length in small.shape]
    return np.pad(small, [(each // 2, each - each // 2) for each in spare], constant_values=PAPER)


# Each gives a page about `side` squared pixels.
FITS: dict[str, Fit] = {
    SHAPES: lambda image, side: _resized(image, side / image.size**0.5),
    SQUASHED: lambda image, side: cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA),
    PADDED: _padded,
}


@functools.cache
def _large_copies(folder: Path, *, validate: bool) -> list[list[np.ndarray]]:
    found = []
    for pages in split_pages(folder, validate=validate):
        dataset = kb.ImageDataset(pages, label_mode=None, color_mode="grayscale", max_side=1024, verify=False)
        found.append([dataset[row] for row in range(len(dataset))])
    return found


@functools.cache
def tables(folder: Path, fit: Fit, side: int, *, validate: bool) -> list[pd.DataFrame]:
    """The pages to train on and those held out, at four angles. Every way shrinks them from the same larger copy."""
    sides = _large_copies(folder, validate=validate)
    return [kb.add_rotations(kb.build_index([fit(image, side) for image in images])) for images in sides]


def build_model(cure: str) -> keras.Model:
    pages = keras.Input((None, None, 1))
    x = layers.Rescaling(-1 / PAPER, offset=1)(pages)
    for filters, kernel, stride in CONVOLUTIONS:
        normalisation = layers.GroupNormalization(8) if cure == GROUPS else layers.BatchNormalization(momentum=0.9)
        x = layers.ReLU()(normalisation(layers.Conv2D(filters, kernel, stride, padding="same", use_bias=False)(x)))
    return keras.Model(pages, layers.Dense(4, activation="softmax")(layers.GlobalAveragePooling2D()(x)))


def compile_model(model: keras.Model, steps: int, rate: float, batches_in_a_step: int = 1) -> None:
    """Adam, with a learning rate that rises to `rate` and then falls to zero."""
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 20, warmup_target=rate, warmup_steps=steps // 20
    )
    accumulated = batches_in_a_step if batches_in_a_step > 1 else None
    model.compile(
        keras.optimizers.Adam(schedule, gradient_accumulation_steps=accumulated), "sparse_categorical_crossentropy"
    )


def callbacks_for(cure: str, seq: kb.BucketSequence) -> list[Any]:
    if cure == AVERAGES:
        return [FreezeBatchNorm(list, 0.6)]
    return [seq.batch_norm_callback(after=AFTER[cure])] if cure in AFTER else []


def accuracy(model: keras.Model, seq: kb.BucketSequence) -> float:
    result = seq.predict_table(model)
    return float((result["predicted"] == result["rotation"]).mean())


def train(run: Run, options: Namespace) -> Curve:
    """A step always has `BATCH_SIZE` pages, which may come in several batches."""
    training, held_out = tables(options.pages, FITS[run.way], options.side, validate=run.validate)
    batches_in_a_step = 4 if run.get("cure") == IN_FOUR else 1
    seq = kb.BucketSequence(
        training,
        y_col="rotation",
        color_mode="grayscale",
        area=options.side**2,
        max_shapes=8,
        shape_mode="resize",
        batch_size=BATCH_SIZE // batches_in_a_step,
        remainder="fill",
        cache="1GB",
        workers=0,
        seed=run.seed,
    )
    model, steps = build_model(run.get("cure")), options.epochs * len(seq) // batches_in_a_step
    compile_model(model, steps, run.get("rate"), batches_in_a_step)

    def after_an_epoch(epoch: int, _: Any) -> None:
        if not run.validate and epoch + 1 < options.epochs:
            watch.add_point()

    with seq, seq.like(held_out) as unseen:
        watch = Stopwatch(lambda: accuracy(model, unseen))
        scoring = keras.callbacks.LambdaCallback(on_epoch_end=after_an_epoch)
        model.fit(seq, epochs=options.epochs, verbose=0, callbacks=[*callbacks_for(run.get("cure"), seq), scoring])
        watch.add_point()  # A callback may change the model when training ends, so the last point comes after it.
    return watch.curve
