"""Photos with boxes, sized and augmented on two workers: BucketLoader against PyTorch with albumentations.

    python scripts/benchmarks/detection.py [--images DIR --annotations FILE_OR_DIR]

All contenders scale the long side to 512, apply the same steps, and give channels-first tensors in the same shapes.
"""

import contextlib
import warnings
from pathlib import Path
from typing import Any

import common  # It comes first, since it stops albumentations from looking for updates.

# isort: split
import albumentations as A
import cv2
import numpy as np
import pandas as pd
import peers
import rendered
import torch
from common import WORKERS

import keras_buckets as kb

SIDE = 512
OPTIONS = {"cache": None, "label_mode": "boxes", "min_side": SIDE, "max_side": SIDE, "max_shapes": 8, "batch_size": 8}


def pipeline(*first: Any) -> A.Compose:
    steps = [A.HorizontalFlip(), A.Affine((0.8, 1.2), (-0.1, 0.1)), A.RandomBrightnessContrast()]
    return A.Compose([*first, *steps], A.BboxParams("pascal_voc", ["labels"], clip=True))


class Batches:
    """Loads a batch from an array of rows, which saves PyTorch its stacking."""

    def __init__(self, table: pd.DataFrame, shapes: np.ndarray, *, antialias: bool) -> None:
        self.names, self.boxes, self.shapes = table["filename"].tolist(), table["boxes"].tolist(), shapes
        self.most = max(map(len, self.boxes))
        self.transform = pipeline(A.LongestMaxSize(SIDE, area_for_downscale="image" if antialias else None))

    def __getitem__(self, rows: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        cv2.setNumThreads(0)
        height, width = self.shapes[rows[0]].tolist()
        images = np.zeros((len(rows), 3, height, width), np.uint8)
        boxes, labels = np.full((len(rows), self.most, 4), -1, np.float32), np.full((len(rows), self.most), -1)
        for place, row in enumerate(rows):
            image, given = cv2.imread(self.names[row], cv2.IMREAD_COLOR_RGB), self.boxes[row]
            result = self.transform(image=image, bboxes=given, labels=np.zeros(len(given), int))
            image, count = result["image"][:height, :width], len(result["bboxes"])
            top, left = (height - len(image)) // 2, (width - image.shape[1]) // 2
            for out, plane in zip(images[place], cv2.split(image), strict=True):
                out[top : top + len(image), left : left + image.shape[1]] = plane
            boxes[place, :count] = np.reshape(result["bboxes"], (-1, 4)) + [left, top] * 2
            labels[place, :count] = result["labels"]
        return images, {"boxes": boxes, "labels": labels, "rows": rows}


def contenders(table: pd.DataFrame, stack: contextlib.ExitStack) -> dict[str, peers.Epoch]:
    """Each epoch gives the images and their rows."""
    planned = kb.BucketLoader(table, workers=0, **OPTIONS)
    batches, shapes = [planned.rows(index) for index in range(len(planned))], np.zeros((len(table), 2), int)
    for index, rows in enumerate(batches):
        shapes[rows] = planned[index][0].shape[1:3]

    def pytorch(antialias: bool) -> peers.Epoch:
        loader = torch.utils.data.DataLoader(
            Batches(table, shapes, antialias=antialias),
            None,
            sampler=peers.Shuffled(batches),
            num_workers=WORKERS,
            persistent_workers=True,
            prefetch_factor=5,
        )
        return lambda: ((images, targets["rows"]) for images, targets in loader)

    def ours(**more: Any) -> peers.Epoch:
        options = {"framework": "torch", "transform": pipeline(), "inputs": ["row"], "workers": WORKERS}
        loader = stack.enter_context(kb.BucketLoader(table.assign(row=range(len(table))), **OPTIONS | options | more))
        return lambda: ((x["image"], x["row"]) for x, _ in loader)

    return {
        "PyTorch": pytorch(True),
        "PyTorch, no antialiasing": pytorch(False),
        "BucketLoader": ours(),
        "BucketLoader, cache": ours(cache="auto"),
    }


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(forms=200, seconds=1.5)
    parser.add_argument("--images", type=Path, help="a folder of photos; without it, pictures are rendered")
    parser.add_argument("--annotations", type=Path, help="their boxes")
    arguments = parser.parse_args()
    if (arguments.images is None) != (arguments.annotations is None):
        parser.error("give both --images and --annotations, or neither")
    warnings.simplefilter("ignore", kb.BucketsWarning)
    folder = arguments.images or arguments.work / f"objects_{arguments.forms}"
    folder.mkdir(parents=True, exist_ok=True)
    table = kb.build_index(folder, annotations=arguments.annotations or rendered.objects(folder, arguments.forms))
    with contextlib.ExitStack() as stack:
        runs = {name: peers.checked(epoch, len(table)) for name, epoch in contenders(table, stack).items()}
        rates = common.race(runs, arguments.rounds, seconds=arguments.seconds, patience=10)
    common.show_race(f"{len(table):,} photos with {sum(map(len, table['boxes'])):,} boxes", rates, "PyTorch")


if __name__ == "__main__":
    main()
