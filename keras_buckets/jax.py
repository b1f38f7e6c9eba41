"""Loading and augmentation for JAX loops, with explicit keys. It imports none of Keras, TensorFlow and PyTorch.

Each transform is a compiled function of `(key, images)`. The images have the shape (batch, height, width, channels) and
values from 0 to 255, and each gets its own random choices.
"""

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

__all__ = ["BatchSampler", "JaxDataLoader", "RandomSampler", "SequentialSampler", "brightness_contrast", "compose"]
__all__ += ["normalize", "random_crop", "random_flip", "rgb_shift", "shift_scale_rotate", "stack_collate"]
