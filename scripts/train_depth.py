"""Learn the depth of each pixel of a photo, at the photo's own aspect.

    python scripts/train_depth.py [--frames DIR]

DIR holds NAME.color.jpg and NAME.depth.png, in millimetres, with 0 where the depth is unknown. Without it, pictures are
rendered. A fifth is held out.
"""

import argparse
import tempfile
from pathlib import Path

import keras
import numpy as np
import rendered
from keras import layers
from PIL import Image

import keras_buckets as kb


def build_model() -> keras.Model:
    images = keras.Input((None, None, 3))
    fine = layers.Conv2D(16, 3, 2, "same", activation="relu")(layers.Rescaling(1 / 128, -1)(images))
    coarse = layers.Conv2D(32, 3, 2, "same", activation="relu")(fine)
    coarse = layers.Conv2D(16, 3, padding="same", activation="relu")(coarse)
    metres = layers.Conv2D(1, 1)(fine + layers.UpSampling2D(2)(coarse))
    return keras.Model(images, layers.Rescaling(1000, 2000)(layers.UpSampling2D(2, interpolation="bilinear")(metres)))


def main(folder: Path, epochs: int) -> None:
    table = kb.build_index(sorted(folder.rglob("*.color.jpg")))
    table["depth"] = table["filename"].str.replace(".color.jpg", ".depth.png")
    training, test = kb.split_index(table, test_size=0.2)
    sizing = {"max_side": 128, "max_shapes": 2, "multiple_of": 4}
    seq = kb.BucketSequence(training, y_col="depth", label_mode="map", ignore_value=0, batch_size=4, **sizing)
    keras.utils.set_random_seed(0)
    model = build_model()
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-2, epochs * len(seq))), "mae")
    model.fit(seq, epochs=epochs, verbose=2)

    found = np.concatenate([each.ravel() for each in seq.like(test).predict(model, original_size=True)])
    true = np.concatenate([np.ravel(Image.open(name)) for name in test["depth"]])
    found, true = found[true > 0], true[true > 0]
    error, blind = (np.abs(guess - true).mean() for guess in (found, np.median(true)))
    print(f"mean error {error:.0f} mm; always giving the median depth scores {blind:.0f} mm")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frames", type=Path, help="a folder of NAME.color.jpg and NAME.depth.png")
    parser.add_argument("--count", type=int, default=100, help="pictures to render if none are given (100)")
    parser.add_argument("--epochs", type=int, default=15)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.frames or rendered.depths(Path(scratch), arguments.count), arguments.epochs)
