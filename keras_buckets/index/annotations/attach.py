"""Annotations of any format, read, joined to the images of a folder, and checked against them."""

import contextlib
import gc
import os
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jiter
import pandas as pd
from lxml import etree

from keras_buckets import files
from keras_buckets.errors import InputError, counted, listing, warn
from keras_buckets.index.annotations import coco, objects, voc, yolo
from keras_buckets.index.annotations.base import Annotated, Annotations, read_bytes, reading
from keras_buckets.index.annotations.objects import with_objects
from keras_buckets.index.measure import measure, report_unreadable
from keras_buckets.index.names import SPLIT, ImageFinder, walk, without_suffix
from keras_buckets.index.scan import Known, Scanned, ScanOptions, scan
from keras_buckets.progress import map_files
from keras_buckets.sources import exists, storage_for
from keras_buckets.tables.cells import decode_text
from keras_buckets.tables.files import read_table

_BAR = "Reading annotations"
_ANY_FOLDER = "If the names state another folder and these images are right, pass their folder as directory= too."


def read_annotations(annotations: Any, finder: ImageFinder, x_col: str, options: ScanOptions) -> Annotations:
    if isinstance(annotations, pd.DataFrame):
        return objects.read_sheet(annotations.reset_index(drop=True), x_col, finder)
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
    return document or objects.read_sheet(read_table(name, x_col, storage, options.encoding), x_col, finder)


def _read_document(name: str, stem: str, options: ScanOptions, *, alone: bool = False) -> Annotations | None:
    """An XML or JSON file. `None` for a file of another kind."""
    if files.suffix(name) == ".xml":
        with reading("XML", lambda: name):
            parser = etree.XMLParser(encoding=options.encoding, resolve_entities=False, remove_comments=True)
            root = etree.fromstring(read_bytes(name, options).lstrip(), parser)
        return voc.read_cvat(root, name) if root.tag == "annotations" else voc.read_voc(root, name, stem)
    if files.suffix(name) == ".json":
        with reading("JSON", lambda: name):
            document = jiter.from_json(decode_text(read_bytes(name, options), name, options.encoding).encode())
        if isinstance(document, dict) and "shapes" in document and "imagePath" in document:
            return voc.read_labelme(document, name, stem)
        is_coco = isinstance(document, dict) and isinstance(document.get("images"), list) and "categories" in document
        return coco.read_coco(document, name) if alone and is_coco else None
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


@contextlib.contextmanager
def without_collecting(wanted: bool) -> Iterator[None]:
    """Python's search for cycles would go through millions of objects again and again, and double the time."""
    with contextlib.ExitStack() as afterwards:
        if wanted and gc.isenabled():
            afterwards.callback(gc.enable)
            gc.disable()
        yield


def annotated_table(finder: ImageFinder, source: Any, options: ScanOptions, x_col: str, known: Known) -> pd.DataFrame:
    """A measured table with a row for each image that `source` annotates. `known` files may not need opening."""
    if not finder.paths:
        raise InputError(f"There is no image in {finder.folder}.")
    found = read_annotations(source, finder, x_col, options)
    matched = _matched(found.images, finder, options)
    if not finder.any_folder and not isinstance(source, pd.DataFrame):
        _refuse_another_split(files.absolute(source), next(iter(matched)), options)
    if found.omits_empty:
        folders = {posixpath.dirname(finder.paths[name]) for name in matched}
        described = [name for name, path in finder.paths.items() if posixpath.dirname(path) in folders]
        if empty := [name for name in described if name not in matched]:
            warn(f"{counted(len(empty), 'image')} without a label file are taken to show no object:{listing(empty)}")
        matched = {name: matched.get(name) or Annotated([name], name) for name in described}
    if others := [name for name in finder.paths if name not in matched]:
        warn(f"Left out {counted(len(others), 'image')} that the annotations do not list:{listing(others)}")
    # What an older index knows of a TIFF file does not tell whether it is a fax.
    scanned = scan(list(matched), options, {name: x for name, x in known.items() if ".tif" not in files.suffix(name)})
    table = measure(pd.DataFrame({"filename": list(matched)}, dtype=object), "filename", options, scanned=scanned)
    if "page" in table.columns:
        name = table["filename"][table["page"] > 0].iloc[0]
        raise InputError(f"{name} has several pages, and its annotations name none. Save each page as a file.")
    in_pixels = not (options.bounding_box_format or found.box_format).startswith("rel_")
    stretched = {name for name, file in scanned.items() if in_pixels and isinstance(file, Scanned) and file.stretched}
    table = _with_stated_sizes(table.reset_index(drop=True), matched, stretched, options)
    return with_objects(table, replace(found, images=[matched[name] for name in table["filename"]]), options)


def _matched(entries: list[Annotated], finder: ImageFinder, options: ScanOptions) -> dict[str, Annotated]:
    if not entries:
        raise InputError("The annotations list no image.")
    matched, missing = dict[str, Annotated](), []
    for entry in entries:
        name, found = next(((name, found) for name in entry.names if (found := finder.matches(name))), ("", []))
        if len(found) > 1:
            raise InputError(f"{entry.where}: {name!r} could be any of these. Give its full name:{listing(found)}")
        if not found:
            missing.append(f"{entry.where}: {entry.names[-1]}, with {counted(len(entry.shapes), 'object')}")
        elif (first := matched.setdefault(found[0], entry)) is not entry:
            raise InputError(f"{first.where} and {entry.where} both describe {found[0]}. Keep one of them.")
    way_out = f"Pass the folder that holds them. {_ANY_FOLDER}"
    report_unreadable(missing, len(entries), options, f"cannot be found in {finder.folder}", way_out)
    return matched


def _refuse_another_split(annotations: str, image: str, options: ScanOptions) -> None:
    """The annotations may be named after one split and the image's folder after another, with the same images."""
    words = [match[0] for match in SPLIT.finditer("/".join(files.own_path(annotations).split("/")[-2:]))]
    for own in list(SPLIT.finditer(image, 0, len(files.parent(image))))[-1:] if words else ():
        other = image[: own.start()] + words[-1] + image[own.end() :]
        if other != image and exists(other, options.storage_options):
            raise InputError(f"{annotations} seems to describe the folder of {other}, and not {image}. {_ANY_FOLDER}")


def _with_stated_sizes(table: pd.DataFrame, matched: Any, stretched: set[str], options: ScanOptions) -> pd.DataFrame:
    """The rows whose files have the size that their annotations state. Tools may not stretch a fax as viewers do."""
    faults, way_out = {}, "The boxes would lie in the wrong places. Use the images that were annotated."
    other, causes = "ignore" if options.exif == "apply" else "apply", ""
    for row, (name, height, width) in enumerate(table[["filename", "height", "width"]].to_numpy().tolist()):
        if (size := matched[name].size) != (height, width) and (size or name in stretched):
            cause = ", a quarter turn apart" * (size == (width, height)) or ", a stretched fax" * (name in stretched)
            stated = "{1:g}x{0:g}".format(*size) if size else "no size"
            faults[row] = f"{matched[name].where} says {stated}, but {name} is {width}x{height}{cause}"
            causes += cause
    hint = f' If the labelling tool showed them otherwise, pass exif="{other}" (--exif {other}).' if causes else ""
    report_unreadable([*faults.values()], len(table), options, "cannot be matched in size", way_out + hint)
    return table.drop(index=list(faults)).reset_index(drop=True)
