"""`transform=`. Its random choices depend only on the seed, the epoch and the row, and it moves every field.

Equal results in a few trials could be luck, as with a step that happens once in a hundred times. So a transform also
counts as random if it declares a probability, or if it draws from any generator that can be seen.
"""

import collections
import contextlib
import copy
import functools
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from keras_buckets.arrays import Array, Size, leaves, to_numpy
from keras_buckets.errors import InputError, WorkerError, takes_rng
from keras_buckets.fields.base import TransformCall, TransformError, WorkerField
from keras_buckets.fields.raster import Raster
from keras_buckets.patching import Patch, patched
from keras_buckets.plan.streams import Stream, generator

_DEPTH, _MOST_OBJECTS, _LONGEST_CONTAINER = 6, 2000, 64
_NOT_THE_USERS = ("keras_buckets.", "builtins")
_turns = threading.RLock()  # A hidden pipeline cannot be copied for each thread, so threads take turns with it.
# These steps scale keypoints about the corner of the image, while the others count from the first pixel's centre.
_SCALING = {*"Resize RandomScale MaxSizeTransform _BaseRandomSizedCrop RandomSizedBBoxSafeCrop CropAndPad".split()}
_STILL = {"BaseDropout", "MaskDropout", "PixelDropout", "NoOp", "OverlayElements", "Morphological"}
TRIALS = 24
_PARAMS = {"bboxes": ("bbox_params", {"format": "pascal_voc"}), "keypoints": ("keypoint_params", {"format": "xy"})}


def is_pipeline(value: object) -> bool:
    """Whether this is an albumentations transform, which owns its generators."""
    return callable(value) and hasattr(type(value), "set_random_state")


class Pipelines:
    """The pipelines that `holder` is, or reaches through closures, globals, partials and attributes."""

    def __init__(self, holder: Any) -> None:
        self.found, self._shared = list(filter(is_pipeline, reachable(holder))), not is_pipeline(holder)

    @contextlib.contextmanager
    def seeded(self, seed: int, draw: tuple[int, ...]) -> Iterator[None]:
        """Within this, each has a stream of its own. `set_random_seed` would make its steps' coin flips agree."""
        with _turns if self._shared and self.found else contextlib.nullcontext():
            for number, pipeline in enumerate(self.found):
                rng = generator(seed, Stream.SAMPLE, *draw, *[number][: self._shared])
                pipeline.set_random_state(rng, random.Random(int(rng.integers(2**63))))
            yield


@contextlib.contextmanager
def calls_of_pipelines() -> Iterator[list[tuple[Any, set[str]]]]:
    """Collect each pipeline or step that this thread calls, with the names of the arguments that it gets."""
    called, before = list[tuple[Any, set[str]]](), sys.getprofile()

    def watch(frame: types.FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_name == "__call__" and is_pipeline(frame.f_locals.get("self")):
            own = frame.f_locals
            called.append((own["self"], {*own.get("data", ()), *own.get("kwargs", ())}))

    sys.setprofile(watch)
    try:
        yield called
    finally:
        sys.setprofile(before if callable(before) else None)


def reseed_generators(holder: Any) -> None:
    """In a new worker process, give the global generators, and those that `holder` reaches, states of their own."""
    random.seed()
    np.random.seed()
    for each in reachable(holder):
        if isinstance(each, np.random.Generator):
            each.bit_generator.state = type(each.bit_generator)().state
        elif isinstance(each, np.random.RandomState | random.Random):
            each.seed()


def reachable(root: Any) -> list[Any]:
    """`root`, and the objects that it reaches through closures, globals, partials and attributes."""
    found, queue = {id(root): root}, collections.deque([(root, 0)])
    while queue and len(found) < _MOST_OBJECTS:
        value, depth = queue.popleft()
        for part in _parts(value) if depth < _DEPTH and not is_pipeline(value) else ():
            if id(part) not in found:
                found[id(part)] = part
                queue.append((part, depth + 1))
    return list(found.values())


def _parts(value: Any) -> list[Any]:
    """Return the objects that `value` refers to directly, such as its attributes or the variables of its closure."""
    if isinstance(value, types.FunctionType):
        parts = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # A variable that has no value yet.
                parts.append(cell.cell_contents)
        names = _names(value.__code__)
        parts += [value.__globals__[name] for name in names if name in value.__globals__]
        holders = [vars(part) for part in parts if isinstance(part, type | types.ModuleType)]
        return parts + [each[name] for each in holders for name in names if _may_hold_pipelines(each.get(name))]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= _LONGEST_CONTAINER else []
    if isinstance(value, type | types.ModuleType):
        return []
    # The package's own objects seed their pipelines themselves, but a user's subclass may hold more.
    kinds = [kind for kind in type(value).__mro__ if not str(kind.__module__).startswith(_NOT_THE_USERS)]
    shared = (item for kind in kinds for item in vars(kind).items())
    of_class = [each for name, each in shared if name in ("__call__", "__getitem__") or _may_hold_pipelines(each)]
    return [*getattr(value, "__dict__", {}).values(), *of_class] if kinds else []


def _may_hold_pipelines(value: Any) -> bool:
    return is_pipeline(value) or type(value) in (dict, list, tuple)


def _names(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def is_random(function: Any, trials: Callable[[Any], Iterator[Any]], *, gets_info: bool = False) -> bool:
    """Whether `function` is random. `trials(function)` yields its results on one input, each time with another seed.
    With `gets_info`, its last argument has the attribute `rng`."""
    held = reachable(function)
    if any(_has_a_probability(each) for each in held if is_pipeline(each)):
        return True
    drew: list[bool] = []

    @functools.wraps(function, updated=())
    def watched(*arguments: Any, **keywords: Any) -> Any:
        rng = arguments[-1].rng if gets_info else keywords["rng"]
        before = _state(rng)
        result = function(*arguments, **keywords)
        drew.append(_state(rng) != before)
        return result

    results = trials(watched if gets_info or takes_rng("transform", function) else function)
    first = _state(next(results, None))  # The first call may import or build things, which can draw numbers.
    states = _states(held)
    return any(_state(result) != first for result in results) or any(drew) or _states(held) != states


def _has_a_probability(step: Any) -> bool:
    return bool(step.p > 0 and (step.p < 1 or any(map(_has_a_probability, getattr(step, "transforms", ())))))


def _states(held: list[Any]) -> list[bytes]:
    """The states of the global generators, and of those among `held`."""
    own = [each for each in held if isinstance(each, np.random.Generator | np.random.RandomState)]
    states: list[Any] = [random.getstate(), np.random.get_state(), *own]
    states += [each.getstate() for each in held if type(each) is random.Random]
    states += [each.state.numpy() for each in held if type(each).__name__ == "SeedGenerator"]  # Keras's layers.
    if (torch := sys.modules.get("torch")) is not None:
        states.append(torch.get_rng_state())
    return [_state(each) for each in states]


def _state(value: Any) -> bytes:
    """Bytes that are equal for equal generators, or for equal arrays in any nesting."""
    if isinstance(value, np.random.Generator):
        value = value.bit_generator.state, getattr(value.bit_generator.seed_seq, "n_children_spawned", 0)
    elif isinstance(value, np.random.RandomState):
        value = value.get_state()
    arrays = map(to_numpy, leaves(value))
    return b"".join(pickle.dumps(each.tolist()) if each.dtype == object else each.tobytes() for each in arrays)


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
