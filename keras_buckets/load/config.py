"""The stored config: what validation and serving need to see images as training did, in JSON's types."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_buckets import files
from keras_buckets.errors import InputError
from keras_buckets.load.options import Options, marked
from keras_buckets.load.pixels.options import MEASURES
from keras_buckets.sources import source_for

# The options that came with version 2, each with the value that a config of version 1 stands for.
_SINCE_VERSION_2: dict[str, Any] = {
    "data_format": "channels_last",
    "align": "center",
    "bounding_box_format": "xyxy",
    **dict.fromkeys([*MEASURES, "label_separator", "ignore_class", "text_stride", "inputs"]),
    **dict.fromkeys(["patch_size", "tokens_per_row", "images_per_row"]),
}
TRANSFORMS = ("transform", "batch_transform", "map_batch")


def _version_for(saved: Mapping[str, Any]) -> int:
    """Return the lowest version that holds these options. A number as `color_mode` needs version 2."""
    return 2 if saved.keys() & _SINCE_VERSION_2.keys() or not isinstance(saved.get("color_mode", ""), str) else 1


def make_config(options: Options) -> dict[str, Any]:
    """A config of the lowest version that can express the options."""
    saved = options.keywords("saved")
    if saved["remainder"] == "drop":
        saved["remainder"] = "keep"
    if saved["align"] == "random":
        saved["align"] = "center"
    for name, value in _SINCE_VERSION_2.items():
        if saved[name] == value:
            del saved[name]
    transforms = options.sample.transform, options.batch.batch_transform, options.batch.map_batch
    config = {
        "keras_buckets_config": _version_for(saved),
        "options": saved,
        "transforms": [name for name, transform in zip(TRANSFORMS, transforms, strict=True) if transform is not None],
    }
    plain: dict[str, Any] = json.loads(json.dumps(config, default=lambda value: np.asarray(value).tolist()))
    return plain


def keywords_from(config: Mapping[str, Any] | files.PathLike, overrides: dict[str, Any]) -> dict[str, Any]:
    """The constructor's keywords that a config stands for, unshuffled, with the caller's changes."""
    config = _checked(config, overrides.get("storage_options"))
    for transform in config.get("transforms", ()):
        if transform not in overrides:
            raise InputError(
                f"The model was trained with a {transform}, which may hold normalisation as well as augmentation. "
                f"Say which one to use here: {transform}=..., or {transform}=None."
            )
    keywords = {**_SINCE_VERSION_2, **config["options"], "shuffle": False}
    if overrides.get("transform") is None:
        keywords["output_size"] = None
    if "max_shapes" in overrides or overrides.get("patch_size") is not None:
        keywords["shapes"] = None
    if overrides.get("patch_size", 0) is None:
        keywords.update(tokens_per_row=None, images_per_row=None)
    if any(overrides.get(name) is not None for name in MEASURES):
        keywords.update(dict.fromkeys(MEASURES))
    if overrides.get("label_mode") not in (None, keywords.get("label_mode")):
        keywords.update(label_separator=None, ignore_class=None, text_stride=None)
    left_open = {name for name in ("interpolation", "data_format") if overrides.get(name) is None}
    return {**keywords, **{name: value for name, value in overrides.items() if name not in left_open}}


def _checked(config: Mapping[str, Any] | files.PathLike, storage_options: files.StorageOptions) -> Mapping[str, Any]:
    name = "The config"
    if isinstance(config, str | os.PathLike):
        name = files.absolute(config)
        try:
            config = json.loads(source_for(name, storage_options).read(name))
        except (OSError, ValueError) as error:
            raise InputError(f"The config {name} cannot be read: {files.reason(error)}.") from error
    if not isinstance(config, Mapping) or not isinstance(config.get("options"), Mapping):
        raise InputError(f"{name} is not the result of get_config().")
    saved = config["options"]
    if set(saved) - set(marked("saved")) or config.get("keras_buckets_config") != _version_for(saved):
        raise InputError(f"{name} is not of a version that this keras_buckets reads. Upgrade the package.")
    return config
