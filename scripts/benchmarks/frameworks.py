"""Photos at their own aspect for a PyTorch or JAX loop: `BucketLoader` against `DataLoader` and Grain.

    python scripts/benchmarks/frameworks.py [--photos DIR]

Every contender shrinks each photo to 256 with antialiasing, pads it to one of eight shapes, and gives shuffled uint8
batches of 32 on two workers: channels-first tensors for PyTorch, device arrays for JAX. No model runs.
"""

import contextlib
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import common
import cv2
import numpy as np
import pandas as pd
import peers
from common import WORKERS

import keras_buckets as kb

SIDE = 256
OPTIONS = {"cache": None, "label_mode": "raw", "batch_size": 32, "max_side": SIDE, "max_shapes": 8}


class Batches:
    """Loads a batch from an array of rows, which saves the peers their stacking."""

    def __init__(self, table: pd.DataFrame, shapes: np.ndarray, *, channels_first: bool, torchvision: bool) -> None:
        self.names, self.sizes, self.shapes = table["filename"].to_numpy(str), common.shrunk_sizes(table, SIDE), shapes
        self.channels_first, self.torchvision = channels_first, torchvision

    def image(self, row: int) -> np.ndarray:
        height, width = self.sizes[row].tolist()
        if self.torchvision:
            from torchvision.io import decode_image
            from torchvision.transforms.v2.functional import resize

            return resize(decode_image(self.names[row], "RGB"), [height, width]).permute(1, 2, 0).numpy()
        cv2.setNumThreads(0)
        return cv2.resize(
            cv2.imread(self.names[row], cv2.IMREAD_COLOR_RGB), (width, height), interpolation=cv2.INTER_AREA
        )

    def __getitem__(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        height, width = self.shapes[rows[0]].tolist()
        batch = np.zeros(
            (len(rows), 3, height, width) if self.channels_first else (len(rows), height, width, 3), np.uint8
        )
        for out, row in zip(batch.transpose(0, 2, 3, 1) if self.channels_first else batch, rows, strict=True):
            image = self.image(row)
            top, left = (height - len(image)) // 2, (width - image.shape[1]) // 2
            out[top : top + len(image), left : left + image.shape[1]] = image
        return batch, rows


def contenders(framework: str, table: pd.DataFrame, pack: Path, stack: contextlib.ExitStack) -> dict[str, peers.Epoch]:
    import grain
    import jax
    import torch

    planned = kb.BucketLoader(table, workers=0, **OPTIONS)
    batches, shapes = [planned.rows(index) for index in range(len(planned))], np.zeros((len(table), 2), int)
    for index, rows in enumerate(batches):
        shapes[rows] = planned[index][0].shape[1:3]

    def converted(epoch: peers.Epoch) -> peers.Epoch:
        def run() -> Iterable[Any]:
            for batch in epoch():
                yield [
                    torch.as_tensor(part) if framework == "torch" else jax.device_put(np.asarray(part))
                    for part in batch
                ]

        return run

    found = {}
    for decoder in ("OpenCV", "torchvision") if peers.installed("torchvision") else ("OpenCV",):
        source = Batches(table, shapes, channels_first=framework == "torch", torchvision=decoder == "torchvision")
        found[f"DataLoader, {decoder}"] = converted(
            torch.utils.data.DataLoader(
                source,
                None,
                sampler=peers.Shuffled(batches),
                num_workers=WORKERS,
                persistent_workers=True,
                prefetch_factor=5,
            ).__iter__
        )
        dataset = grain.MapDataset.source(batches).shuffle(0).repeat().map(source.__getitem__)
        for kind in ("threads", "processes"):
            epochs = peers.grain_epochs(dataset, len(batches), processes=kind == "processes")
            found[f"Grain, {kind}, {decoder}"] = converted(epochs)
    for name, more in (("BucketLoader", {}), ("BucketLoader, pack", {"pack": pack})):
        loader = kb.BucketLoader(table, framework=framework, workers=WORKERS, **OPTIONS, **more)
        found[name] = stack.enter_context(loader).__iter__
    return found


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(rounds=5)
    parser.add_argument("--photos", type=Path, help="a folder of JPEG photos; without it, forms are rendered")
    parser.add_argument("--copies", type=int, default=4, help="links to each photo, for a longer epoch (4)")
    parser.add_argument("--only", nargs="+", choices=["torch", "jax"], default=["torch", "jax"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", kb.BucketsWarning)
    folder = common.pages_or_forms(arguments.photos, arguments.work, arguments.forms)
    names = kb.build_index(folder)["filename"].tolist()
    table = kb.build_index(common.linked(names, len(names) * arguments.copies, arguments.work / f"{folder.name}_links"))
    table["label"] = range(len(table))
    kb.build_pack(table, arguments.work / "frameworks.pack", max_side=SIDE)
    for framework in arguments.only:
        with contextlib.ExitStack() as stack:
            epochs = contenders(framework, table, arguments.work / "frameworks.pack", stack)
            runs = {name: peers.checked(epoch, len(table)) for name, epoch in epochs.items()}
            rates = common.race(runs, arguments.rounds, seconds=arguments.seconds, patience=10)
        best = max((name for name in rates if not name.startswith("Bucket")), key=lambda name: np.median(rates[name]))
        common.show_race(f"{framework}: {len(table):,} photos", rates, best)


if __name__ == "__main__":
    main()
