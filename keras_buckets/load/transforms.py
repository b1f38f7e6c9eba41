"""`transform=`. Its random choices depend only on the seed, the epoch and the row, and it moves every field."""

import copy
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_buckets.arrays import Size
from keras_buckets.checks import takes_rng
from keras_buckets.errors import InputError, WorkerError
from keras_buckets.fields.base import TransformCall, TransformError, WorkerField
from keras_buckets.fields.raster import Raster
from keras_buckets.load.pipelines import Pipelines, is_pipeline
from keras_buckets.plan.streams import Stream, generator

_PARAMS = {"bboxes": ("bbox_params", {"format": "pascal_voc"}), "keypoints": ("keypoint_params", {"format": "xy"})}


def _params(pipelines: Sequence[Any], keyword: str) -> Any:
    """The first `bbox_params` or `keypoint_params` among these pipelines, or `None`."""
    return next((each.processors[keyword].params for each in pipelines if keyword in each.processors), None)


class SampleTransform:
    """An albumentations pipeline, or a callable in its convention, for some `fields`. The first is the image.

    The only further raster is its `mask`. Several get their own names.
    """

    def __init__(self, transform: Any, fields: Sequence[WorkerField] = ()) -> None:
        self._takes_rng, self._fields, pipelines = takes_rng("transform", transform), fields, Pipelines(transform).found
        rasters = [field for field in fields[1:] if isinstance(field, Raster)]
        if any(field.factor != 1 for field in rasters):
            raise InputError(
                "A transform cannot move an image and a target of another size together. Augment with crop= and the "
                "index's turn, or change both with map_batch=."
            )
        declared = [
            name for each in pipelines for name, kind in each._additional_targets.items() if kind in ("image", "mask")
        ]
        if len(rasters) == 1 and not rasters[0].is_input and rasters[0].name not in declared:
            rasters[0].keywords = (declared[0] if declared and rasters[0].is_picture else "mask",)
        keywords = [keyword for field in fields for keyword in field.keywords]
        if twice := [keyword for keyword in keywords if keywords.count(keyword) > 1]:
            raise InputError(
                f"Two fields would be the transform's {twice[0]!r}. Rename one, or derive it in map_batch."
            )
        missing = dict(
            _PARAMS[keyword] for keyword in _PARAMS if keyword in keywords and not _params(pipelines, keyword)
        )
        if missing and is_pipeline(transform):  # Albumentations would take the coordinates for its own relative ones.
            import albumentations

            pipelines = [transform := albumentations.Compose([copy.deepcopy(transform)], **missing)]
        elif missing and pipelines:
            raise InputError(
                f"The transform holds a pipeline without {next(iter(missing))}, which would misplace coordinates. "
                "Give it that argument, or pass the pipeline itself as the transform."
            )
        self._original, self._copies, self._formats = transform, threading.local(), dict[str, Any]()
        for kind, params in (("box", _params(pipelines, "bboxes")), ("point", _params(pipelines, "keypoints"))):
            if params is not None:
                self._formats |= {f"{kind}_format": params.format, f"{kind}_labels": tuple(params.label_fields or ())}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copies": None}

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update(values, _copies=threading.local())

    def __call__(
        self, values: list[Any], size: Size | None, what: object, seed: int, draw: tuple[int, ...]
    ) -> list[Any]:
        """The value of each field after the transform, which must give this `size` if there is one."""
        pairs, call = (
            list(zip(self._fields, values, strict=True)),
            TransformCall(values[0].shape[:2], size or (0, 0), **self._formats),
        )
        arguments = {name: each for field, value in pairs for name, each in field.to_transform(value, call).items()}
        result = self.run(arguments, what, seed, draw)
        call = call if size else call._replace(after=np.shape(result["image"])[:2])
        try:
            return [field.from_transform(result, value, call) for field, value in pairs]
        except TransformError as error:
            raise InputError(f"{what}: the transform {error}") from None

    def run(self, arguments: dict[str, Any], what: object, seed: int, draw: tuple[int, ...]) -> Mapping[str, Any]:
        """The transform's result, which holds an image. `what` names the sample in messages."""
        if not hasattr(self._copies, "own"):  # Each thread has its own copy of a pipeline, so that none has to wait.
            own = copy.deepcopy(self._original) if is_pipeline(self._original) else self._original
            self._copies.own = own, Pipelines(own)
        transform, pipelines = self._copies.own
        if is_pipeline(transform):  # It demands its label fields even where it gets no boxes or points.
            labels = (*self._formats.get("box_labels", ()), *self._formats.get("point_labels", ()))
            arguments = {name: [] for name in labels} | arguments
        elif self._takes_rng:
            arguments = arguments | {"rng": generator(seed, Stream.SAMPLE, *draw)}
        try:
            with pipelines.seeded(seed, draw):
                result = transform(**arguments)
        except Exception as error:
            raise WorkerError(f"{what}: the transform raised {type(error).__name__}: {error}") from error
        if not isinstance(result, Mapping) or np.ndim(result.get("image", 0)) not in (2, 3):
            raise InputError(
                f"{what}: the transform must return a dict with an array under 'image', "
                f"as albumentations does; it returned a {type(result).__name__}."
            )
        return result
