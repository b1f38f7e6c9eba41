"""Train Keras models on images at their own size, in full batches.

Names resolve on first use, so that indexing never starts a framework and a worker never imports pandas.
"""

import importlib
from typing import TYPE_CHECKING, Any

from keras_buckets.errors import BucketsWarning, ImageChangedError, ImageError, InputError, PackError, WorkerError

if TYPE_CHECKING:
    from keras_buckets import datasets as datasets
    from keras_buckets import jax as jax
    from keras_buckets import layers as layers
    from keras_buckets import plot as plot
    from keras_buckets import rotation as rotation
    from keras_buckets.feed.iterable import BucketLoader
    from keras_buckets.feed.keras.arrays import ArraySequence
    from keras_buckets.feed.keras.buckets import BucketSequence
    from keras_buckets.feed.keras.preset import TrainingDataGenerator
    from keras_buckets.feed.torch.sampler import BucketBatchSampler
    from keras_buckets.index.build import build_index
    from keras_buckets.index.columns import assign_batches
    from keras_buckets.index.derive import add_rotations
    from keras_buckets.index.split import split_index
    from keras_buckets.index.store import read_index, write_index
    from keras_buckets.load.items.arrays import ArrayDataset
    from keras_buckets.load.items.images import ImageDataset
    from keras_buckets.load.preprocessor import Preprocessor
    from keras_buckets.load.store.writer import build_pack
    from keras_buckets.plan.shapes import choose_shapes

__version__ = "0.2.0"

__all__ = [
    "ArrayDataset",
    "ArraySequence",
    "BucketBatchSampler",
    "BucketLoader",
    "BucketSequence",
    "BucketsWarning",
    "ImageChangedError",
    "ImageDataset",
    "ImageError",
    "InputError",
    "PackError",
    "Preprocessor",
    "TrainingDataGenerator",
    "WorkerError",
    "add_rotations",
    "assign_batches",
    "build_index",
    "build_pack",
    "choose_shapes",
    "read_index",
    "split_index",
    "write_index",
]

_MODULES = ("datasets", "jax", "layers", "plot", "rotation")
_HOMES = {
    "ArrayDataset": "load.items.arrays",
    "ArraySequence": "feed.keras.arrays",
    "BucketBatchSampler": "feed.torch.sampler",
    "BucketLoader": "feed.iterable",
    "BucketSequence": "feed.keras.buckets",
    "ImageDataset": "load.items.images",
    "Preprocessor": "load.preprocessor",
    "TrainingDataGenerator": "feed.keras.preset",
    "add_rotations": "index.derive",
    "assign_batches": "index.columns",
    "build_index": "index.build",
    "build_pack": "load.store.writer",
    "choose_shapes": "plan.shapes",
    "read_index": "index.store",
    "split_index": "index.split",
    "write_index": "index.store",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES])
