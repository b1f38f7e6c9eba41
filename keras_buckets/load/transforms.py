"""Running the user's transforms with randomness that depends only on the seed and the place."""

import copy
import inspect
import random
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_buckets.errors import InputError, WorkerError
from keras_buckets.load.pixels.colour import with_channels
from keras_buckets.load.spec import Pixels
from keras_buckets.plan.streams import Stream, generator


def takes_rng(name: str, function: Any) -> bool:
    """Whether `function`, the argument `name`, has a parameter `rng`."""
    if not callable(function):
        raise InputError(f"{name} must be callable, not {type(function).__name__}. Wrap a list in A.Compose.")
    try:
        return "rng" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def is_pipeline(value: object) -> bool:
    """Whether this is an albumentations transform, which owns its generators."""
    return hasattr(value, "set_random_state") and callable(value)


def seed_pipeline(pipeline: Any, rng: np.random.Generator) -> None:
    """Its own `set_random_seed` gives every step the same seed, so that all their coin flips agree."""
    pipeline.set_random_state(rng, random.Random(int(rng.integers(2**63))))


class PerThread:
    """A private copy of something for each thread, made on first use. The original is never touched."""

    def __init__(self, original: Any, duplicate: Callable[[Any], Any]) -> None:
        self._original, self._duplicate = original, duplicate
        self._local = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return PerThread, (self._original, self._duplicate)

    def get(self) -> Any:
        """This thread's copy."""
        if not hasattr(self._local, "copy"):
            self._local.copy = self._duplicate(self._original)
        return self._local.copy


def _own_copy(transform: Any) -> Any:
    return copy.deepcopy(transform) if is_pipeline(transform) else transform


class SampleTransform:
    """`transform=`: an albumentations pipeline, or a callable in its convention."""

    def __init__(self, transform: Any) -> None:
        self._takes_rng = takes_rng("transform", transform)
        self._is_pipeline = is_pipeline(transform)
        self._copies = PerThread(transform, _own_copy)

    def __call__(
        self, image: Pixels, mask: Pixels | None, source: object, seed: int, place: tuple[int, ...]
    ) -> tuple[Pixels, Pixels | None]:
        transform = self._copies.get()
        arguments: dict[str, Any] = {"image": np.require(image, requirements="CW")}
        if mask is not None:
            arguments["mask"] = np.ascontiguousarray(
                mask[:, :, 0], np.uint8 if 0 <= mask.min() <= mask.max() < 256 else None
            )
        if self._is_pipeline:
            seed_pipeline(transform, generator(seed, Stream.SAMPLE, *place))
        elif self._takes_rng:
            arguments["rng"] = generator(seed, Stream.SAMPLE, *place)
        try:
            result = transform(**arguments)
        except Exception as error:
            raise WorkerError(f"{source}: the transform raised {type(error).__name__}: {error}") from error
        wanted = ["image"] if mask is None else ["image", "mask"]
        if not isinstance(result, Mapping) or not all(np.ndim(result.get(key, 0)) in (2, 3) for key in wanted):
            raise InputError(
                f"{source}: the transform must return a dict with an array under {' and '.join(map(repr, wanted))}, "
                f"as albumentations does; it returned a {type(result).__name__}."
            )
        image, *masks = (with_channels(np.asarray(result[key])) for key in wanted)
        return image, masks[0] if masks else None


class BatchTransform:
    """`batch_transform=`: runs in the caller, since a Keras layer must not run in a worker."""

    def __init__(self, transform: Any) -> None:
        self._takes_rng = takes_rng("batch_transform", transform)
        self._transform = transform

    def __call__(
        self, images: Pixels, masks: Pixels | None, seed: int, place: tuple[int, ...], *, keep_shape: bool
    ) -> tuple[Pixels, Pixels | None]:
        extra = {"rng": generator(seed, Stream.BATCH, *place)} if self._takes_rng else {}
        if masks is None:
            result = _as_numpy(self._transform(images, **extra))
        else:  # The convention of Keras's image layers.
            both = self._transform({"images": images, "segmentation_masks": masks[..., None]}, **extra)
            result, masks = (
                _as_numpy(both["images"]),
                _as_numpy(both["segmentation_masks"])[..., 0].astype(np.int32),
            )
        axes = 3 if keep_shape else 1
        if result.shape[:axes] != images.shape[:axes]:
            raise InputError(
                f"batch_transform turned a batch of shape {images.shape} into {result.shape}. It must keep the rows, "
                "and with return_mask or weighted masks the height and width too."
            )
        return result, masks


def _as_numpy(value: Any) -> Pixels:
    return np.asarray(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
