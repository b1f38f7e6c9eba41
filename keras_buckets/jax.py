"""Loading and augmentation for JAX loops, with explicit keys. It imports none of Keras, TensorFlow and PyTorch.

Each transform is a compiled function of `(key, images)`. The images have the shape (batch, height, width, channels) and
values from 0 to 255, and each gets its own random choices.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

from keras_buckets.errors import InputError, finite_number, whole_number
from keras_buckets.feed.jax.loader import JaxDataLoader
from keras_buckets.feed.jax.samplers import BatchSampler, RandomSampler, SequentialSampler, jax
from keras_buckets.load.items.job import stack_collate

__all__ = ["BatchSampler", "JaxDataLoader", "RandomSampler", "SequentialSampler", "brightness_contrast", "compose"]
__all__ += ["normalize", "random_crop", "random_flip", "rgb_shift", "shift_scale_rotate", "stack_collate"]
jnp = jax.numpy

Transform = Callable[[Any, Any], Any]
_WHITE = 255


def _batched(one: Transform, p: float | None = None) -> Transform:
    """Turn a function of one image into a function of a batch, which changes each image with the probability `p`."""
    if p is not None and not 0 <= finite_number("p", p) <= 1:
        raise InputError(f"p is a probability, from 0 to 1, not {p!r}.")

    def maybe(key: Any, image: Any) -> Any:
        coin, draw = jax.random.split(key)
        drawn = one(draw, image)
        return drawn if p is None else jnp.where(jax.random.bernoulli(coin, float(p)), drawn, image)

    def transform(key: Any, images: Any) -> Any:
        if images.ndim != 4:
            raise InputError(f"A transform takes a batch of (batch, height, width, channels), not {images.shape}.")
        return jax.vmap(maybe)(jax.random.split(key, len(images)), images)

    return cast(Transform, jax.jit(transform))


def _around(key: Any, limit: float, shape: tuple[int, ...] = ()) -> Any:
    return jax.random.uniform(key, shape, minval=-limit, maxval=limit)


def _like(image: Any, values: Any) -> Any:
    if jnp.issubdtype(image.dtype, jnp.integer):
        values = jnp.clip(jnp.rint(values), 0, jnp.iinfo(image.dtype).max)
    return values.astype(image.dtype)


def compose(*transforms: Transform) -> Transform:
    """Return one transform that applies the `transforms` in order, each with a key of its own."""
    for step in transforms:
        if not callable(step):
            raise InputError(f"compose takes transforms as separate arguments, not a {type(step).__name__}.")

    def transform(key: Any, images: Any) -> Any:
        for step, subkey in zip(transforms, jax.random.split(key, len(transforms)), strict=True):
            images = step(subkey, images)
        return images

    return cast(Transform, jax.jit(transform))


def random_flip(*, vertical: bool = False, p: float = 0.5) -> Transform:
    """Return a transform that mirrors images from left to right.

    Args:
        vertical: With True, they are mirrored from top to bottom instead.
        p: The probability that an image is mirrored.
    """
    return _batched(lambda key, image: jnp.flip(image, 0 if vertical else 1), p)


def random_crop(height: int, width: int) -> Transform:
    """Return a transform that cuts a window of this `height` and `width` from a random place in each image."""
    size = whole_number("height", height), whole_number("width", width)

    def one(key: Any, image: Any) -> Any:
        room = image.shape[0] - size[0], image.shape[1] - size[1]
        if min(room) < 0:
            raise InputError(f"A crop of {size} does not fit images of (height, width) {image.shape[:2]}.")
        top, left = jax.random.randint(key, (2,), 0, jnp.array(room) + 1)
        return jax.lax.dynamic_slice(image, (top, left, jnp.zeros_like(top)), (*size, image.shape[2]))

    return _batched(one)


def shift_scale_rotate(
    *, shift_limit: float = 0.0625, scale_limit: float = 0.1, rotate_limit: float = 45, p: float = 0.5
) -> Transform:
    """Return a transform that moves, scales and turns each image. It mirrors the image at its edges.

    Args:
        shift_limit: The furthest move, as a share of each side.
        scale_limit: The scale differs from 1 by at most this much.
        rotate_limit: The largest turn either way, in degrees.
        p: The probability that an image is changed.
    """

    def one(key: Any, image: Any) -> Any:
        keys, sides = jax.random.split(key, 3), jnp.array(image.shape[:2])
        shift, scale = _around(keys[0], shift_limit, (2,)) * sides, 1 + _around(keys[1], scale_limit)
        angle, centre = jnp.deg2rad(_around(keys[2], rotate_limit)), (sides - 1) / 2
        grids = jnp.indices(image.shape[:2])
        down, across = ((grid - centre[axis] - shift[axis]) / scale for axis, grid in enumerate(grids))
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        places = [centre[0] + cos * down + sin * across, centre[1] - sin * down + cos * across]

        def sample(plane: Any) -> Any:
            return jax.scipy.ndimage.map_coordinates(plane, places, order=1, mode="mirror")

        return _like(image, jax.vmap(sample, 2, 2)(image.astype(jnp.float32)))

    return _batched(one, p)


def rgb_shift(*, limit: float = 20, p: float = 0.5) -> Transform:
    """Return a transform that adds a random amount to each channel.

    Args:
        limit: The most that is added or taken away, in pixel values.
        p: The probability that an image is changed.
    """
    return _batched(lambda key, x: _like(x, jnp.clip(x + _around(key, limit, x.shape[2:]), 0, _WHITE)), p)


def brightness_contrast(*, brightness_limit: float = 0.2, contrast_limit: float = 0.2, p: float = 0.5) -> Transform:
    """Return a transform that changes each image's brightness and contrast.

    Args:
        brightness_limit: The most that is added or taken away, as a share of white.
        contrast_limit: The pixels are multiplied by a factor that differs from 1 by at most this much.
        p: The probability that an image is changed.
    """

    def one(key: Any, image: Any) -> Any:
        brightness, contrast = _around(key, 1, (2,)) * jnp.array([brightness_limit * _WHITE, contrast_limit])
        return _like(image, jnp.clip(image * (1 + contrast) + brightness, 0, _WHITE))

    return _batched(one, p)


def normalize(
    *, mean: float | Sequence[float] = (0.485, 0.456, 0.406), std: float | Sequence[float] = (0.229, 0.224, 0.225)
) -> Transform:
    """Return a transform that gives `(images / 255 - mean) / std` as float32.

    The default `mean` and `std` are those of ImageNet's red, green and blue.
    """

    def one(key: Any, image: Any) -> Any:
        centre, spread = jnp.asarray(mean, jnp.float32), jnp.asarray(std, jnp.float32)
        if {centre.size, spread.size} - {1, image.shape[2]}:
            raise InputError(f"mean and std need one value, or one for each of the {image.shape[2]} channels.")
        return (image.astype(jnp.float32) / _WHITE - centre) / spread

    return _batched(one)
