"""Photos with a mask for each object, on two workers: BucketLoader against PyTorch, pycocotools and albumentations.

    python scripts/benchmarks/instances.py [--images DIR --annotations COCO_FILE]

All contenders scale the long side to 512, and give the same batches of channels-first tensors with boxes, labels, masks
and crowds. PyTorch gives each image only the masks that it has, and ours fills empty slots too. They race with sizing
alone, then with a flip and a change of brightness, and then with an affine step too.
"""

import contextlib
import io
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
from pycocotools.coco import COCO

import keras_buckets as kb

SIDE = 512
OPTIONS = {
    "cache": None,
    "label_mode": "instances",
    "min_side": SIDE,
    "max_side": SIDE,
    "max_shapes": 4,
    "batch_size": 4,
}


def pipeline(*steps: Any) -> A.Compose:
    return A.Compose(list(steps), A.BboxParams("coco", clip=True))


class Batches:
    """Loads a batch from an array of rows, which saves PyTorch its stacking."""

    def __init__(self, table: pd.DataFrame, coco: COCO, shapes: np.ndarray, steps: list[Any]) -> None:
        ids = {Path(image["file_name"]).name: key for key, image in coco.imgs.items()}
        self.names, self.coco, self.shapes = table["filename"].tolist(), coco, shapes
        self.entries = [coco.imgToAnns[ids[Path(name).name]] for name in self.names]
        self.transform = pipeline(A.LongestMaxSize(SIDE, area_for_downscale="image"), *steps)

    def __getitem__(self, rows: np.ndarray) -> tuple[np.ndarray, list[dict[str, np.ndarray]], np.ndarray]:
        cv2.setNumThreads(0)
        height, width = self.shapes[rows[0]].tolist()
        images, targets = np.zeros((len(rows), 3, height, width), np.uint8), []
        for place, row in enumerate(rows):
            image, entries = cv2.imread(self.names[row], cv2.IMREAD_COLOR_RGB), self.entries[row]
            boxes = [[*each["bbox"], each["category_id"], number] for number, each in enumerate(entries)]
            result = self.transform(
                image=image, bboxes=np.reshape(boxes, (-1, 6)), masks=[self.coco.annToMask(each) for each in entries]
            )
            image, boxes = result["image"][:height, :width], np.reshape(result["bboxes"], (-1, 6))
            window = np.s_[: len(image), : image.shape[1]]
            for out, plane in zip(images[place], cv2.split(image), strict=True):
                out[window] = plane
            masks = np.zeros((len(boxes), height, width), np.uint8)
            for out, number in zip(masks, boxes[:, 5].astype(int), strict=True):
                out[window] = result["masks"][number][:height, :width]
            crowds = np.array([entries[int(number)]["iscrowd"] for number in boxes[:, 5]], bool)
            targets.append({"boxes": boxes[:, :4], "labels": boxes[:, 4], "masks": masks.view(bool), "crowds": crowds})
        return images, targets, rows


def contenders(
    table: pd.DataFrame, coco: COCO, steps: list[Any], stack: contextlib.ExitStack
) -> dict[str, peers.Epoch]:
    """Each epoch gives the images and their rows."""
    planned = kb.BucketLoader(table, workers=0, **OPTIONS)
    batches, shapes = [planned.rows(index) for index in range(len(planned))], np.zeros((len(table), 2), int)
    for index, rows in enumerate(batches):
        shapes[rows] = planned[index][0].shape[1:3]
    tuned = {"num_workers": WORKERS, "persistent_workers": True, "prefetch_factor": 5}
    theirs = torch.utils.data.DataLoader(
        Batches(table, coco, shapes, steps), None, sampler=peers.Shuffled(batches), **tuned
    )
    options = {
        "framework": "torch",
        "transform": pipeline(*steps) if steps else None,
        "inputs": ["row"],
        "workers": WORKERS,
    }

    def ours(**more: Any) -> peers.Epoch:
        loader = stack.enter_context(kb.BucketLoader(table.assign(row=range(len(table))), **OPTIONS, **options, **more))
        return lambda: ((x["image"], x["row"]) for x, _ in loader)

    return {
        "PyTorch": lambda: ((images, rows) for images, _, rows in theirs),
        "BucketLoader": ours(),
        "BucketLoader, threads": ours(use_multiprocessing=False),
    }


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(forms=200, seconds=1.5)
    parser.add_argument("--images", type=Path, help="a folder of photos; without it, pictures are rendered")
    parser.add_argument("--annotations", type=Path, help="their COCO file")
    arguments = parser.parse_args()
    if (arguments.images is None) != (arguments.annotations is None):
        parser.error("give both --images and --annotations, or neither")
    warnings.simplefilter("ignore")
    folder = arguments.images or arguments.work / f"instances_{arguments.forms}"
    folder.mkdir(parents=True, exist_ok=True)
    table = kb.build_index(
        folder, annotations=(name := arguments.annotations or rendered.instances(folder, arguments.forms))
    )
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(name)
    usual = [A.HorizontalFlip(), A.RandomBrightnessContrast()]
    affine = [*usual, A.Affine((0.8, 1.2), (-0.1, 0.1))]
    for title, steps in (("sized", []), ("sized and augmented", usual), ("with an affine step too", affine)):
        with contextlib.ExitStack() as stack:
            runs = {
                name: peers.checked(epoch, len(table)) for name, epoch in contenders(table, coco, steps, stack).items()
            }
            rates = common.race(runs, arguments.rounds, seconds=arguments.seconds, patience=10)
        common.show_race(
            f"{len(table):,} photos with {sum(map(len, table['boxes'])):,} objects, {title}", rates, "PyTorch"
        )


if __name__ == "__main__":
    main()
