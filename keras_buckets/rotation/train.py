"""Training and calibrating a rotation model on upright pages."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

import keras_buckets as kb
from keras_buckets.files import write_bytes
from keras_buckets.index.derive import ANGLES
from keras_buckets.rotation import augment, network
from keras_buckets.rotation.calibrate import best_sharpness, harder_copies
from keras_buckets.rotation.page_model import page_model, set_sharpness
from keras_buckets.rotation.rendered import render_pages

_CROPS, _CROPS_IN_A_STEP = 400_000, 64  # The default number of epochs gives about this many crops.
_MOST_DEFAULT_EPOCHS = 150
_MOST_RENDERED, _MOST_TO_CALIBRATE = 1200, 100
_PAGE_MULTIPLE = 16  # Pages are trimmed to multiples of this, so that they have fewer shapes.
_RATE, _FINE_TUNING_RATE = 6e-3, 5e-5


@dataclass(frozen=True)
class Recipe:
    """How to train. `crop_epochs=None` chooses a number that suits the number of pages."""

    work: Path
    max_side: int = 1200
    crop_epochs: int | None = None
    page_epochs: int = 0
    seed: int = 0


class _TimedSequence(kb.BucketSequence):
    """Counts the time spent waiting for batches. Where Keras prefetches, the model waits less than that."""

    waited = 0.0

    def __getitem__(self, index: int) -> Any:
        start = time.perf_counter()
        batch = super().__getitem__(index)
        self.waited += time.perf_counter() - start
        return batch


def _fit(model: keras.Model, seq: _TimedSequence, epochs: int, rate: float, say: Callable[[str], None]) -> None:
    """One stage of training. The learning rate rises to `rate`, and then falls to zero."""
    steps = epochs * len(seq)
    warm_up = max(steps // 20, 1)
    rates = keras.optimizers.schedules.CosineDecay(
        0.0, max(steps - warm_up, 1), warmup_target=rate, warmup_steps=warm_up
    )
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.02)
    model.compile(keras.optimizers.AdamW(rates, weight_decay=0.02), loss, metrics=["accuracy"])

    def report(epoch: int, logs: dict[str, float]) -> None:
        if (epoch + 1) % max(epochs // 10, 1) == 0:
            say(f"  epoch {epoch + 1}/{epochs}: loss {logs['loss']:.3f}, accuracy {logs['accuracy']:.1%}")

    start = time.perf_counter()
    with seq:
        callbacks = [seq.batch_norm_callback(after=0.8), keras.callbacks.LambdaCallback(on_epoch_end=report)]
        model.fit(seq, epochs=epochs, verbose=0, callbacks=callbacks)
    seconds = time.perf_counter() - start
    say(f"  {epochs * len(seq.table) / seconds:,.0f} pages/s, {seq.waited / seconds:.1%} of the time waiting for data")


def _upright(*tables: pd.DataFrame) -> pd.DataFrame:
    return kb.assign_batches(pd.concat(tables, ignore_index=True).assign(rotation=0), batch_size=None)


def trained_network(pages: pd.DataFrame, rendered: pd.DataFrame, recipe: Recipe, say: Callable[[str], None]) -> Any:
    """Train on crops of the pages and of the rendered ones, and then on the whole pages."""
    table, pack = _upright(pages, rendered), recipe.work / "pages.pack"
    kb.build_pack(table, pack, color_mode="grayscale", max_side=recipe.max_side)
    common: dict[str, Any] = {
        "y_col": "rotation",
        "label_mode": "categorical",
        "class_names": list(ANGLES),
        "color_mode": "grayscale",
        "data_format": "channels_last",
        "max_side": recipe.max_side,
        "pad_value": augment.PAPER,
        "pack": pack,
        "seed": recipe.seed,
        "use_multiprocessing": True,
    }
    model, epochs = network.new_network(), recipe.crop_epochs
    if epochs is None:
        epochs = min(-(-_CROPS // (augment.CROPS_IN_A_WINDOW * len(table))), _MOST_DEFAULT_EPOCHS)
    if epochs:
        say(f"Training on crops of {len(pages):,} pages and {len(rendered):,} rendered ones")
        crops = _TimedSequence(
            table,
            batch_size=_CROPS_IN_A_STEP // augment.CROPS_IN_A_WINDOW,
            crop=(augment.WINDOW, augment.WINDOW),
            transform=augment.stacked_crops,
            output_size=(augment.CROPS_IN_A_WINDOW * augment.CROP, augment.CROP),
            map_batch=augment.label_each_crop,
            **common,
        )
        _fit(network.for_stacked_crops(model), crops, epochs, _RATE, say)
    if recipe.page_epochs:
        say(f"Training on {len(pages):,} whole pages")
        whole = _TimedSequence(_upright(pages), batch_size=8, max_shapes=8, transform=augment.worn_page, **common)
        _fit(network.for_whole_pages(model), whole, recipe.page_epochs, _FINE_TUNING_RATE if epochs else _RATE, say)
    return model


def for_predicting(pages: pd.DataFrame, max_side: int) -> kb.BucketSequence:
    """The sequence that a trained model reads. Its config is saved with the model."""
    return kb.BucketSequence(
        pages if "rotation" in pages.columns else _upright(pages),
        y_col="rotation",
        class_names=list(ANGLES),
        color_mode="grayscale",
        data_format="channels_last",
        max_side=max_side,
        multiple_of=_PAGE_MULTIPLE,
        shape_mode="crop",
        pad_value=augment.PAPER,
        batch_size=1,  # One page already keeps the cores busy.
        shuffle=False,
    )


def _calibrate(model: keras.Model, pages: pd.DataFrame, rendered: list[str], recipe: Recipe) -> None:
    rng = np.random.default_rng(recipe.seed)
    images = kb.ImageDataset(pages, label_mode=None, color_mode="grayscale", max_side=recipe.max_side)
    copies = [copy for row in range(len(images)) for copy in harder_copies(images[row][:, :, 0], rng)]
    table = kb.build_index([*copies, *(Path(name).read_bytes() for name in rendered)])
    with for_predicting(table, recipe.max_side) as seq:
        probabilities = seq.predict(model)
    set_sharpness(model, best_sharpness(probabilities[: len(copies)], probabilities[len(copies) :]))


def _with_some_for_calibration(pages: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    return kb.split_index(pages, test_size=min(0.1, _MOST_TO_CALIBRATE / len(pages)), seed=seed)


def train_model(pages: pd.DataFrame, recipe: Recipe, say: Callable[[str], None]) -> keras.Model:
    """A calibrated model. A tenth of the pages, and at most a hundred, serve to calibrate it and not to train it."""
    keras.utils.set_random_seed(recipe.seed)
    pages, validation = _with_some_for_calibration(pages, recipe.seed)
    rendered = unseen = pages.iloc[:0]
    if recipe.crop_epochs != 0:
        files = render_pages(recipe.work / "rendered", min(2 * len(pages), _MOST_RENDERED))
        rendered, unseen = _with_some_for_calibration(kb.build_index(files), recipe.seed)
    model = page_model(network.place_scorer(trained_network(pages, rendered, recipe, say)))
    say(f"Calibrating on {len(validation):,} pages and {len(unseen):,} rendered ones")
    _calibrate(model, validation, unseen["filename"].tolist(), recipe)
    return model


def save(model: keras.Model, seq: kb.BucketSequence, path: Path) -> None:
    """Write the model, and beside it the config that `predict` and `fix` read."""
    write_bytes(str(path.with_suffix(".buckets.json")), json.dumps(seq.get_config(), indent=2).encode())
    unfinished = path.with_suffix(".partial.keras")
    model.save(unfinished)
    unfinished.replace(path)
