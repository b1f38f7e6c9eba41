"""Annotations joined to the images of a folder, and checked against them."""

import json
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import object_column
from keras_buckets.errors import InputError, counted, listing, warn
from keras_buckets.index.annotations.base import Annotated
from keras_buckets.index.annotations.finder import ImageFinder
from keras_buckets.index.annotations.read import read_annotations
from keras_buckets.index.classes import class_name
from keras_buckets.index.measure import measure
from keras_buckets.index.scan import ScanOptions
from keras_buckets.tables.columns import NOTES
from keras_buckets.tables.lists import OUTLINE_COLUMNS, is_empty


def annotated_table(
    finder: ImageFinder, annotations: Any, options: ScanOptions, x_col: str, **read: Any
) -> pd.DataFrame:
    """A measured table with a row for each annotated image, and its objects in pixels as displayed."""
    if not finder.names:
        raise InputError(f"There is no image in {finder.folder}.")
    entries, leaves_out_empty = read_annotations(annotations, finder, x_col, options.storage_options)
    matched = _matched(entries, finder, options)
    others = [name for name in finder.names if name not in matched]
    if others and leaves_out_empty:
        warn(f"{counted(len(others), 'image')} without a label file are taken to show no object:{listing(others)}")
        matched = {name: matched.get(name, [Annotated([name], name)]) for name in finder.names}
    elif others:
        warn(f"Left out {counted(len(others), 'image')} that the annotations do not list:{listing(others)}")
    names = pd.DataFrame({"filename": pd.Series(list(matched), dtype=object)})
    table = measure(names, "filename", options, **read)
    if "page" in table.columns:
        name = table["filename"][table["page"] > 0].iloc[0]
        raise InputError(f"{name} has several pages, and its annotations name none. Save each page as a file.")
    table = _with_stated_sizes(table.reset_index(drop=True), matched, options)
    return _with_objects(table, [matched[name] for name in table["filename"]])


def _report(faults: list[str], total: int, problem: str, way_out: str, options: ScanOptions) -> None:
    if faults and (options.on_error == "raise" or len(faults) == total):
        skip = "" if len(faults) == total else ' Or leave them out with on_error="skip" (--on-error skip).'
        share = f"{len(faults):,} of {counted(total, 'annotated image')}"
        raise InputError(f"{share} {problem}:{listing(faults)}\n{way_out}{skip}")
    if faults:
        warn(f"Left out {counted(len(faults), 'annotated image')} that {problem}:{listing(faults)}")


def _matched(entries: list[Annotated], finder: ImageFinder, options: ScanOptions) -> dict[str, list[Annotated]]:
    """The entries of each image, in the order of the annotations."""
    if not entries:
        raise InputError("The annotations list no image.")
    matched: dict[str, list[Annotated]] = {}
    missing, elsewhere = [], []
    for entry in entries:
        name, found = next(((name, found) for name in entry.names if (found := finder.matches(name))), ("", []))
        if len(found) > 1:
            raise InputError(f"{entry.where}: {name!r} could be any of these. Give its full name:{listing(found)}")
        if not found:
            missing.append(f"{entry.where}: {entry.names[-1]}, with {counted(len(entry.boxes), 'object')}")
            continue
        # A table may spell one name in two ways. In other formats, two entries for one image are a mistake.
        earlier = matched.setdefault(found[0], [])
        elsewhere_too = (finder.in_another_folder(each.names[0], found[0]) for each in (*earlier[:1], entry))
        if earlier and (not entry.in_parts or any(elsewhere_too)):
            raise InputError(f"{earlier[0].where} and {entry.where} both describe {found[0]}. Keep one of them.")
        earlier.append(entry)
        if finder.in_another_folder(name, found[0]):
            elsewhere.append(f"{entry.where}: {name} is taken to be {found[0]}")
    _report(missing, len(entries), f"cannot be found in {finder.folder}", "Pass the folder that holds them.", options)
    if elsewhere:
        warn(f"{counted(len(elsewhere), 'image')} lie in another folder than the annotations say:{listing(elsewhere)}")
    return matched


def _with_stated_sizes(table: pd.DataFrame, matched: dict[str, list[Annotated]], options: ScanOptions) -> pd.DataFrame:
    """The rows whose files have the size that their annotations state."""
    faults, turned = {}, False
    for row, (name, height, width) in enumerate(zip(table["filename"], table["height"], table["width"], strict=True)):
        for entry in matched[name]:
            if entry.size is not None and entry.size != (height, width):
                sideways = entry.size == (width, height)
                note, turned = ", a quarter turn apart" if sideways else "", turned or sideways
                stated = "{1:g}x{0:g}".format(*entry.size)
                faults[row] = f"{entry.where} says {stated}, but {name} is {width}x{height}{note}"
    way_out = "The boxes would lie in the wrong places. Use the images that were annotated."
    if turned:
        other = "ignore" if options.exif == "apply" else "apply"
        way_out += f' If the labelling tool took the orientation tag otherwise, pass exif="{other}" (--exif {other}).'
    _report(list(faults.values()), len(table), "differ in size from their annotations", way_out, options)
    return table.drop(index=list(faults)).reset_index(drop=True)


def _with_objects(table: pd.DataFrame, entries: list[list[Annotated]]) -> pd.DataFrame:
    points = max((len(each) for parts in entries for entry in parts for each in entry.keypoints), default=0)
    cells: dict[str, list[Any]] = {"boxes": [], "label": [], **({"keypoints": []} if points else {})}
    drawn = [name for name in OUTLINE_COLUMNS if any(any(getattr(parts[0], name)) for parts in entries)]
    hollow = []
    for parts, height, width in zip(entries, table["height"].tolist(), table["width"].tolist(), strict=True):
        first = parts[0]
        unit = [width, height] if first.relative else [1, 1]
        boxes = np.array([box for entry in parts for box in entry.boxes], np.float64).reshape(-1, 4) * (unit * 2)
        labels = [label for entry in parts for label in entry.labels]
        for box, label in zip(boxes.tolist(), labels, strict=True):
            left, top, right, bottom = box
            if not (left <= right < np.inf and top <= bottom < np.inf):
                raise InputError(f"{first.where}: the box {box} ends before it begins, or is not finite. Correct it.")
            if is_empty(label) or class_name(label) == "":
                raise InputError(f"{first.where}: the box {box} has no class. Give it one.")
            if min(right, width) <= max(left, 0) or min(bottom, height) <= max(top, 0):
                hollow.append(f"{first.where}: {box}")
        cells["boxes"].append(boxes)
        cells["label"].append([class_name(label) for label in labels])
        for name in drawn:
            scaled = ([(p.reshape(-1, 2) * unit).ravel() for p in each] for each in getattr(first, name))
            cells.setdefault(name, []).append(list(scaled) if first.relative else getattr(first, name))
        if points:
            keypoints = np.zeros((len(boxes), points, 3))
            for row, each in zip(keypoints, first.keypoints, strict=False):
                row[: len(each)] = np.reshape(each, (-1, 3)) * [*unit, 1]
            cells["keypoints"].append(keypoints)
    if hollow and not points:
        warn(f"Batches will leave out {len(hollow):,} of the boxes, which cover none of their image:{listing(hollow)}")
    more = pd.DataFrame([parts[0].more for parts in entries], index=table.index)
    table = pd.concat([table.assign(**{name: object_column(each) for name, each in cells.items()}), more], axis=1)
    if any(swaps := sorted({each for parts in entries for each in parts[0].flip_pairs})) and points:
        table.attrs[NOTES] = json.dumps({"keypoints": {"flip_pairs": swaps}})
    return table
