"""Annotations joined to the images of a folder, and checked against them."""

import contextlib
import gc
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from keras_buckets import files
from keras_buckets.errors import InputError, counted, listing, warn
from keras_buckets.index.annotations.base import Annotated
from keras_buckets.index.annotations.finder import SPLIT, ImageFinder
from keras_buckets.index.annotations.objects import with_objects
from keras_buckets.index.annotations.read import read_annotations
from keras_buckets.index.measure import measure, report_unreadable
from keras_buckets.index.scan import Known, Scanned, ScanOptions, scan
from keras_buckets.sources import exists

_ANY_FOLDER = "If the names state another folder and these images are right, pass their folder as directory= too."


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
    """The entry of each image, in the order of the annotations."""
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
