"""Learn a mask for each object in a photo, at the photo's own aspect.

    python scripts/train_instances.py [--images DIR --annotations FILE_OR_DIR]

The annotations are COCO or YOLO, with outlines. Without them, pictures are rendered. A fifth of the images is held out.
Each cell of a grid says whether it lies on an object, and where that object's centre is. Cells that point to one place
form one mask.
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
from keras import layers, ops

import keras_buckets as kb

STRIDE, UNIT, MOST = 4, 16, 8  # The pixels of one cell and of one unit of distance, and the masks for each image.


def build_model() -> keras.Model:
    images = keras.Input((None, None, 3))
    x = layers.Rescaling(1 / 128, -1)(images)
    for filters in (16, 32):
        x = layers.Conv2D(filters, 3, 2, "same", activation="relu")(x)
    coarse = layers.AveragePooling2D(2)(x)
    for _ in range(3):
        coarse = coarse + layers.ReLU()(layers.GroupNormalization(4)(layers.Conv2D(32, 3, padding="same")(coarse)))
    x = layers.Conv2D(32, 3, padding="same", activation="relu")(x + layers.UpSampling2D(2)(coarse))
    return keras.Model(images, layers.Conv2D(3, 1)(x))


def centres(height: int, width: int) -> np.ndarray:
    """(x, y) of each cell."""
    return (np.indices((height, width))[::-1].transpose(1, 2, 0) + 0.5) * STRIDE


def to_cells(x: np.ndarray, y: dict[str, np.ndarray], info: Any) -> tuple[np.ndarray, ...]:
    """For each cell, whether it lies on an object, and the way to that one's centre. Crowds get no weight."""
    middles, owners = (y["boxes"][..., :2] + y["boxes"][..., 2:]) / 2, y["masks"].argmax(axis=1)
    ways = (middles[np.arange(len(x))[:, None, None], owners] - centres(*owners.shape[1:])) / UNIT
    return x, np.concatenate([y["masks"].any(axis=1)[..., None], ways], axis=-1, dtype=np.float32), ~y["ignore"]


def loss(cells: Any, outputs: Any) -> Any:
    missed = ops.sum(ops.abs(cells[..., 1:] - outputs[..., 1:]), axis=-1)
    return ops.binary_crossentropy(cells[..., 0], outputs[..., 0], from_logits=True) + cells[..., 0] * missed


def to_masks(outputs: np.ndarray) -> dict[str, np.ndarray]:
    """The place with most votes gets the cells that point near it, and so on."""
    masks = np.zeros((len(outputs), MOST, *outputs.shape[1:3]), np.float32)
    for cells, own in zip(outputs, masks, strict=True):
        free, places = cells[..., 0] > 0, centres(*cells.shape[:2]) + cells[..., 1:] * UNIT
        for mask in own:
            votes = np.histogram2d(*places[free].T[::-1], [np.arange(side + 1) * STRIDE for side in mask.shape])[0]
            best = centres(*mask.shape).reshape(-1, 2)[cv2.blur(votes, (3, 3)).argmax()]
            mask[...] = free & (np.linalg.norm(places - best, axis=-1) < 1.25 * UNIT)
            free &= mask == 0
    return {"masks": masks}


def best_overlaps(found: np.ndarray, true: np.ndarray) -> list[float]:
    """For each true mask, its intersection over union with the best of those found."""
    return [((found & mask).sum(axis=(1, 2)) / (found | mask).sum(axis=(1, 2))).max() for mask in true if mask.any()]


def main(table: pd.DataFrame, epochs: int) -> None:
    training, test = kb.split_index(table, test_size=0.2)
    sizing = {"max_side": 128, "max_shapes": 2, "multiple_of": 2 * STRIDE, "align": "random"}
    seq = kb.BucketSequence(
        training, label_mode="instances", mask_stride=STRIDE, map_batch=to_cells, batch_size=4, **sizing
    )
    keras.utils.set_random_seed(0)
    model = build_model()
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(5e-3, epochs * len(seq))), loss)
    model.fit(seq, epochs=epochs, verbose=2)

    judged = seq.like(test, map_batch=None)
    found = judged.predict(lambda x: to_masks(model.predict_on_batch(x)), original_size=True)["masks"]
    overlaps, blind, whole = [], [], kb.BucketLoader(test, label_mode="instances", batch_size=1, shuffle=False)
    for index, (_, y) in enumerate(whole):
        overlaps += best_overlaps(found[whole.rows(index)[0]] > 0.5, y["masks"][0])
        down, across = np.indices(y["ignore"][0].shape) * 2 // np.reshape(y["ignore"][0].shape, (2, 1, 1))
        blind += best_overlaps(np.arange(4)[:, None, None] == down * 2 + across, y["masks"][0])
    print(f"mean IoU {np.mean(overlaps):.2f}; always giving the four quarters scores {np.mean(blind):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, help="a folder of photos")
    parser.add_argument("--annotations", type=Path, help="their outlines")
    parser.add_argument("--count", type=int, default=100, help="pictures to render if none are given (100)")
    parser.add_argument("--epochs", type=int, default=15)
    arguments = parser.parse_args()
    if (arguments.images is None) != (arguments.annotations is None):
        parser.error("give both --images and --annotations, or neither")
    with tempfile.TemporaryDirectory() as scratch:
        outlines = arguments.annotations or rendered.instances(Path(scratch), arguments.count)
        main(kb.build_index(arguments.images or scratch, annotations=outlines), arguments.epochs)
