"""The grid of options whose batches and states are pinned in fixtures/release_1.

`python tests/pinned.py` prints the pins of the installed package. The stored ones come from the first release
(commit 4ee0ae5), and must never be made again.
"""

import hashlib
import itertools
import json
from pathlib import Path

import albumentations as A
import jax
import numpy as np

import keras_buckets as kb

FOLDER = Path(__file__).parent / "fixtures" / "release_1"
PACK = {"pack": FOLDER / "shrunk.pack", "max_side": 24, "interpolation": "bilinear"}
BILINEAR = {"interpolation": "bilinear"}
MASKS = {"label_mode": "segmentation", "y_col": "mask", "class_names": ["paper", "ink", "stamp"]}
STOP = 2  # The states were saved after this many batches of epoch 1.


def table():
    """Fourteen pages in PNG, JPEG, TIFF and PDF, with labels, numbers and masks."""
    return kb.read_index(FOLDER / "index.csv")


def pipeline(*more):
    return A.Compose([A.HorizontalFlip(), A.VerticalFlip(), A.InvertImg(), *more])


def roll(image, rng, **masks):
    shift = int(rng.integers(9))
    return {name: np.roll(array, shift, 1) for name, array in {"image": image, **masks}.items()}


def add_noise(images, rng):
    return images + rng.integers(3, size=images.shape).astype(images.dtype)


SEQUENCES = {
    "defaults": {},
    "grey": {"color_mode": "grayscale", "batch_size": 3, "seed": 5},
    "rgba": {"color_mode": "rgba", "shuffle": False},
    "16 bits": {"dtype": "uint16", "rescale": 1 / 65535},
    "categorical": {"label_mode": "categorical", "class_weight": {"a": 2}, "weight_col": "weight"},
    "raw": {"label_mode": "raw", "y_col": ["weight", "number"]},
    "outputs": {"y_col": {"kind": "label", "n": "number"}, "label_mode": {"kind": "int", "n": "raw"}},
    "no labels": {"label_mode": None, "return_mask": True, "multiple_of": 16},
    **{
        f"{name}, {mode}": {"max_side": 17, "interpolation": name, "color_mode": mode}
        for name in ("nearest", "box", "bilinear", "bicubic", "lanczos")
        for mode in ("grayscale", "rgb")
    },
    "shrunk, 16 bits": {"max_side": 30, "dtype": "uint16", "color_mode": "rgba", **BILINEAR},
    "pad": {"max_shapes": 2, "batch_size": 4, "pad_value": 255, "return_mask": True, "rescale": 1 / 255},
    "crop": {"max_shapes": 2, "batch_size": 4, "shape_mode": "crop", "return_mask": True},
    "resize": {"shapes": [(24, 32), (64, 40)], "shape_mode": "resize", "return_mask": True, **BILINEAR},
    "shrink and resize": {"max_side": 32, "max_shapes": 2, "shape_mode": "resize", **BILINEAR},
    "fill": {"batch_size": 4, "remainder": "fill"},
    "drop": {"batch_size": 3, "max_shapes": 2, "remainder": "drop"},
    "budget": {"batch_size": 8, "max_shapes": 2, "pixels_per_batch": 9000},
    "balance": {"batch_size": 3, "balance": "label", "transform": roll},
    "skip": {"on_error": "skip", "batch_size": 2},
    "pipeline": {"transform": pipeline(), "batch_size": 2, "max_shapes": 3, "rescale": 1 / 255},
    "output size": {"transform": pipeline(A.RandomCrop(16, 20)), "output_size": (16, 20), "batch_size": 4},
    "batch transform": {"batch_transform": add_noise, "rescale": 0.5, "batch_size": 2},
    "masks": MASKS,
    "masks, pad": {**MASKS, "max_shapes": 2, "class_weight": {1: 3}, "transform": pipeline()},
    "masks, crop": {**MASKS, "max_shapes": 2, "shape_mode": "crop", "transform": roll},
    "masks, resize": {**MASKS, "max_side": 36, "shapes": [(20, 20), (48, 32)], "shape_mode": "resize", **BILINEAR},
    "pack": {**PACK, "batch_size": 2},
    "pack, masks": {**PACK, **MASKS, "max_shapes": 1, "transform": pipeline(), "batch_size": 4},
    "cache": {"cache": "1MB", "max_side": 24, "batch_size": 2, **BILINEAR},
    **{f"rank {rank}": {"batch_size": 2, "max_shapes": 2, "rank": rank, "world_size": 3} for rank in range(3)},
}


def _sequence(options, rows=table):
    return lambda: kb.BucketSequence(rows(), directory=FOLDER, workers=0, **options)


def _arrays():
    return np.arange(60, dtype=np.float32).reshape(20, 3), np.arange(20)


def _jax_loader(dataset, **options):
    return lambda: kb.jax.JaxDataLoader(dataset(), jax.random.key(3), 2, **options)


def _turned():
    return kb.add_rotations(table())


def _images(**options):
    return kb.ImageDataset(table(), label_mode="categorical", **options)


LOADERS = {
    **{f"BucketSequence: {name}": _sequence(options) for name, options in SEQUENCES.items()},
    "BucketSequence: turns": _sequence({**MASKS, "max_side": 30, "max_shapes": 3, **BILINEAR}, _turned),
    "BucketSequence: turns, pack": _sequence({**PACK, "y_col": "rotation"}, _turned),
    "TrainingDataGenerator": lambda: kb.TrainingDataGenerator(_turned(), workers=0),
    "ArraySequence": lambda: kb.ArraySequence(*_arrays(), batch_size=3, seed=1, transform=add_noise),
    "BucketBatchSampler": lambda: kb.BucketBatchSampler(table(), batch_size=2, seed=2),
    "BucketBatchSampler: rank": lambda: kb.BucketBatchSampler(
        table(), batch_size=2, max_shapes=2, remainder="fill", rank=1, world_size=2
    ),
    "JaxDataLoader: arrays": _jax_loader(lambda: kb.ArrayDataset(*_arrays(), transform=add_noise), shuffle=True),
    "JaxDataLoader: list": _jax_loader(lambda: list(range(9)), shuffle=True, drop_last=True),
    "JaxDataLoader: shapes": _jax_loader(lambda: _images(transform=roll), shuffle=True, group_by_shape=True),
    "JaxDataLoader: crops": _jax_loader(lambda: _images(transform=pipeline(A.RandomCrop(16, 16))), shuffle=True),
}
# These shrink with the default filter, which has changed. Their states must still load.
STATES_ONLY = {
    "BucketSequence: default filter": _sequence({"max_side": 24, "batch_size": 2}),
    "JaxDataLoader: default filter": _jax_loader(lambda: _images(max_side=24), group_by_shape=True),
}


def digest(batches):
    """Of the structure, shapes, dtypes and bytes."""
    found = hashlib.sha256()
    for batch in batches:
        parts, structure = jax.tree.flatten(batch)
        found.update(str(structure).encode())
        for part in map(np.asarray, parts):
            found.update(f"{part.shape}{part.dtype}".encode() + part.tobytes())
    return found.hexdigest()[:16]


def epochs(loader):
    """A digest of each of the first two epochs."""
    return [loader.set_epoch(epoch) or digest(loader) for epoch in (0, 1)]


def stopped(loader):
    """The state in the middle of epoch 1, and a digest of the batches that then remain."""
    loader.set_epoch(1)
    batches = iter(loader)
    for _ in itertools.islice(batches, min(STOP, len(loader) - 1)):
        pass
    return loader.state_dict(), digest(batches)


if __name__ == "__main__":
    pins = {}
    for name, make in {**LOADERS, **STATES_ONLY}.items():
        state, rest = stopped(make())
        pins[name] = {"state": state} | ({"epochs": epochs(make()), "rest": rest} if name in LOADERS else {})
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(pin)}" for name, pin in pins.items()) + "\n}")
