"""The stored config: what validation and serving need to see images as training did, in JSON's types."""

import json
import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from keras_buckets import files
from keras_buckets.errors import InputError
from keras_buckets.options import AFTER_TRANSFORM, AREA_WEIGHT, MEASURES, Options, options_that_are
from keras_buckets.sources import source_for

ConfigLike = Mapping[str, Any] | files.PathLike
_VERSION = 3


def as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(key): as_json(each) for key, each in value.items()}
    return json.loads(json.dumps(value, default=lambda each: np.asarray(each).tolist()))


def make_config(options: Options, subclasses: Collection[str]) -> dict[str, Any]:
    """The config of these options. `subclasses` are the user's classes that may change the batches."""
    saved = options.keywords("saved")
    if saved["align"] == "random":
        saved["align"] = "center"
    functions = {"transforms": [*options.transforms()], "subclasses": [*subclasses]}
    return {"keras_buckets_config": _VERSION, "options": as_json(saved), **functions}


def keywords_from(config: ConfigLike, overrides: dict[str, Any], subclasses: Collection[str] = ()) -> dict[str, Any]:
    """The constructor's keywords for a config, unshuffled. The user's `subclasses` will now change the batches."""
    config = _read(config, overrides.get("storage_options"))
    for transform in config["transforms"]:
        if transform not in overrides:
            problem = f"The model was trained with a {transform}, which may hold normalisation as well as augmentation."
            raise InputError(f"{problem} Say which one to use here: {transform}=..., or {transform}=None.")
    if (lost := [name for name in config["subclasses"] if name not in subclasses]) and "map_batch" not in overrides:
        raise InputError(
            f"The model was trained on the subclass {lost[0]}, whose __getitem__ may change the pixels. Use "
            f"{lost[0]}.from_config, or give the same step as map_batch=..., or map_batch=None if it changes no pixel."
        )
    # What the config does not mention has its default, except where the default depends on the table or on Keras.
    keywords = {"data_format": "channels_last", "max_shapes": None, **config["options"], "shuffle": False}
    if overrides.get("transform") is None:
        keywords["output_size"] = None
    if "max_shapes" in overrides or overrides.get("patch_size") is not None:
        keywords["shapes"] = None
    if {"shapes", "max_shapes", "scales"} & set(overrides):
        keywords |= {"keep_detail": True} | ({} if "scales" in overrides else {"area_weight": AREA_WEIGHT})
    if overrides.get("patch_size", 0) is None:
        keywords.update(tokens_per_row=None, images_per_row=None)
    if any(overrides.get(name) is not None for name in MEASURES):
        keywords.update(dict.fromkeys(MEASURES))
    if overrides.get("label_mode") not in (None, keywords.get("label_mode")):
        of_modes = ("label_separator", "ignore_class", "text_stride", "ignore_value", "map_kind", "flip_pairs")
        keywords.update(dict.fromkeys(of_modes), mask_stride=1)
    inherited = ("interpolation", "data_format", "exif", "dpi")  # For these, None leaves the choice open.
    return keywords | {name: value for name, value in overrides.items() if value is not None or name not in inherited}


def _read(config: ConfigLike, storage_options: files.StorageOptions) -> Mapping[str, Any]:
    name = "The config"
    if isinstance(config, str | os.PathLike):
        name = files.absolute(config)
        try:
            config = json.loads(source_for(name, storage_options).read(name))
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"The config {name} cannot be read: {files.reason(error)}.") from error
    if not isinstance(config, Mapping) or not isinstance(config.get("options"), Mapping):
        raise InputError(f"{name} is not the result of get_config().")
    config = {"transforms": [], "subclasses": [], **config}
    if config.get("keras_buckets_config") in (1, 2):
        config = _migrated(config)
    if config.get("keras_buckets_config") != _VERSION or set(config["options"]) - set(options_that_are("saved")):
        raise InputError(f"{name} is not of a version that this keras_buckets reads. Upgrade the package.")
    return config


def old_area_weight(options: Mapping[str, Any]) -> float:
    """What the area counted under `"resize"` until version 2: next to nothing if `height` or `area` had set it."""
    return 1e-6 if options.get("height") or options.get("area") else 1.0


def _migrated(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config of version 1 or 2 as the newest. Those held training's own options, and padded after the transform."""
    of_training = ("weight_col", "on_error", "remainder")
    options: dict[str, Any] = {"pad_value": 0, "text_order": "logical", "keep_detail": False}
    options["area_weight"] = old_area_weight(config["options"])
    options |= {name: value for name, value in config["options"].items() if name not in of_training}
    if "transform" in config["transforms"]:
        options["pad_value"] = {AFTER_TRANSFORM: options["pad_value"]}
    return {**config, "keras_buckets_config": _VERSION, "options": options}
