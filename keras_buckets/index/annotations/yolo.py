"""YOLO: a text file for each image, with a line for each object, and one file that names the classes."""

import math
import os
import re
from typing import Any, NamedTuple

import numpy as np
import yaml

from keras_buckets import files
from keras_buckets.errors import InputError, check_expansion
from keras_buckets.index.annotations.base import Annotated, Shape, read_bytes, reading
from keras_buckets.index.annotations.outlines import swapped_pairs
from keras_buckets.index.classes import distinct_names
from keras_buckets.index.names import NameFinder, plain_name
from keras_buckets.index.scan import ScanOptions
from keras_buckets.tables.cells import decode_text

YAML_SUFFIXES = (".yaml", ".yml")
_LISTS = ("classes.txt", "_darknet.labels", "obj.names", "classes.names")
_FOLDERS_UP = 3
# These text files often lie among the label files, but hold no labels.
NOT_LABELS = re.compile(r"(?i)(^|/)(readme|license|class|label|train|val|test|notes)[^/]*$")


class Classes(NamedTuple):
    """What a names file says. `point_shape` is the keypoints of an object, and the numbers for each."""

    file: str
    names: dict[int, Any]
    point_shape: tuple[int, ...] = ()
    flip_pairs: tuple[tuple[int, int], ...] = ()
    splits: tuple[str, ...] = ()


def read_classes(name: str, options: ScanOptions) -> Classes | None:
    """`None` for a YAML file that is about something else."""
    text = decode_text(read_bytes(name, options), name, options.encoding)
    if files.suffix(name) not in YAML_SUFFIXES:
        return Classes(name, distinct_names(dict(enumerate(text.rstrip().splitlines()))))
    try:
        # This loader builds only strings, so a class called `no` does not become False. It does not copy aliases.
        document: Any = "names" in text and yaml.load(text, yaml.BaseLoader)
        if not isinstance(document, dict) or not isinstance(names := document.get("names"), dict | list):
            return None
        names = {int(key): value for key, value in (names.items() if isinstance(names, dict) else enumerate(names))}
        if not all(isinstance(each, str) for each in names.values()):
            raise ValueError("each name must be plain text")
        check_expansion(sum(map(len, names.values())), len(text))
        shape, order = ([*map(int, document.get(key) or ())] for key in ("kpt_shape", "flip_idx"))
        listed = (each if isinstance(each, list) else [each] for each in map(document.get, ("train", "val", "test")))
        splits = {path: None for each in listed for path in each if isinstance(path, str)}
        return Classes(name, distinct_names(dict(sorted(names.items()))), (*shape,), swapped_pairs(order), (*splits,))
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"The class names in {name} cannot be read: {error}. Correct the file.") from None


def find_classes(labels: str, images: list[str], options: ScanOptions) -> Classes | None:
    """What the set's own YAML file says, or else the nearest list of names, in the folder `labels` or above it."""
    found, folder = list[Classes](), labels
    for _ in range(_FOLDERS_UP):
        entries = sorted(NameFinder(options.storage_options).entries(folder), key=lambda x: (x not in _LISTS, x))
        lists = [name for name in entries if name in _LISTS or name.endswith(".names")][: not found]
        for name in lists + [name for name in entries if name.endswith(YAML_SUFFIXES)]:
            classes = read_classes(files.join(folder, name), options)
            found += [classes] if classes and (name in lists or _is_about(classes, labels, images)) else []
        folder = files.parent(folder.rstrip("/"))
    if other := next((each for each in found if each.names != found[0].names), None):
        raise InputError(f"{found[0].file} and {other.file} name other classes. Pass the right one as annotations=.")
    return found[-1] if found else None


def _is_about(classes: Classes, labels: str, images: list[str]) -> bool:
    """A YAML file is the set's own if it lies at the set's root, or if the end of a split's path leads to an image."""
    folder = files.own_path(files.parent(classes.file)).rstrip("/")
    root = (files.own_path(labels) + "/").rpartition("/labels/")[0] or files.own_path(labels)
    parts = [plain_name(split).removesuffix(".txt").split("/")[-8:] for split in classes.splits]
    starts = tuple(f"{folder}/{'/'.join(each[cut:])}/" for each in parts for cut in range(len(each)))
    is_usual = os.path.basename(classes.file) in ("data.yaml", "dataset.yaml") or all(len(x) == 1 for x in parts)
    return (is_usual and folder.startswith(root)) or any(files.own_path(each).startswith(starts) for each in images)


def read_yolo(name: str, stem: str, classes: Classes | None, options: ScanOptions) -> Annotated:
    """A line is a class, and then a box, a box and its keypoints, or an outline."""
    image, text = Annotated([stem], name), decode_text(read_bytes(name, options), name, None, is_short=True)
    with reading("YOLO", lambda: f"{name}, line {number}"):
        for number, line in enumerate(text.splitlines(), 1):  # noqa: B007
            image.shapes += [_shape(*map(float, line.split()), classes=classes)] if line.strip() else []
    return image


def _shape(kind: float, *values: float, classes: Classes | None) -> Shape:
    if not all(map(math.isfinite, values)) or not kind.is_integer() or kind < 0:
        raise ValueError("it must be the number of a class, and then coordinates")
    if classes is not None and int(kind) not in classes.names:
        raise ValueError(f"{classes.file} names {len(classes.names)} classes, and not {int(kind)}")
    count, each = (classes and classes.point_shape) or (0, 3)
    label = classes.names[int(kind)] if classes else int(kind)
    if len(values) == 4 + count * each:
        points = (values[start : start + each] for start in range(4, len(values), each))
        return Shape(label, values[:4], points=[value for point in points for value in (*point, 2.0 * any(point))[:3]])
    if count or len(values) < 6 or len(values) % 2:
        problem = f"it has {len(values)} numbers after the class."
        raise ValueError(f"{problem} A box has 4, an outline has pairs, and keypoints need kpt_shape in data.yaml")
    return Shape(label, outline=[np.array(values)])


def check_lines(images: list[Annotated], given_format: str | None) -> None:
    """Refuse pixels in place of shares, and lines that are a box with more numbers, which look like an outline."""
    way_out = "Remove any scores and track numbers. Keypoints need kpt_shape in data.yaml"
    for image in images if (given_format or "rel_").startswith("rel_") else ():
        if any(max(shape.outline[0] if shape.outline else shape.box) > 1.5 for shape in image.shapes):
            way_out += ', and pixels need bounding_box_format="center_xywh".'
            raise InputError(f"{image.where}: YOLO's coordinates lie between 0 and 1. {way_out}")
    lines = [shape.outline[0] if shape.outline else () for image in images for shape in image.shapes]
    if len(set(map(len, lines))) == 1 and len(lines[0]) not in (0, 8) and len(lines) > 2:  # 8 are a turned box.
        pairs = np.reshape(lines, (len(lines), -1, 2))
        inside = (np.abs(pairs[:, 2:] - pairs[:, :1]) <= pairs[:, 1:2] / 2 + 0.01) | (pairs[:, 2:] == 0)
        if inside.all() or (pairs.shape[1] == 3 and (pairs[:, 2, 1] == 1).all()):
            raise InputError(f"The lines in {images[0].where} and the rest look like boxes and more. {way_out}.")
