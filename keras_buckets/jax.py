"""Loading and augmentation for JAX loops, with explicit keys. Imports neither Keras, TensorFlow nor PyTorch."""

from keras_buckets.feed.jax.loader import JaxDataLoader
from keras_buckets.feed.jax.samplers import BatchSampler, RandomSampler, SequentialSampler
from keras_buckets.feed.jax.transforms import (
    brightness_contrast,
    compose,
    normalize,
    random_crop,
    random_flip,
    rgb_shift,
    shift_scale_rotate,
)
from keras_buckets.load.items.job import stack_collate

__all__ = [
    "BatchSampler",
    "JaxDataLoader",
    "RandomSampler",
    "SequentialSampler",
    "brightness_contrast",
    "compose",
    "normalize",
    "random_crop",
    "random_flip",
    "rgb_shift",
    "shift_scale_rotate",
    "stack_collate",
]
