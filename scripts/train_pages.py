"""Learn how far pages are turned, each at its own size: index, pickle, generator, workers, `fit` and a test score.

    python scripts/train_pages.py [--pages DIR]

DIR holds upright pages. A pages.csv in it may give each filename a split, train or test. Without DIR, forms are
rendered.
"""

import argparse
import tempfile
from pathlib import Path

import keras
from keras import layers

import keras_buckets as kb


def build_model() -> keras.Model:
    pages = keras.Input((None, None, 1))
    x = layers.Rescaling(-1, offset=1)(pages)  # Ink becomes 1, and paper 0.
    for filters, kernel, stride in [(16, 4, 4), (32, 3, 2), (48, 3, 2), (64, 3, 2), (64, 3, 1)]:
        x = layers.Conv2D(filters, kernel, stride, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    return keras.Model(pages, layers.Dense(4, activation="softmax")(layers.GlobalAveragePooling2D()(x)))


def main(folder: Path, work: Path, epochs: int, seed: int) -> None:
    listed = folder / "pages.csv"
    pages = kb.build_index(folder, labels=listed if listed.exists() else None)
    if "split" in pages.columns:
        train, test = pages[pages["split"] == "train"], pages[pages["split"] == "test"]
    else:
        train, test = kb.split_index(pages, test_size=0.2)
    kb.write_index(kb.add_rotations(train), work / "train.pkl")

    keras.utils.set_random_seed(seed)
    model = build_model()
    with kb.TrainingDataGenerator(
        work / "train.pkl", batch_size=16, max_side=224, workers=2, use_multiprocessing=True, cache="1GB"
    ) as generator:
        rate = keras.optimizers.schedules.CosineDecay(0.003, epochs * len(generator))
        model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
        log = model.fit(generator, epochs=epochs, verbose=2).history["accuracy"][-1]
        with generator.like(kb.add_rotations(test)) as unseen:
            result = unseen.predict_table(model)
    right = result["predicted"] == result["rotation"]
    print(f"training accuracy {log:.1%}, test accuracy {right.mean():.1%} on {len(test)} pages at four angles")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pages", type=Path, help="a folder of upright pages")
    parser.add_argument("--forms", type=int, default=200, help="the forms to render if no pages are given (200)")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.pages is None:
            from forms import render_forms

            arguments.pages = render_forms(Path(scratch) / "forms", arguments.forms)[0].parent
        main(arguments.pages, Path(scratch), arguments.epochs, arguments.seed)
