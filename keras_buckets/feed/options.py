"""The wide constructor's options: their defaults, their parts for each step, and their saved form."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np

from keras_buckets import files
from keras_buckets.errors import InputError

Options = dict[str, Any]
_Part = TypeVar("_Part")

_VERSION = 1
_SAVED = (
    *("x_col", "y_col", "weight_col", "label_mode", "class_names", "batch_size", "seed", "on_error"),
    *("color_mode", "dtype", "rescale", "max_side", "interpolation", "output_size"),
    *("shapes", "shape_mode", "pad_value", "multiple_of", "pixels_per_batch", "remainder", "return_mask"),
)
_TRANSFORMS = ("transform", "batch_transform")


def part(kind: type[_Part], options: Options, **changes: Any) -> _Part:
    """The options of one step, as the dataclass that checks them."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    return kind(**{**{name: options[name] for name in names if name in options}, **changes})


def make_config(options: Options) -> dict[str, Any]:
    """What validation and serving need to see images as training did, in JSON's types."""
    saved = {name: options[name] for name in _SAVED}
    saved["dtype"] = np.dtype(saved["dtype"]).name
    if saved["remainder"] == "drop":
        saved["remainder"] = "keep"
    config = {
        "keras_buckets_config": _VERSION,
        "options": saved,
        "transforms": [name for name in _TRANSFORMS if options[name] is not None],
    }
    plain: dict[str, Any] = json.loads(json.dumps(config, default=lambda value: np.asarray(value).tolist()))
    return plain


def options_like(config: Mapping[str, Any] | files.PathLike, overrides: Options) -> Options:
    """The options that a config stands for, unshuffled, with the caller's changes."""
    name = "The config"
    if isinstance(config, str | os.PathLike):
        name = files.absolute(config)
        try:
            config = json.loads(files.read_bytes(name, overrides.get("storage_options")))
        except (OSError, ValueError) as error:
            raise InputError(f"The config {name} cannot be read: {files.reason(error)}.") from error
    if not isinstance(config, Mapping) or not isinstance(config.get("options"), Mapping):
        raise InputError(f"{name} is not the result of get_config().")
    if config.get("keras_buckets_config") != _VERSION or set(config["options"]) - set(_SAVED):
        raise InputError(f"{name} is not of version {_VERSION}, which this keras_buckets reads. Upgrade the package.")
    for transform in config.get("transforms", ()):
        if transform not in overrides:
            raise InputError(
                f"The model was trained with a {transform}, which may hold normalisation as well as augmentation. "
                f"Say which one to use here: {transform}=..., or {transform}=None."
            )
    options = {**config["options"], "shuffle": False}
    if overrides.get("transform") is None:
        options["output_size"] = None
    if overrides.get("interpolation", "") is None:
        overrides = {**overrides, "interpolation": options.get("interpolation")}
    if "max_shapes" in overrides:
        options["shapes"] = None
    return {**options, **overrides}
