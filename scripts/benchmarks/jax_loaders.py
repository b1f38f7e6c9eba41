"""`JaxDataLoader` against its peers, on augmented photos and on a table in memory.

python scripts/benchmarks/jax_loaders.py [--photos DIR]
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import common
import cv2
import numpy as np
import peers
from common import WORKERS

import keras_buckets as kb


def augmentation() -> Any:
    import albumentations as A

    return A.Compose(
        [
            A.SmallestMaxSize(160),
            A.Affine(scale=(0.95, 1.05), translate_percent=(-0.05, 0.05), rotate=(-15, 15), p=0.5),
            A.RandomCrop(128, 128),
            A.RGBShift(15, 15, 15, p=0.5),
            A.RandomBrightnessContrast(p=0.5),
        ]
    )


class Photos:
    """As albumentations's own examples have it: OpenCV, with its threads off in workers."""

    def __init__(self, names: list[str]) -> None:
        self.names, self.transform = names, augmentation()

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        cv2.setNumThreads(0)
        return self.transform(image=cv2.imread(self.names[row], cv2.IMREAD_COLOR_RGB))["image"], row


def rows_of(epoch: Callable[[], Iterable[Any]]) -> Callable[[], int]:
    return lambda: sum(len(np.asarray(x)) for x, _ in epoch())


def photos(folder: Path, rounds: int, seconds: float) -> None:
    import grain
    import jax
    from torch.utils.data import DataLoader

    dataset = kb.ImageDataset(folder, transform=augmentation())
    names = dataset.table["filename"].tolist()[: len(dataset) // 8 * 8]
    batches = grain.MapDataset.source(Photos(names)).shuffle(0).repeat().batch(8)
    key = jax.random.key(0)
    with kb.jax.JaxDataLoader(dataset, key, batch_size=8, shuffle=True, num_workers=WORKERS, drop_last=True) as ours:
        epochs = {
            "PyTorch": DataLoader(Photos(names), 8, shuffle=True, num_workers=WORKERS).__iter__,
            "PyTorch, persistent": DataLoader(
                Photos(names), 8, shuffle=True, num_workers=WORKERS, persistent_workers=True
            ).__iter__,
            "Grain, threads": peers.grain_epochs(batches, len(names) // 8, processes=False),
            "Grain, processes": peers.grain_epochs(batches, len(names) // 8, processes=True),
            "JaxDataLoader": ours.__iter__,
        }
        rates = common.race({name: rows_of(epoch) for name, epoch in epochs.items()}, rounds, seconds=2.5 * seconds)
    common.show_race(f"{len(names)} photos, augmented, batch 8", rates, "PyTorch")


def table(rows: int, rounds: int, seconds: float) -> None:
    import jax
    import torch
    from torch.utils import data

    rng, key = np.random.default_rng(0), jax.random.key(0)
    x, y = rng.random((rows, 20), np.float32), rng.integers(2, size=rows)
    tensors, arrays = data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y)), kb.ArrayDataset(x, y)

    def bare() -> Iterable[Any]:
        order = rng.permutation(rows)
        for start in range(0, rows, 1024):
            batch = order[start : start + 1024]
            yield x.take(batch, axis=0), y.take(batch)

    keyed = kb.jax.BatchSampler(kb.jax.RandomSampler(arrays, key), 1024)
    epochs = {
        "PyTorch, row by row": data.DataLoader(tensors, 1024, shuffle=True).__iter__,
        "PyTorch, BatchSampler": data.DataLoader(
            tensors, None, sampler=data.BatchSampler(data.RandomSampler(tensors), 1024, False)
        ).__iter__,
        "NumPy loop": bare,
        "JaxDataLoader": kb.jax.JaxDataLoader(arrays, key, batch_size=1024, shuffle=True).__iter__,
        "JaxDataLoader, RandomSampler": kb.jax.JaxDataLoader(arrays, key, batch_size=None, sampler=keyed).__iter__,
        "ArraySequence": peers.as_fit_reads(kb.ArraySequence(x, y, batch_size=1024)),
    }
    rates = common.race({name: rows_of(epoch) for name, epoch in epochs.items()}, rounds, seconds=seconds)
    common.show_race(f"{rows:,} x 20 float32, shuffled, batch 1,024", rates, "NumPy loop", "rows/s")


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of photos; without it, forms are rendered")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    photos(
        common.pages_or_forms(arguments.photos, arguments.work, arguments.forms), arguments.rounds, arguments.seconds
    )
    table(arguments.rows, arguments.rounds, arguments.seconds)


if __name__ == "__main__":
    main()
