"""Making albumentations's steps move every field, and telling by one bright pixel whether a transform moves any."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np

from keras_buckets.arrays import Array
from keras_buckets.fields.raster import Raster
from keras_buckets.patching import Patch, patched

# These steps scale keypoints about the corner of the image, while the others count from the first pixel's centre.
_SCALING = {*"Resize RandomScale MaxSizeTransform _BaseRandomSizedCrop RandomSizedBBoxSafeCrop CropAndPad".split()}
_STILL = {"BaseDropout", "MaskDropout", "PixelDropout", "NoOp", "OverlayElements", "Morphological"}
TRIALS = 24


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
