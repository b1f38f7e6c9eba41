"""Train a fully convolutional net to tell how far a page is turned, test it, and save it.

    python scripts/train_rotation.py                 # on forms that it renders
    python scripts/train_rotation.py --pages scans/  # on your own pages, which must all be upright

A pages.csv in that folder, with the columns filename and split (train or test), gives the split. Otherwise a
fifth of the pages is held out. The model's config is written beside it, for `keras-buckets predict`.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import cv2
import keras
import numpy as np
import pandas as pd
from forms import render_forms

import keras_buckets as kb
from keras_buckets.errors import counted
from keras_buckets.files import write_bytes

CROP = 96
PAPER = 255
# Filters, kernel size and stride. Crops teach the shapes of letters, which needs fine strides and a small view.
# Whole pages can afford less resolution, and teach layout too.
CROP_NET = [(24, 6, 3), (32, 3, 2), (48, 3, 2), (64, 3, 1)]
PAGE_NET = [(24, 6, 4), (32, 3, 2), (48, 3, 2), (64, 3, 2), (64, 3, 1)]


def build_model(convolutions: list[tuple[int, int, int]]) -> keras.Model:
    """Takes grey pages of any size, as uint8. The input's shape has no batch axis."""
    pages = keras.Input((None, None, 1))
    x = keras.layers.Rescaling(-1 / PAPER, offset=1)(pages)  # Ink is 1, so paper and padding are 0.
    for filters, kernel, stride in convolutions:
        x = keras.layers.Conv2D(filters, kernel, stride, padding="same", use_bias=False)(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(x))
    x = keras.layers.GlobalAveragePooling2D()(x)
    return keras.Model(pages, keras.layers.Dense(4, activation="softmax")(x))


def random_crop(image: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A square of the page at a random scale and contrast; of two places, the one with more print."""
    side = min(int(CROP * np.exp(rng.uniform(-0.3, 0.35))), *image.shape[:2])
    corners = rng.integers(np.array(image.shape[:2]) - side + 1, size=(2, 2))
    crop = max((image[y : y + side, x : x + side] for y, x in corners), key=lambda part: part[::6, ::6].std())
    crop = cv2.resize(crop, (CROP, CROP), interpolation=cv2.INTER_LINEAR)
    return {"image": vary_ink(crop, rng)["image"]}


def nudge(image: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The whole page, moved by a few pixels, at a random contrast."""
    return vary_ink(np.roll(image, rng.integers(-6, 7, 2), (0, 1)), rng)


def vary_ink(image: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Fainter or bolder print."""
    shades = np.linspace(0, 1, 256) ** np.exp(rng.uniform(-0.5, 0.7))
    return {"image": cv2.LUT(image, np.rint(PAPER - (1 - shades) * PAPER * rng.uniform(0.7, 1)).astype(np.uint8))}


class TimedSequence(kb.BucketSequence):
    """Counts the time spent waiting for batches. Where Keras prefetches, the model waits less than that."""

    waited = 0.0

    def __getitem__(self, index: int) -> Any:
        start = time.perf_counter()
        batch = super().__getitem__(index)
        self.waited += time.perf_counter() - start
        return batch


def compile_model(model: keras.Model, *, steps: int, rate: float) -> None:
    """Adam, warmed up to `rate` and decayed to zero."""
    warmup = max(steps // 20, 1)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, max(steps - warmup, 1), warmup_target=rate, warmup_steps=warmup
    )
    model.compile(keras.optimizers.Adam(schedule), "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])


def train(model: keras.Model, name: str, pages: TimedSequence, *, epochs: int, rate: float) -> None:
    """One stage of training."""
    compile_model(model, steps=epochs * len(pages), rate=rate)

    def report(epoch: int, logs: dict[str, float]) -> None:
        if (epoch + 1) % max(epochs // 10, 1) == 0:
            print(
                f"  epoch {epoch + 1}/{epochs}: loss {logs['loss']:.3f}, accuracy {logs['accuracy']:.1%}",
                flush=True,
            )

    summary = pages.summary()
    print(
        f"{name}: {summary.batches} batches in {counted(summary.shapes, 'shape')}, {summary.fill:.0%} full", flush=True
    )
    start = time.perf_counter()
    with pages:
        model.fit(pages, epochs=epochs, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=report)])
    seconds = time.perf_counter() - start
    print(
        f"  {epochs * summary.rows / seconds:,.0f} images/s, {pages.waited / seconds:.1%} of the time waiting for data"
    )


def split_pages(folder: Path, *, validate: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The pages to train on and those held out. With `validate`, both come from the training pages."""
    listed = folder / "pages.csv"
    pages = kb.build_index(folder, labels=listed if listed.exists() else None)
    if "split" not in pages.columns:
        training, held_out = kb.split_index(pages, test_size=0.2)
    elif set(pages["split"]) == {"train", "test"}:
        training, held_out = (pages[pages["split"] == side] for side in ("train", "test"))
    else:
        raise kb.InputError(f"The column split in {listed} must hold train and test, not {set(pages['split'])}.")
    return kb.split_index(training, test_size=0.2) if validate else (training, held_out)


def shape_baseline(training: pd.DataFrame, held_out: pd.DataFrame) -> float:
    """The accuracy of the commonest answer among training pages that are as wide or as tall."""
    answers = training.groupby(training["width"] > training["height"])["rotation"].agg(lambda each: each.mode()[0])
    return float(((held_out["width"] > held_out["height"]).map(answers) == held_out["rotation"]).mean())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--pages", type=Path, help="a folder of upright pages; without it, forms are rendered")
    add("--out", type=Path, default=Path("rotation.keras"), help="the model to write (rotation.keras)")
    add("--work", type=Path, default=Path("work"), help="a folder for the pack and rendered forms (work)")
    add("--whole-pages", action="store_true", help="train on whole pages alone, with no crops")
    add("--crop-epochs", type=int, help="epochs on random crops (110; 60 on rendered forms)")
    add("--page-epochs", type=int, help="epochs on whole pages (1; 30 with --whole-pages)")
    add("--max-side", type=int, help="shrink pages to this long side (900; 512 with --whole-pages)")
    add("--forms", type=int, default=400, help="how many forms to render (400)")
    add(
        "--validate",
        action="store_true",
        help="for choosing settings: score a fifth of the training pages instead",
    )
    add("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.out.suffix != ".keras":
        parser.error("--out must end in .keras")
    if arguments.crop_epochs is None:
        arguments.crop_epochs = 0 if arguments.whole_pages else 110 if arguments.pages else 60
    if arguments.page_epochs is None:
        arguments.page_epochs = 30 if arguments.whole_pages else 1
    if arguments.max_side is None:
        arguments.max_side = 512 if arguments.whole_pages else 900
    return arguments


def main() -> None:
    arguments, start = parse_arguments(), time.perf_counter()
    keras.utils.set_random_seed(arguments.seed)
    folder = arguments.pages or render_forms(arguments.work / f"forms_{arguments.forms}", arguments.forms)[0].parent
    training, held_out = map(kb.add_rotations, split_pages(folder, validate=arguments.validate))
    print(f"{len(training) // 4} pages to train on and {len(held_out) // 4} held out, each at four angles")

    pack = arguments.work / "pages.pack"
    pixels = {"color_mode": "grayscale", "max_side": arguments.max_side}
    kb.build_pack(pd.concat([training, held_out]), pack, **pixels)
    common = {
        "y_col": "rotation",
        "pack": pack,
        "seed": arguments.seed,
        "use_multiprocessing": True,
        **pixels,
    }
    model = build_model(PAGE_NET if arguments.whole_pages else CROP_NET)
    if arguments.crop_epochs:
        crops = TimedSequence(
            training,
            batch_size=32,
            transform=random_crop,
            output_size=(CROP, CROP),
            remainder="fill",
            **common,
        )
        train(model, "crops", crops, epochs=arguments.crop_epochs, rate=4e-3)
    whole = {"max_shapes": 8, "pad_value": PAPER, "remainder": "fill"}
    pages = TimedSequence(
        training, batch_size=16, transform=nudge if arguments.whole_pages else None, **whole, **common
    )
    if arguments.page_epochs:
        train(model, "whole pages", pages, epochs=arguments.page_epochs, rate=5e-5 if arguments.crop_epochs else 4e-3)

    with pages.like(held_out, pack=pack, transform=None) as unseen:
        result = unseen.predict_table(model)
    side = "validation" if arguments.validate else "test"
    print(pd.crosstab(result["rotation"], result["predicted"]).reindex(columns=pages.class_names, fill_value=0))
    print(f"shape-only baseline: {shape_baseline(training, held_out):.1%}")
    print(f"{side} accuracy: {(result['predicted'] == result['rotation']).mean():.1%}")

    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    unfinished = arguments.out.with_suffix(".partial.keras")
    model.save(unfinished)
    unfinished.replace(arguments.out)
    write_bytes(str(arguments.out.with_suffix(".buckets.json")), json.dumps(unseen.get_config(), indent=2).encode())
    print(f"saved {arguments.out}, after {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    try:
        main()
    except kb.InputError as error:
        raise SystemExit(f"error: {error}") from None
