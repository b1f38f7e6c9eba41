"""The rotation of whole pages, with the same pixels for each page however it is batched."""

import functools
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common  # noqa: F401  (it makes the scripts importable)
import cv2
import keras
import numpy as np
import pandas as pd
import train_rotation

import keras_buckets as kb

# Filters, kernel size and stride: 84,000 parameters.
CONVOLUTIONS = [(16, 4, 4), (32, 3, 2), (48, 3, 2), (64, 3, 2), (64, 3, 1)]
BATCH_SIZE = 16
Curve = list[tuple[float, float]]  # After each epoch, the seconds of training so far and the accuracy.


def _resized(image: np.ndarray, factor: float) -> np.ndarray:
    size = np.maximum(np.rint(np.array(image.shape[1::-1]) * factor), 1).astype(int)
    return cv2.resize(image, tuple(size), interpolation=cv2.INTER_AREA)


def _padded(image: np.ndarray, side: int) -> np.ndarray:
    small = _resized(image, side / max(image.shape))
    spare = [side - length for length in small.shape]
    return np.pad(small, [(each // 2, each - each // 2) for each in spare], constant_values=train_rotation.PAPER)


# Each gives a page about `side` squared pixels.
WAYS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "8 shapes": lambda image, side: _resized(image, side / image.size**0.5),
    "squashed to a square": lambda image, side: cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA),
    "padded to a square": _padded,
}


@functools.cache
def tables(folder: Path, side: int, *, validate: bool) -> list[dict[str, pd.DataFrame]]:
    """The pages to train on and those held out, at four angles, for each way. All are shrunk from one larger copy."""
    found = []
    for pages in train_rotation.split_pages(folder, validate=validate):
        dataset = kb.ImageDataset(pages, label_mode=None, color_mode="grayscale", max_side=4 * side, verify=False)
        images = [dataset[row] for row in range(len(dataset))]
        found.append(
            {way: kb.add_rotations(kb.build_index([fit(each, side) for each in images])) for way, fit in WAYS.items()}
        )
    return found


def train(
    folder: Path,
    way: str,
    *,
    validate: bool,
    side: int,
    epochs: int,
    seed: int,
    rate: float,
    callbacks: Callable[[Any], list[Any]],
    batches_in_a_step: int = 1,
) -> Curve:
    """One run. A step always has `BATCH_SIZE` pages, which may come in several batches. Scoring is not timed."""
    warnings.simplefilter("ignore", kb.BucketsWarning)
    training, held_out = (each[way] for each in tables(folder, side, validate=validate))
    seq = kb.BucketSequence(
        training,
        y_col="rotation",
        color_mode="grayscale",
        area=side**2,
        max_shapes=8,
        shape_mode="resize",
        batch_size=BATCH_SIZE // batches_in_a_step,
        remainder="fill",
        cache="1GB",
        workers=1,
        seed=seed,
    )
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    model, steps = train_rotation.build_model(CONVOLUTIONS), epochs * len(seq) // batches_in_a_step
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 20, warmup_target=rate, warmup_steps=steps // 20
    )
    optimizer = keras.optimizers.Adam(
        schedule, gradient_accumulation_steps=batches_in_a_step if batches_in_a_step > 1 else None
    )
    model.compile(optimizer, "sparse_categorical_crossentropy")
    curve: Curve = []

    def score(*_: Any) -> None:
        nonlocal start
        seconds = time.perf_counter() - start
        result = unseen.predict_table(model)
        curve.append((seconds, float((result["predicted"] == result["rotation"]).mean())))
        start = time.perf_counter() - seconds

    with seq, seq.like(held_out) as unseen:
        start, scoring = time.perf_counter(), keras.callbacks.LambdaCallback(on_epoch_end=score)
        model.fit(seq, epochs=epochs, verbose=0, callbacks=[*callbacks(seq), scoring])
        curve.pop()
        score()  # A callback may change the model when training ends.
    return curve
