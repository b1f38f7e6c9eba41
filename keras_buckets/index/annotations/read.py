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
from keras_buckets.index.annotations.base import Annotations, read_bytes, reading
from keras_buckets.index.annotations.finder import ImageFinder
from keras_buckets.index.names import walk, without_suffix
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
        return _read_yolo(_files_in(labels, options) if apart else finder.others, classes, finder, options)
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
    kinds = {suffix: stems for suffix in (".xml", ".txt", ".json") if (stems := _stems(paths, suffix))}
    counts = {suffix: sum(bool(finder.matches(stem)) for stem in stems.values()) for suffix, stems in kinds.items()}
    if (suffix := max(counts, key=counts.__getitem__, default="")) == ".txt":
        return _read_yolo(paths, yolo.find_classes(folder, list(finder.paths), options), finder, options)
    stems, found = kinds.get(suffix, {}), Annotations([])
    for part in filter(None, map_files(lambda name: _read_document(name, stems[name], options), list(stems), _BAR)):
        found.images += part.images
        found.unused += part.unused
        found.classes = list(dict.fromkeys(found.classes + part.classes))
    if not found.images:
        way_out = f" For COCO, name the file itself, such as {next(iter(stems))}." if stems else ""
        raise InputError(f"There are no files of Pascal VOC, CVAT, LabelMe or YOLO in {folder}.{way_out}")
    return found


def _read_yolo(paths: Mapping[str, str], classes: Any, finder: ImageFinder, options: ScanOptions) -> Annotations:
    """A file that lies beside its image counts only if no other describes that image, as it may be a caption."""
    beside = set(map(without_suffix, finder.paths.values()))
    near = {name: stem for name, stem in _stems(finder.others, ".txt").items() if stem in beside}
    stems = {name: stem for name, stem in _stems(paths, ".txt").items() if name not in near}
    stems = {name: stem for name, stem in stems.items() if finder.matches(stem) or not yolo.NOT_LABELS.search(stem)}
    described = {without_suffix(finder.paths[image]) for stem in stems.values() for image in finder.matches(stem)[:1]}
    folders = set(map(os.path.dirname, described))
    near = {name: stem for name, stem in near.items() if name in paths or os.path.dirname(stem) in folders}
    if not (stems := stems | {name: stem for name, stem in near.items() if stem not in described}):
        raise InputError(f"There are no YOLO files for {finder.folder}. Pass the folder that holds them.")
    images = map_files(lambda name: yolo.read_yolo(name, stems[name], classes, options), list(stems), _BAR)
    yolo.check_lines(images, options.bounding_box_format)
    names, swaps = (list(classes.names.values()), {classes.flip_pairs}) if classes else ([], set())
    return Annotations(images, "rel_center_xywh", names, flip_pairs=swaps, omits_empty=True)
