"""Make the weights that come with the package, from rendered pages alone.

    pip install ".[rotation-model]" && python scripts/rotation_model/train.py

It fetches fonts with apt-get and npm, so it needs Debian 12 and Node.js. It takes about an hour and a half on two
cores that can compute in bfloat16, and 9 GB in the work folder.
"""

import argparse
import functools
import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"  # It is the fastest for this network on a CPU.

from pages import render_pages

import keras_buckets as kb
from keras_buckets.files import atomic_write
from keras_buckets.rotation.scoring import SHIPPED, Weights

RATE, WEIGHT_DECAY = 0.006, 0.04
SCALE = 0.6  # The pages are rendered larger than the model is to read them, as a scanner sees more than it keeps.
# It sets the confidence alone, and changes no answer: a page is turned if one angle has 0.35 of the votes more than the
# others. That was chosen on real pages and photos, as were the constants in keras_buckets/rotation/scoring.py.
SHARPNESS = 9.5


def main(options: argparse.Namespace) -> None:
    import keras  # The processes that render and load pages import this file too, and need no Keras.

    from keras_buckets.rotation.train import Recipe, crops_of, fit, new_network

    pages = kb.build_index(render_pages(options.work, options.pages))
    keras.utils.set_random_seed(0)
    network = new_network("mixed_bfloat16")
    last = [layer.name for layer in network.layers if layer.weights][-1:]
    optimizer = functools.partial(keras.optimizers.Muon, weight_decay=WEIGHT_DECAY, exclude_layers=last)
    say = functools.partial(print, flush=True)
    fit(network, crops_of(pages, Recipe(options.work), SCALE), options.epochs, RATE, optimizer, say)
    with atomic_write(options.out) as file:
        Weights(network.get_weights(), SHARPNESS).write(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("work/rotation_model"), help="for the fonts and the pages")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[2] / "keras_buckets/rotation" / SHIPPED.name)
    parser.add_argument("--pages", type=int, default=14_000)
    parser.add_argument("--epochs", type=int, default=52)
    main(parser.parse_args())
