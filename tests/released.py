"""What earlier releases stored, and the options with which they stored it.

`PYTHONPATH=CHECKOUT python tests/released.py` wrote fixtures/release_2 with the code of commit 98d9117. Its states over
the pages of fixtures/release_1 are also those that the first release (commit 4ee0ae5) saved. Never write them again.
"""

import itertools
import json
import tarfile
from pathlib import Path

import albumentations as A
import jax
import numpy as np
import pandas as pd
from PIL import Image

import keras_buckets as kb

FOLDER = Path(__file__).parent / "fixtures" / "release_1"
SECOND = FOLDER.parent / "release_2"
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
    "BucketSequence: default filter": _sequence({"max_side": 24, "batch_size": 2}),
    "TrainingDataGenerator": lambda: kb.TrainingDataGenerator(_turned(), workers=0),
    "ArraySequence": lambda: kb.ArraySequence(*_arrays(), batch_size=3, seed=1, transform=add_noise),
    "BucketBatchSampler": lambda: kb.BucketBatchSampler(table(), batch_size=2, seed=2),
    "BucketBatchSampler: rank": lambda: kb.BucketBatchSampler(
        table(), batch_size=2, max_shapes=2, remainder="fill", rank=1, world_size=2
    ),
    "JaxDataLoader: arrays": _jax_loader(lambda: kb.ArrayDataset(*_arrays(), transform=add_noise), shuffle=True),
    "JaxDataLoader: list": _jax_loader(lambda: list(range(9)), shuffle=True, drop_last=True),
    "JaxDataLoader: shapes": _jax_loader(lambda: _images(transform=roll), shuffle=True, group_by_shape=True),
    "JaxDataLoader: default filter": _jax_loader(lambda: _images(max_side=24), group_by_shape=True),
    "JaxDataLoader: crops": _jax_loader(lambda: _images(transform=pipeline(A.RandomCrop(16, 16))), shuffle=True),
}


def _with_targets():
    rows = table()
    boxes = [[[1, 2, 9 + row / 3, 12]] * (row % 3) for row in range(len(rows))]
    points = [[[[3.1, 4, 2], [5, 6, 1]]] * len(each) for each in boxes]
    texts = ["ab" * (1 + row % 2) + "\u05d0\u05d1" for row in range(len(rows))]
    labels = [["a", "b"][: len(each)] for each in boxes]
    return rows.assign(boxes=boxes, keypoints=points, label=labels, text=texts, same=rows["mask"])


TARGETS = {  # Their states are in target_states.json.
    name: _sequence({"batch_size": 2, "max_shapes": 2, **options}, _with_targets)
    for name, options in {
        "boxes": {"label_mode": "boxes", "bounding_box_format": "yxyx"},
        "keypoints": {"label_mode": "keypoints", "y_col": "keypoints", "scales": (0.5, 1), "align": "random"},
        "text": {"label_mode": "text", "y_col": "text", "height": 16},
        "multi": {"label_mode": "multi", "inputs": ["number"]},
        "pairs": {"label_mode": "image", "y_col": "same", "crop": (16, 16)},
        "void": {**MASKS, "ignore_class": 255},
        "patches": {"label_mode": "raw", "y_col": "number", "max_shapes": None, "patch_size": 8, "tokens_per_row": 128},
    }.items()
}
INDEXES = [*(f"index.{suffix}" for suffix in ("pkl", "parquet", "csv", "json", "jsonl")), "members.pkl"]
PACKS = {"version_1.pack": {"max_side": 20}, "version_2.pack": {"height": 12}}
CONFIGS = {
    "exact": {},
    "black": {"max_shapes": 2, "batch_size": 4},
    "white": {"max_shapes": 3, "pad_value": 255, "rescale": 1 / 255, "color_mode": "grayscale", "max_side": 24},
    "weighted": {"weight_col": "weight", "on_error": "skip", "multiple_of": 8},
    "lines": {"label_mode": "text", "y_col": "label", "height": 16, "max_shapes": 2, "align": "top_left"},
    "planes": {"data_format": "channels_first", "area": 400, "max_shapes": 2, "shape_mode": "resize"},
    "patches": {"patch_size": 8, "tokens_per_row": 64, "batch_size": 2},
}


def many_sizes(**options):
    """A loader of 24 images in 12 sizes, for which the release planned exact sizes."""
    return kb.BucketLoader(SECOND / "index.csv", **{"batch_size": 4, "workers": 0, **options})


def described(batches):
    """For each batch, the values of its small arrays, such as labels and weights, and the shapes of the others."""
    parts = ([np.asarray(part) for part in jax.tree.leaves(batch)] for batch in batches)
    return [
        [part.astype(float).round(3).tolist() if part.ndim < 3 else [*part.shape] for part in each] for each in parts
    ]


def stopped(loader):
    """The state in the middle of epoch 1, and the batches that then remain."""
    loader.set_epoch(1)
    batches = iter(loader)
    for _ in itertools.islice(batches, min(STOP, len(loader) - 1)):
        pass
    return {"state": loader.state_dict(), "rest": described(batches)}


def stopped_rows(loader):
    """The same state, and the rows of the batches that then remain."""
    state = stopped(loader)["state"]
    loader.set_epoch(1)
    return {"state": state, "rows": [loader.rows(index).tolist() for index in range(state["batch"], len(loader))]}


def rows_of(loader):
    """The pixels and the target of each row, in the table's order."""
    found = {}
    for index in range(len(loader)):
        x, y = loader[index][:2]
        if isinstance(x, dict):  # Each image's patches, with its label.
            places = np.argwhere(loader.rows(index) >= 0)
            found |= {
                loader.rows(index)[n, k]: (x["patches"][n][x["segments"][n] == k + 1], y[n, k]) for n, k in places
            }
        else:
            found |= dict(zip(loader.rows(index), zip(x, y, strict=True), strict=True))
    return [found[row] for row in range(len(loader.table))]


def _write_indexes():
    (SECOND / "images").mkdir(parents=True)
    rng, names = np.random.default_rng(0), [SECOND / "images" / f"{row:02}.png" for row in range(24)]
    for row, name in enumerate(names):
        colours = Image.fromarray(rng.integers(40, 256, (2, 2, 3), np.uint8))
        colours.resize((16 + row % 4 * 5, 18 + row % 3 * 4), Image.NEAREST).save(name)
    listed = pd.DataFrame({"filename": names, "label": ["ant", "007", "bee"] * 8, "weight": [1.0, 2.0] * 12})
    for name in INDEXES[:-1]:
        kb.write_index(kb.build_index(listed), SECOND / name)
    with tarfile.open(SECOND / "images.tgz", "w:gz") as tar:
        for name in names:
            tar.add(name, name.name)
    members = kb.build_index(SECOND / "images.tgz").assign(label=listed["label"], weight=listed["weight"])
    kb.write_index(members, SECOND / INDEXES[-1])


if __name__ == "__main__":
    _write_indexes()
    for name, sizing in PACKS.items():
        kb.build_pack(SECOND / "index.csv", SECOND / name, **sizing)
    loaders = {name: many_sizes(pack=SECOND / name, **sizing) for name, sizing in PACKS.items()}
    for name, options in CONFIGS.items():
        (SECOND / f"{name}.buckets.json").write_text(json.dumps(many_sizes(**options).get_config()))
        loaders[name] = kb.BucketLoader.from_config(SECOND / f"{name}.buckets.json", SECOND / "index.csv")
    rows = {f"{name} {row}": pair for name, loader in loaders.items() for row, pair in enumerate(rows_of(loader))}
    np.savez_compressed(
        SECOND / "rows.npz", **{f"{k} {n}": a for k, v in rows.items() for n, a in zip("xy", v, strict=True)}
    )
    states = {name: stopped(make()) for name, make in {**LOADERS, "many sizes": many_sizes}.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(state)}" for name, state in states.items())
    (SECOND / "states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    of_targets = {name: stopped_rows(make()) for name, make in TARGETS.items()}
    (SECOND / "target_states.json").write_text(json.dumps(of_targets))
