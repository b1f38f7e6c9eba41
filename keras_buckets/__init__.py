"""Train Keras models on images at their own size, in full batches.

Names resolve on first use, so that indexing never starts a framework and a worker never imports pandas.
"""

import importlib
from typing import TYPE_CHECKING, Any

from keras_buckets.errors import BucketsWarning as BucketsWarning
from keras_buckets.errors import ImageChangedError as ImageChangedError
from keras_buckets.errors import ImageError as ImageError
from keras_buckets.errors import InputError as InputError
from keras_buckets.errors import PackError as PackError
from keras_buckets.errors import WorkerError as WorkerError

if TYPE_CHECKING:
    from keras_buckets import datasets as datasets
    from keras_buckets import jax as jax
    from keras_buckets import layers as layers
    from keras_buckets import plot as plot
    from keras_buckets import rotation as rotation
    from keras_buckets.feed.iterable import BucketLoader as BucketLoader
    from keras_buckets.feed.keras.arrays import ArraySequence as ArraySequence
    from keras_buckets.feed.keras.buckets import BucketSequence as BucketSequence
    from keras_buckets.feed.keras.preset import TrainingDataGenerator as TrainingDataGenerator
    from keras_buckets.feed.serving import Preprocessor as Preprocessor
    from keras_buckets.feed.torch.sampler import BucketBatchSampler as BucketBatchSampler
    from keras_buckets.index.build import build_index as build_index
    from keras_buckets.index.columns import assign_batches as assign_batches
    from keras_buckets.index.derive import add_rotations as add_rotations
    from keras_buckets.index.split import split_index as split_index
    from keras_buckets.index.store import read_index as read_index
    from keras_buckets.index.store import write_index as write_index
    from keras_buckets.load.items.arrays import ArrayDataset as ArrayDataset
    from keras_buckets.load.items.images import ImageDataset as ImageDataset
    from keras_buckets.plan.shapes import choose_shapes as choose_shapes
    from keras_buckets.store.writer import build_pack as build_pack

__version__ = "0.2.0"

_MODULES = ("datasets", "jax", "layers", "plot", "rotation")
_HOMES = {
    "ArrayDataset": "load.items.arrays",
    "ArraySequence": "feed.keras.arrays",
    "BucketBatchSampler": "feed.torch.sampler",
    "BucketLoader": "feed.iterable",
    "BucketSequence": "feed.keras.buckets",
    "ImageDataset": "load.items.images",
    "Preprocessor": "feed.serving",
    "TrainingDataGenerator": "feed.keras.preset",
    "add_rotations": "index.derive",
    "assign_batches": "index.columns",
    "build_index": "index.build",
    "build_pack": "store.writer",
    "choose_shapes": "plan.shapes",
    "read_index": "index.store",
    "split_index": "index.split",
    "write_index": "index.store",
}
_ERRORS = ("BucketsWarning", "ImageChangedError", "ImageError", "InputError", "PackError", "WorkerError")
__all__ = sorted([*_HOMES, *_ERRORS])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES])
