"""`transform=`. Its random choices depend only on the seed, the epoch and the row, and it moves every field."""

import contextlib
import copy
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from keras_buckets.arrays import Array, Size
from keras_buckets.errors import InputError, WorkerError, takes_rng
from keras_buckets.fields.base import TransformCall, TransformError, WorkerField
from keras_buckets.fields.raster import Raster
from keras_buckets.load.pipelines import Pipelines, calls_of_pipelines, is_pipeline
from keras_buckets.patching import Patch, patched
from keras_buckets.plan.streams import Stream, generator

# These steps scale keypoints about the corner of the image, while the others count from the first pixel's centre.
_SCALING = {*"Resize RandomScale MaxSizeTransform _BaseRandomSizedCrop RandomSizedBBoxSafeCrop CropAndPad".split()}
_STILL = {"BaseDropout", "MaskDropout", "PixelDropout", "NoOp", "OverlayElements", "Morphological"}
TRIALS = 24
_PARAMS = {"bboxes": ("bbox_params", {"format": "pascal_voc"}), "keypoints": ("keypoint_params", {"format": "xy"})}


def steps_of(pipelines: Sequence[Any]) -> Iterator[Any]:
    """The pipelines and all steps in them, at any depth."""
    for each in pipelines:
        yield each
        yield from steps_of(getattr(each, "transforms", ()))


def _kinds(step: Any) -> set[str]:
    return {kind.__name__ for kind in type(step).__mro__}


def moves_pixels(step: Any) -> bool:
    """Whether a step is of a kind that does so."""
    return "DualTransform" in _kinds(step) and not _kinds(step) & _STILL and step.p > 0


def patches_for(pipelines: Sequence[Any], rasters: Sequence[Raster]) -> list[Patch]:
    """A raster that the user has declared as an additional target is left to that declaration."""
    patches: list[Patch] = [(each, "strict", False) for each in pipelines if len(rasters) > 1]
    for step in steps_of(pipelines):
        if "mask" in (functions := getattr(step, "_key2func", {})):
            others = [field for field in rasters if step._additional_targets.get(field.keywords[0]) != "image"]
            own = {field.keywords[0]: functools.partial(_raster, step, functions, field) for field in others}
            if _kinds(step) & _SCALING:
                own["keypoints"] = functools.partial(_keypoints, functions["keypoints"])
            patches.append((step, "_key2func", functions | own))
    return patches


def _raster(step: Any, functions: dict[str, Any], field: Raster, pixels: Array, **params: Any) -> Any:
    """A picture is resampled and filled as the image is. What a step uncovers of a map has no value."""
    resamples = hasattr(step, "mask_interpolation") or hasattr(step, "border_mode")
    if resamples and field.is_picture:
        return functions["image"](pixels, **params)
    if not resamples or field.no_value is None:
        return functions["mask"](pixels, **params)
    with patched([(step, "fill_mask", field.no_value), (step, "mask_interpolation", cv2.INTER_NEAREST)]):
        return functions["mask"](pixels, **params | {"fill_mask": field.no_value})


def _keypoints(function: Any, points: Array, **params: Any) -> Array:
    half = (np.arange(points.shape[-1]) < 2) * np.float32(0.5)
    moved = function(points + half, **params) - half
    return np.where((moved < 0) & (moved >= -half), 0, moved)  # The pipeline would drop these, which are still inside.


def _place(size: tuple[int, ...]) -> tuple[int, int]:
    """No mirror and no turn leaves this place where it is."""
    return size[0] // 5, size[1] // 3


def marked(like: Array, value: Any = None) -> Array:
    """A black (height, width, channels) with the mark, which is white unless it has a `value`."""
    pixels = np.zeros_like(like)
    pixels[_place(like.shape)] = value or (np.iinfo(like.dtype).max if like.dtype.kind in "iu" else 255)
    return pixels


def has_moved(size: tuple[int, ...], with_mark: Array, without: Array) -> bool:
    """Compare what one draw made of an image of this `size` with the mark and without it. Blur does not count."""
    if with_mark.shape != without.shape:
        return True
    change = np.abs(np.nan_to_num(with_mark.astype(np.float32) - without)).reshape(*without.shape[:2], -1).sum(axis=2)
    places = np.argwhere(change > change.max() / 2)
    if not len(places) or (places == _place(size)).all(axis=1).any():
        return False
    is_compact = np.ptp(places, axis=0).max() <= max(8, len(without) / 8)
    return bool(is_compact and np.abs(places.mean(axis=0) - _place(size)).max() > 0.75)


def _params(pipelines: Sequence[Any], keyword: str) -> Any:
    """The first `bbox_params` or `keypoint_params` among these pipelines, or `None`."""
    return next((each.processors[keyword].params for each in pipelines if keyword in each.processors), None)


class SampleTransform:
    """An albumentations pipeline, or a callable in its convention, for some `fields`. The first is the image.
    The only further raster is its `mask`. Several get their own names."""

    def __init__(self, transform: Any, fields: Sequence[WorkerField] = ()) -> None:
        self._takes_rng, self._fields, pipelines = takes_rng("transform", transform), fields, Pipelines(transform).found
        rasters = [field for field in fields[1:] if isinstance(field, Raster)]
        if any(field.factor != 1 for field in rasters):
            way_out = "Augment with crop= and the index's turn, or change both with map_batch=."
            raise InputError(f"A transform cannot move an image and a target of another size together. {way_out}")
        declared = [name for each in pipelines for name, kind in each._additional_targets.items() if kind == "image"]
        if len(rasters) == 1 and not rasters[0].is_input and rasters[0].name not in declared:
            rasters[0].keywords = (declared[0] if declared and rasters[0].is_picture else "mask",)
        keywords, self._rasters = [keyword for field in fields for keyword in field.keywords], rasters
        if twice := [keyword for keyword in keywords if keywords.count(keyword) > 1]:
            raise InputError(f"Two fields would be the transform's {twice[0]!r}. Rename one, or use map_batch.")
        missing = dict(_PARAMS[name] for name in _PARAMS if name in keywords and not _params(pipelines, name))
        if missing and is_pipeline(transform):  # Albumentations would take the coordinates for its own relative ones.
            import albumentations

            pipelines = [transform := albumentations.Compose([copy.deepcopy(transform)], **missing)]
        elif missing and pipelines:
            problem = f"The transform holds a pipeline without {next(iter(missing))}, which would misplace coordinates."
            raise InputError(f"{problem} Give it that argument, or pass the pipeline itself as the transform.")
        self._original, self._copies, self._formats = transform, threading.local(), dict[str, Any]()
        for kind, params in (("box", _params(pipelines, "bboxes")), ("point", _params(pipelines, "keypoints"))):
            if params is not None:
                self._formats |= {f"{kind}_format": params.format, f"{kind}_labels": tuple(params.label_fields or ())}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copies": None}

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update(values, _copies=threading.local())

    def __call__(self, values: list[Any], size: Size | None, what: object, seed: int, draw: Sequence[int]) -> list[Any]:
        """The value of each field after the transform, which must give this `size` if there is one."""
        pairs, (call, arguments) = list(zip(self._fields, values, strict=True)), self._arguments(values, size)
        result = self.run(arguments, what, seed, tuple(draw))
        call = call if size else call._replace(after=np.shape(result["image"])[:2])
        try:
            return [field.from_transform(result, value, call) for field, value in pairs]
        except TransformError as error:
            raise InputError(f"{what}: the transform {error}") from None

    def _arguments(self, values: list[Any], size: Size | None = None) -> tuple[TransformCall, dict[str, Any]]:
        call = TransformCall(values[0].shape[:2], size or (0, 0), **self._formats)
        parts = (field.to_transform(value, call) for field, value in zip(self._fields, values, strict=True))
        return call, {name: each for part in parts for name, each in part.items()}

    def _moving_trials(self, values: list[Any]) -> Iterator[tuple[dict[str, Any], Mapping[str, Any]]]:
        """The arguments and the result of each trial in which a mark moved. No argument is its own mirror image."""
        given, black = self._arguments(values)[1], np.zeros_like(values[0])
        for name, value in given.items():
            if name in _PARAMS:
                given[name] = value * np.where(np.arange(value.shape[1]) < (4 if name == "bboxes" else 2), 0.9, 1)
            elif value.ndim > 1:
                given[name] = marked(value.T, 1).T if name == "masks" else marked(value, None if name == "image" else 1)
        for number in range(TRIALS):
            with contextlib.suppress(WorkerError), np.errstate(all="ignore"):  # It may fail on a blank image.
                both = copy.deepcopy(given), copy.deepcopy(given) | {"image": black.copy()}
                result, blank = (self.run(each, "", 0, (number,)) for each in both)
                if has_moved(black.shape, np.asarray(result["image"]), np.asarray(blank["image"])):
                    yield given, result

    def moves_pixels(self, values: list[Any]) -> bool:
        """Whether the transform does so, by the kinds of its steps or in a trial with these values of the fields."""
        return any(map(moves_pixels, steps_of(Pipelines(self._original).found))) or any(self._moving_trials(values))

    def check(self, values: list[Any]) -> None:
        """Refuse a function that leaves a field behind, or that calls a pipeline which was not found in it."""
        if is_pipeline(self._original):
            return
        keywords = [name for field in self._fields[1:] for name in field.keywords]
        arguments = self._arguments(values)[1]
        with calls_of_pipelines() as called, contextlib.suppress(WorkerError):
            self.run(copy.deepcopy(arguments), "", 0, (0,))
        known = {id(step) for step in steps_of(self._copies.own[1].found)}
        if strays := [(step, names) for step, names in called if id(step) not in known]:
            first, second = (self.run(copy.deepcopy(arguments), "", 0, (0,))["image"] for _ in range(2))
            by_chance = not self._takes_rng and any(0 < step.p < 1 for step in steps_of([each for each, _ in strays]))
            misplaces = strays[0][1] - {"image", "mask"}
            if by_chance or misplaces or not np.array_equal(first, second, equal_nan=True):
                problem = "The transform calls a pipeline that cannot be reached from it, and so cannot be controlled."
                raise InputError(f"{problem} Pass the pipeline itself, or keep it in a variable or an attribute.")
        for given, result in self._moving_trials(values) if keywords else ():
            same = (name for name in keywords if np.array_equal(given[name], result.get(name, ())))
            resized = np.shape(result["image"])[:2] != given["image"].shape[:2]  # Relative boxes rightly stay then.
            if (left := [name for name in same if given[name].size]) and not (resized and called):
                raise InputError(f"The transform moves the image, but not its {left[0]!r}. It must move them together.")

    def run(self, arguments: dict[str, Any], what: object, seed: int, draw: tuple[int, ...]) -> Mapping[str, Any]:
        """The transform's result, which holds an image. `what` names the sample in messages."""
        if not hasattr(self._copies, "own"):  # Each thread has its own copy of a pipeline, so that none has to wait.
            own = copy.deepcopy(self._original) if is_pipeline(self._original) else self._original
            pipelines = Pipelines(own)
            self._copies.own = own, pipelines, patches_for(pipelines.found, self._rasters)
        transform, pipelines, patches = self._copies.own
        if is_pipeline(transform):  # It demands its label fields even where it gets no boxes or points.
            labels = (*self._formats.get("box_labels", ()), *self._formats.get("point_labels", ()))
            arguments = {name: [] for name in labels} | arguments
        elif self._takes_rng:
            arguments = arguments | {"rng": generator(seed, Stream.SAMPLE, *draw)}
        try:
            with pipelines.seeded(seed, draw), patched(patches):
                result = transform(**arguments)
        except Exception as error:
            raise WorkerError(f"{what}: the transform raised {type(error).__name__}: {error}") from error
        if not isinstance(result, Mapping) or np.ndim(result.get("image", 0)) not in (2, 3):
            problem = f"{what}: the transform must return a dict with an array under 'image', as albumentations does."
            raise InputError(f"{problem} It returned a {type(result).__name__}.")
        return result
