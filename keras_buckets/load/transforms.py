"""Running the user's transforms with randomness that depends only on the seed and the place."""

import copy
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from keras_buckets.errors import InputError, WorkerError
from keras_buckets.load.hidden_pipelines import HiddenPipelines, is_pipeline, reseed_generators, seed_pipeline
from keras_buckets.load.nested import to_numpy
from keras_buckets.load.pixels.arrays import Pixels
from keras_buckets.plan.streams import Stream, generator

_T = TypeVar("_T")


def takes_rng(name: str, function: Any) -> bool:
    """Whether `function`, the argument `name`, has a parameter `rng`."""
    if not callable(function):
        raise InputError(f"{name} must be callable, not {type(function).__name__}. Wrap a list in A.Compose.")
    try:
        return "rng" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


class PerThread(Generic[_T]):
    """`prepare(original)`, made once for each thread on first use."""

    def __init__(self, original: Any, prepare: Callable[[Any], _T]) -> None:
        self.original, self._prepare = original, prepare
        self._local = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return PerThread, (self.original, self._prepare)

    def get(self) -> _T:
        if not hasattr(self._local, "value"):
            self._local.value = self._prepare(self.original)
        value: _T = self._local.value
        return value


def _prepared(transform: Any) -> tuple[Any, HiddenPipelines]:
    if is_pipeline(transform):
        return copy.deepcopy(transform), HiddenPipelines(None)
    return transform, HiddenPipelines(transform)


class SampleTransform:
    """`transform=`: an albumentations pipeline, or a callable in its convention."""

    def __init__(self, transform: Any) -> None:
        self._takes_rng = takes_rng("transform", transform)
        self._copies = PerThread(transform, _prepared)

    def enter_worker_process(self) -> None:
        reseed_generators(self._copies.original)

    def __call__(self, arguments: dict[str, Any], what: object, seed: int, place: tuple[int, ...]) -> list[Any]:
        """The result for each of `arguments`. `what` names the sample in messages."""
        (transform, hidden), wanted = self._copies.get(), list(arguments)
        if is_pipeline(transform):
            seed_pipeline(transform, generator(seed, Stream.SAMPLE, *place))
        elif self._takes_rng:
            arguments = {**arguments, "rng": generator(seed, Stream.SAMPLE, *place)}
        try:
            with hidden.seeded(seed, place):
                result = transform(**arguments)
        except Exception as error:
            raise WorkerError(f"{what}: the transform raised {type(error).__name__}: {error}") from error
        if not isinstance(result, Mapping) or not all(np.ndim(result.get(key, 0)) in (2, 3) for key in wanted):
            raise InputError(
                f"{what}: the transform must return a dict with an array under {' and '.join(map(repr, wanted))}, "
                f"as albumentations does; it returned a {type(result).__name__}."
            )
        return [result[key] for key in wanted]


class BatchTransform:
    """`batch_transform=`: runs in the caller, since a Keras layer must not run in a worker.

    It sees images in the batch's data format, unless it is a Keras layer that states another.
    """

    def __init__(self, transform: Any, keywords: Sequence[str], *, channels_first: bool) -> None:
        self._takes_rng = takes_rng("batch_transform", transform)
        self._transform, self._keywords = transform, keywords
        self._axis = self._its_axis = 1 if channels_first else -1
        if getattr(transform, "data_format", None) in ("channels_first", "channels_last"):
            self._its_axis = 1 if transform.data_format == "channels_first" else -1

    def __call__(self, arrays: list[Pixels], seed: int, place: tuple[int, ...], *, keep_size: bool) -> list[Pixels]:
        """`arrays` are the images and then the other spatial fields, which come back in their own dtypes."""
        extra = {"rng": generator(seed, Stream.BATCH, *place)} if self._takes_rng else {}
        # Keras's image layers want a channel axis on everything that lies on the pixels.
        given = [np.moveaxis(arrays[0], self._axis, self._its_axis)]
        given += [np.expand_dims(array, self._its_axis) for array in arrays[1:]]
        if len(arrays) == 1:
            results = [to_numpy(self._transform(given[0], **extra))]
        else:
            by_keyword = self._transform(dict(zip(self._keywords, given, strict=True)), **extra)
            results = [to_numpy(by_keyword[keyword]) for keyword in self._keywords]
        size = slice(2, 4) if self._its_axis == 1 else slice(1, 3)
        before, after = given[0].shape, results[0].shape
        if after[:1] != before[:1] or (keep_size and after[size] != before[size]):
            raise InputError(
                f"batch_transform turned a batch of shape {before} into {after}. It must keep the rows, "
                "and with return_mask or weighted masks the height and width too."
            )
        images = results[0]
        if self._its_axis != self._axis:
            images = np.ascontiguousarray(np.moveaxis(images, self._its_axis, self._axis))
        others = zip(results[1:], arrays[1:], strict=True)
        return [images, *(result.take(0, self._its_axis).astype(array.dtype) for result, array in others)]
