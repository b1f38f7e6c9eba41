"""Learn to enlarge images four times, from random windows of pairs. It is judged on whole images.

    python scripts/train_super_resolution.py [--pairs DIR]

DIR holds NAME_LR.png and NAME_HR.png, at any depth. Without it, forms are rendered. A third of the pairs is held out.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import cv2
import keras
import numpy as np
import pandas as pd
import rendered
from keras import layers

import keras_buckets as kb

FACTOR, WINDOWS = 4, 16  # Each epoch takes so many windows from each turn of each image.


def build_model() -> keras.Model:
    """It learns what to add to a bilinear enlargement."""
    small = keras.Input((None, None, 1))
    x = layers.Conv2D(32, 3, padding="same", activation="relu")(layers.Rescaling(2, -1)(small))
    for _ in range(3):
        x = x + layers.Conv2D(32, 3, padding="same", activation="relu")(x)
    detail = layers.Conv2DTranspose(1, FACTOR, FACTOR, kernel_initializer="zeros")(x)
    return keras.Model(small, layers.UpSampling2D(FACTOR, interpolation="bilinear")(small) + detail)


def mean_psnr(found: Any, sharp: Any) -> float:
    errors = [
        np.mean((one.clip(0, 1).reshape(other.shape) - other) ** 2) for one, other in zip(found, sharp, strict=True)
    ]
    return float(np.mean(-10 * np.log10(errors)))


def main(folder: Path, epochs: int) -> None:
    table = kb.build_index(sorted(folder.rglob("*_LR.png")))
    table["sharp"] = table["filename"].str.replace("_LR.png", "_HR.png")
    training, test = kb.split_index(table, test_size=1 / 3)
    pixels = {"color_mode": "grayscale", "rescale": 1 / 255}
    rows = pd.concat([kb.add_rotations(training)] * WINDOWS)
    seq = kb.BucketSequence(rows, y_col="sharp", label_mode="image", crop=(32, 32), batch_size=16, **pixels)
    keras.utils.set_random_seed(0)
    model = build_model()
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, epochs * len(seq))), "mse")
    model.fit(seq, epochs=epochs, verbose=2)

    whole = seq.like(test)
    small = whole.predict(lambda x: x)
    sharp = kb.BucketSequence(test["sharp"].tolist(), label_mode=None, shuffle=False, **pixels).predict(lambda x: x)
    bicubic, bilinear = (
        mean_psnr([cv2.resize(image, None, fx=FACTOR, fy=FACTOR, interpolation=how) for image in small], sharp)
        for how in (cv2.INTER_CUBIC, cv2.INTER_LINEAR)
    )
    ours, blind = mean_psnr(whole.predict(model), sharp), mean_psnr([0 * each + each.mean() for each in sharp], sharp)
    print(f"PSNR {ours:.2f} dB; bicubic scores {bicubic:.2f} dB, bilinear {bilinear:.2f} dB, one shade {blind:.2f} dB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=Path, help="a folder of NAME_LR.png and NAME_HR.png")
    parser.add_argument("--count", type=int, default=9, help="pairs to render if none are given (9)")
    parser.add_argument("--epochs", type=int, default=60)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.pairs or rendered.sharp_and_small(Path(scratch), arguments.count), arguments.epochs)
