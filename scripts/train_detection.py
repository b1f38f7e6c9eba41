"""Learn to find the main object in a photo, at the photo's own aspect.

    python scripts/train_detection.py [--images DIR --annotations FILE_OR_DIR]

The annotations are COCO, Pascal VOC, YOLO or a table. Without them, pictures are rendered. A fifth of the images is
held out. Each cell of a grid says whether it lies in a box, and how far away that box's edges are.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
import rendered
from keras import layers, ops

import keras_buckets as kb

STRIDE, UNIT = 8, 32  # The pixels of one cell, and those of one unit of distance.


def build_model() -> keras.Model:
    images = keras.Input((None, None, 3))
    x = layers.Rescaling(1 / 128, -1)(images)
    for filters, strides in ((16, 2), (32, 2), (48, 2), (48, 1)):
        x = layers.ReLU()(layers.GroupNormalization(4)(layers.Conv2D(filters, 3, strides, "same")(x)))
    coarse = layers.AveragePooling2D(2)(x)
    for _ in range(4):
        coarse = coarse + layers.ReLU()(layers.GroupNormalization(4)(layers.Conv2D(48, 3, padding="same")(coarse)))
    x = layers.Conv2D(48, 3, padding="same", activation="relu")(x + layers.UpSampling2D(2)(coarse))
    return keras.Model(images, layers.Conv2D(5, 1)(x))


def centres(height: int, width: int) -> np.ndarray:
    """(x, y) of each cell."""
    return (np.indices((height, width))[::-1].transpose(1, 2, 0) + 0.5) * STRIDE


def to_cells(x: np.ndarray, y: dict[str, np.ndarray], info: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each cell, how central it is in its best box, and its distances to that box's four edges."""
    points, boxes = centres(x.shape[1] // STRIDE, x.shape[2] // STRIDE), y["boxes"][:, :, None, None]
    before, after = (points - boxes[..., :2]).clip(0), (boxes[..., 2:] - points).clip(0)
    central = np.sqrt((np.minimum(before, after) / np.maximum(before, after).clip(1e-6)).prod(axis=-1, keepdims=True))
    cells = np.concatenate([central, before / UNIT, after / UNIT], axis=-1)
    return x, np.take_along_axis(cells, central.argmax(axis=1, keepdims=True), axis=1)[:, 0].astype(np.float32)


def loss(cells: Any, outputs: Any) -> Any:
    central, true, found = cells[..., 0], cells[..., 1:], ops.softplus(outputs[..., 1:])

    def area(edges: Any) -> Any:
        return (edges[..., 0] + edges[..., 2]) * (edges[..., 1] + edges[..., 3])

    shared = area(ops.minimum(true, found))
    overlap = shared / (area(true) + area(found) - shared + 1e-6)
    return ops.binary_crossentropy(central, outputs[..., 0], from_logits=True) + 4 * central * (1 - overlap)


def best_boxes(outputs: np.ndarray) -> dict[str, np.ndarray]:
    """One box for each image: the mean of what its surest cells say."""
    points, edges = centres(*outputs.shape[1:3]), np.logaddexp(0, outputs[..., 1:]) * UNIT
    boxes = np.concatenate([points - edges[..., :2], points + edges[..., 2:]], axis=-1)
    votes = np.exp(3 * (outputs[..., :1] - outputs[..., :1].max(axis=(1, 2), keepdims=True)))
    return {"boxes": ((boxes * votes).sum(axis=(1, 2)) / votes.sum(axis=(1, 2)))[:, None]}


def mean_overlap(found: Any, table: pd.DataFrame) -> float:
    """The intersection over union of each image's box with its best true box."""
    overlaps = []
    for box, true in zip(found, table["boxes"], strict=True):
        shared = (np.minimum(box[2:], true[:, 2:]) - np.maximum(box[:2], true[:, :2])).clip(0).prod(axis=1)
        union = (box[2:] - box[:2]).prod() + (true[:, 2:] - true[:, :2]).prod(axis=1) - shared
        overlaps.append((shared / union).max(initial=0))
    return float(np.mean(overlaps))


def main(table: pd.DataFrame, epochs: int) -> None:
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations as A

    training, test = kb.split_index(table, test_size=0.2)
    steps = [A.HorizontalFlip(), A.Affine((0.6, 1.2), (-0.15, 0.15), keep_ratio=True, p=0.9), A.ColorJitter()]
    seq = kb.BucketSequence(
        training,
        label_mode="boxes",
        class_names=sorted(set(table["label"].explode().dropna())),
        min_side=96,
        max_side=160,
        max_shapes=4,
        multiple_of=2 * STRIDE,
        align="random",
        transform=A.Compose(steps, A.BboxParams("pascal_voc", min_visibility=0.3)),
        map_batch=to_cells,
        batch_size=8,
        cache="1GB",
    )
    keras.utils.set_random_seed(0)
    model = build_model()
    model.compile(keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(3e-3, epochs * len(seq))), loss)
    model.fit(seq, epochs=epochs, verbose=2)

    judged = seq.like(test, transform=None, map_batch=None)
    found = judged.predict(lambda x: best_boxes(model.predict_on_batch(x)), original_size=True)["boxes"][:, 0]
    sides = ["width", "height"] * 2
    usual = np.concatenate(
        [boxes / size for boxes, size in zip(training["boxes"], training[sides].values, strict=True)]
    )
    blind = mean_overlap(usual.mean(axis=0) * test[sides].to_numpy(), test)
    print(f"mean IoU {mean_overlap(found, test):.2f}; always giving the mean box scores {blind:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, help="a folder of photos")
    parser.add_argument("--annotations", type=Path, help="their boxes")
    parser.add_argument("--count", type=int, default=100, help="pictures to render if none are given (100)")
    parser.add_argument("--epochs", type=int, default=80)
    arguments = parser.parse_args()
    if (arguments.images is None) != (arguments.annotations is None):
        parser.error("give both --images and --annotations, or neither")
    with tempfile.TemporaryDirectory() as scratch:
        boxes = arguments.annotations or rendered.objects(Path(scratch), arguments.count)
        main(kb.build_index(arguments.images or scratch, annotations=boxes), arguments.epochs)
