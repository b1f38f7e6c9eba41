"""Recognising the format of annotations, and calling its reader."""

import os
from collections.abc import Mapping
from typing import Any

import jiter
import pandas as pd
from lxml import etree

from keras_buckets import files
from keras_buckets.errors import InputError
from keras_buckets.index.annotations import coco, cvat, labelme, sheet, voc, yolo
from keras_buckets.index.annotations.base import Annotated, Annotations, read_bytes, reading
from keras_buckets.index.annotations.finder import ImageFinder
from keras_buckets.index.names import walk
from keras_buckets.index.scan import ScanOptions
from keras_buckets.progress import map_files
from keras_buckets.sources import storage_for
from keras_buckets.tables.cells import decode_text
from keras_buckets.tables.files import read_table

_BAR = "Reading annotations"


def read_annotations(annotations: Any, finder: ImageFinder, x_col: str, options: ScanOptions) -> Annotations:
    if isinstance(annotations, pd.DataFrame):
        return sheet.read_sheet(annotations.reset_index(drop=True), x_col, finder)
    if not isinstance(annotations, str | os.PathLike):
        raise InputError(f"annotations must be a file, a folder or a DataFrame, not a {type(annotations).__name__}.")
    name, storage = files.absolute(annotations), options.storage_options
    if storage_for(name, storage).is_folder(name):
        return _read_folder(name, finder, options)
    if files.suffix(name) in (*yolo.YAML_SUFFIXES, ".names") or os.path.basename(name) == "classes.txt":
        if (classes := yolo.read_classes(name, options)) is None:
            raise InputError(f"{name} has no list of names. Pass YOLO's data.yaml, or the folder of its labels.")
        # YOLO keeps labels beside the images, or in a tree in which the last folder `images` is `labels`.
        before, found, after = (finder.folder.replace(os.sep, "/") + "/").rpartition("/images/")
        labels = f"{before}/labels/{after}".rstrip("/")
        apart = found and storage_for(labels, storage).is_folder(labels)
        paths = _files_in(labels, options) if apart else finder.others
        return _read_yolo(labels if apart else finder.folder, _stems(paths, ".txt"), classes, finder, options)
    document = _read_document(name, os.path.splitext(os.path.basename(name))[0], options, alone=True)
    return document or sheet.read_sheet(read_table(name, x_col, storage, options.encoding), x_col, finder)


def _read_document(name: str, stem: str, options: ScanOptions, *, alone: bool = False) -> Annotations | None:
    """An XML or JSON file. `None` for a file of another kind."""
    if files.suffix(name) == ".xml":
        with reading("XML", lambda: name):
            parser = etree.XMLParser(encoding=options.encoding, resolve_entities=False, remove_comments=True)
            root = etree.fromstring(read_bytes(name, options).lstrip(), parser)
        return cvat.read_cvat(root, name) if root.tag == "annotations" else voc.read_voc(root, name, stem)
    if files.suffix(name) == ".json":
        with reading("JSON", lambda: name):
            document = jiter.from_json(decode_text(read_bytes(name, options), name, options.encoding).encode())
        if labelme.is_labelme(document):
            return labelme.read_labelme(document, name, stem)
        return coco.read_coco(document, name) if alone and coco.is_coco(document) else None
    return None


def _files_in(folder: str, options: ScanOptions) -> dict[str, str]:
    return {files.join(folder, path): path for path in walk(folder, options.storage_options)}


def _stems(paths: Mapping[str, str], suffix: str) -> dict[str, str]:
    return {name: path[: -len(suffix)] for name, path in paths.items() if path.lower().endswith(suffix)}


def _read_folder(folder: str, finder: ImageFinder, options: ScanOptions) -> Annotations:
    """The files of the kind that describes the most images."""
    paths = _files_in(folder, options)
    kinds = [found for suffix in (".xml", ".json", ".txt") if (found := _stems(paths, suffix))]
    stems = max(
        kinds, key=lambda found: len(kinds) > 1 and sum(map(bool, map(finder.matches, found.values()))), default={}
    )
    if _stems({name: name for name in stems}, ".txt"):
        return _read_yolo(folder, stems, yolo.find_classes(folder, list(finder.paths), options), finder, options)
    parts = list(filter(None, map_files(lambda name: _read_document(name, stems[name], options), list(stems), _BAR)))
    if not parts:
        way_out = f" For COCO, name the file itself, such as {next(iter(stems))}." if stems else ""
        raise InputError(f"There are no files of Pascal VOC, CVAT, LabelMe or YOLO in {folder}.{way_out}")
    images, classes, unused = (
        [x for part in parts for x in getattr(part, name)] for name in ("images", "classes", "unused")
    )
    return Annotations(images, "xyxy", list(dict.fromkeys(classes)), unused)


def _read_yolo(
    folder: str, stems: dict[str, str], classes: Any, finder: ImageFinder, options: ScanOptions
) -> Annotations:
    """An image without a file among the `stems` takes the one beside it. Only that one counts if there are both."""

    def read(name: str) -> Annotated:
        text = decode_text(read_bytes(name, options), name, None, is_short=True)
        return yolo.read_yolo(text, name, stems[name], classes)

    beside, described, stems = _stems(finder.others, ".txt"), set(), dict(stems)
    for name, stem in sorted(
        (beside | stems).items(), key=lambda item: (item[0] not in stems, "/labels/" not in item[0])
    ):
        images = finder.matches(stem)[:2]
        stray = not images and (name not in stems or os.path.basename(stem).lower().startswith(yolo.NOT_LABELS))
        if stray or (name in beside and described.intersection(images)):
            stems.pop(name, None)
        else:
            stems[name], _ = stem, described.update(images)
    if not stems:
        raise InputError(f"There are no files of YOLO (.txt) in {folder}. Pass the folder that holds the labels.")
    yolo.check_lines(images := map_files(read, list(stems), _BAR), folder, options.bounding_box_format)
    names, swaps = (list(classes.names.values()), {classes.flip_pairs}) if classes else ([], set())
    return Annotations(images, "rel_center_xywh", names, flip_pairs=swaps, omits_empty=True)
