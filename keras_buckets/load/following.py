"""Making the steps of an albumentations pipeline move every field as they move the image."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np

from keras_buckets.arrays import Array
from keras_buckets.fields.raster import Raster
from keras_buckets.patching import Patch, patched

# These steps scale keypoints about the corner of the image, while the others count from the first pixel's centre.
_SCALING = {
    "Resize",
    "RandomScale",
    "MaxSizeTransform",
    "_BaseRandomSizedCrop",
    "RandomSizedBBoxSafeCrop",
    "CropAndPad",
}
_STILL = {"BaseDropout", "MaskDropout", "PixelDropout", "NoOp", "OverlayElements", "Morphological"}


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
    fill = {} if not resamples or field.no_value is None else {"fill_mask": field.no_value}
    with patched(
        [(step, name, value) for name, value in (fill and fill | {"mask_interpolation": cv2.INTER_NEAREST}).items()]
    ):
        return functions["mask"](pixels, **params | fill)


def _keypoints(function: Any, points: Array, **params: Any) -> Array:
    half = (np.arange(points.shape[-1]) < 2) * np.float32(0.5)
    moved = function(points + half, **params) - half
    return np.where((moved < 0) & (moved >= -half), 0, moved)  # The pipeline would drop these, which are still inside.
