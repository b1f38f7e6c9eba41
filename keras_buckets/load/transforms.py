"""Running the user's transforms so that their random choices depend only on the seed, the epoch and the row."""

import copy
import functools
import inspect
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from keras_buckets.errors import InputError, WorkerError, warn
from keras_buckets.load.hidden_pipelines import HiddenPipelines, is_pipeline, reseed_generators, seed_pipeline
from keras_buckets.plan.streams import Stream, generator

_T = TypeVar("_T")
_PARAMS = {"bboxes": ("bbox_params", {"format": "pascal_voc"}), "keypoints": ("keypoint_params", {"format": "xy"})}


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


class Style(NamedTuple):
    """How a transform takes targets: albumentations's formats and `label_fields`, and its name for a paired image."""

    box_format: str = "pascal_voc"
    box_labels: tuple[str, ...] = ()
    point_format: str = "xy"
    point_labels: tuple[str, ...] = ()
    paired: str = "mask"


def _params(pipelines: Sequence[Any], keyword: str) -> Any:
    """The first `bbox_params` or `keypoint_params` among these pipelines, or `None`."""
    return next(
        (each.processors[keyword].params for each in pipelines if keyword in getattr(each, "processors", ())), None
    )


def _style_of(pipelines: Sequence[Any]) -> Style:
    style = Style()
    if (boxes := _params(pipelines, "bboxes")) is not None:
        style = style._replace(box_format=boxes.format, box_labels=tuple(boxes.label_fields or ()))
    if (points := _params(pipelines, "keypoints")) is not None:
        style = style._replace(point_format=points.format, point_labels=tuple(points.label_fields or ()))
    extra = (item for each in pipelines for item in getattr(each, "_additional_targets", {}).items())
    return style._replace(paired=next((name for name, kind in extra if kind in ("image", "mask")), "mask"))


def _prepared(keywords: Collection[str], transform: Any) -> tuple[Any, HiddenPipelines, Style]:
    if not is_pipeline(transform):
        hidden = HiddenPipelines(transform)
        return transform, hidden, _style_of(hidden.pipelines)
    pipeline = copy.deepcopy(transform)
    if missing := [keyword for keyword in _PARAMS if keyword in keywords and _params([pipeline], keyword) is None]:
        # Without them, albumentations takes coordinates for its own relative ones, and moves them wrongly.
        import albumentations

        pipeline = albumentations.Compose([pipeline], **dict(_PARAMS[keyword] for keyword in missing))
    return pipeline, HiddenPipelines(None), _style_of([pipeline])


def warn_of_missing_params(transform: Any, keywords: Collection[str | None]) -> None:
    """A pipeline inside a function cannot be given `bbox_params` or `keypoint_params` from outside."""
    pipelines = [] if is_pipeline(transform) else HiddenPipelines(transform).pipelines
    for keyword, (argument, _) in _PARAMS.items():
        if keyword in keywords and pipelines and _params(pipelines, keyword) is None:
            warn(f"The transform holds a pipeline without {argument}. If it gets the {keyword}, it will misplace them.")


class SampleTransform:
    """`transform=`: an albumentations pipeline, or a callable in its convention. `keywords` are what it will get."""

    def __init__(self, transform: Any, keywords: Collection[str] = ()) -> None:
        self._takes_rng = takes_rng("transform", transform)
        self._copies = PerThread(transform, functools.partial(_prepared, keywords))

    def enter_worker_process(self) -> None:
        reseed_generators(self._copies.original)

    @property
    def style(self) -> Style:
        return self._copies.get()[2]

    def __call__(self, arguments: dict[str, Any], what: object, seed: int, place: tuple[int, ...]) -> Mapping[str, Any]:
        """The transform's result, which holds an image. `what` names the sample in messages."""
        transform, hidden, style = self._copies.get()
        if is_pipeline(transform):
            seed_pipeline(transform, generator(seed, Stream.SAMPLE, *place))
            # It demands its label fields even where it gets no boxes or points, as when predicting.
            arguments = {**{name: [] for name in (*style.box_labels, *style.point_labels)}, **arguments}
        elif self._takes_rng:
            arguments = {**arguments, "rng": generator(seed, Stream.SAMPLE, *place)}
        try:
            with hidden.seeded(seed, place):
                result = transform(**arguments)
        except Exception as error:
            raise WorkerError(f"{what}: the transform raised {type(error).__name__}: {error}") from error
        if not isinstance(result, Mapping) or np.ndim(result.get("image", 0)) not in (2, 3):
            raise InputError(
                f"{what}: the transform must return a dict with an array under 'image', "
                f"as albumentations does; it returned a {type(result).__name__}."
            )
        return result
