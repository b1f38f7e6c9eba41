"""Recognising the format of annotations, and calling its reader."""

import json
import os
from typing import Any

import pandas as pd

from keras_buckets import files
from keras_buckets.errors import InputError
from keras_buckets.index.annotations import coco, sheet, voc, yolo
from keras_buckets.index.annotations.base import Annotated, read_bytes
from keras_buckets.index.annotations.finder import ImageFinder
from keras_buckets.index.names import walk
from keras_buckets.progress import map_files
from keras_buckets.sources import storage_for
from keras_buckets.tables.files import read_table

_BAR = "Reading annotations"


def read_annotations(
    annotations: Any, finder: ImageFinder, x_col: str, storage: files.StorageOptions
) -> tuple[list[Annotated], bool]:
    """Each image's objects, and whether the format leaves out the images that have none."""
    if isinstance(annotations, pd.DataFrame):
        return sheet.read_sheet(annotations.reset_index(drop=True), x_col), False
    if not isinstance(annotations, str | os.PathLike):
        raise InputError(f"annotations must be a file, a folder or a DataFrame, not a {type(annotations).__name__}.")
    name = files.absolute(annotations)
    if storage_for(name, storage).is_folder(name):
        return _read_folder(name, None, finder, storage)
    if files.suffix(name) in (".yaml", ".yml"):
        classes = yolo.read_classes(name, storage)
        if classes is None:
            raise InputError(f"{name} has no list of names. Pass YOLO's data.yaml, or the folder of its labels.")
        # YOLO keeps labels beside the images, or in a tree in which the last folder `images` is `labels`.
        before, found, after = (finder.folder.replace(os.sep, "/") + "/").rpartition("/images/")
        labels = f"{before}/labels/{after}".rstrip("/")
        apart = found and storage_for(labels, storage).is_folder(labels)
        return _read_folder(labels if apart else finder.folder, classes, finder, storage)
    if files.suffix(name) == ".xml":
        raise InputError(f"Pascal VOC has a file for each image. Pass the folder that holds {name}.")
    if files.suffix(name) == ".json":
        try:
            document = json.loads(read_bytes(name, storage))
        except (json.JSONDecodeError, UnicodeError) as error:
            raise InputError(f"{name} is not valid JSON: {error}. Export the annotations again.") from None
        if coco.is_coco(document):
            return coco.read_coco(document, name), False
    return sheet.read_sheet(read_table(name, x_col=x_col, storage_options=storage), x_col), False


def _read_folder(
    folder: str, classes: yolo.Classes | None, finder: ImageFinder, storage: files.StorageOptions
) -> tuple[list[Annotated], bool]:
    names = walk(folder, storage)
    stems: dict[str, dict[str, str]] = {suffix: {} for suffix in (".xml", ".txt", ".json")}
    for name in names:
        stem, suffix = os.path.splitext(name)
        stray = os.path.basename(stem).lower().startswith(yolo.NOT_LABELS) and not finder.matches(stem)
        if suffix.lower() in stems and not (stray and suffix.lower() == ".txt"):
            stems[suffix.lower()][files.join(folder, name)] = stem
    if classes is None and stems[".xml"]:
        found = stems[".xml"]
        read = map_files(lambda name: voc.read_voc(read_bytes(name, storage), name, found[name]), list(found), _BAR)
        return read, False
    if found := stems[".txt"]:
        classes = classes or yolo.find_classes(folder, storage)
        read = map_files(lambda at: yolo.read_yolo(read_bytes(at, storage), at, found[at], classes), list(found), _BAR)
        return read, True
    way_out = f" For COCO, name the file itself, such as {next(iter(stems['.json']))}." if stems[".json"] else ""
    raise InputError(f"There are no Pascal VOC (.xml) or YOLO (.txt) files in {folder}.{way_out}")
