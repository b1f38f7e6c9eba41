"""YOLO: a text file for each image, with a line for each object, and one file that names the classes."""

import math
import os
from typing import Any, NamedTuple

import numpy as np
import yaml

from keras_buckets import files
from keras_buckets.errors import InputError, warn
from keras_buckets.index.annotations.base import Annotated, read_bytes, swapped_pairs
from keras_buckets.sources import source_for
from keras_buckets.tables.cells import decode_text

_NAMES_FILES = ("classes.txt", "_darknet.labels", "obj.names", "classes.names", "data.yaml", "dataset.yaml")
_NAMES_SUFFIXES = (".names", ".yaml", ".yml")
_FOLDERS_UP = 3
_OVERHANG = 0.5  # A box may reach a little over the edge. Beyond this, the numbers cannot be shares.
# These text files often lie among the label files, but hold no labels.
NOT_LABELS = ("readme", "license", "classes", "train", "val", "test", "notes")


class Classes(NamedTuple):
    """What a names file says. `point_shape` is the keypoints of an object, and the numbers for each."""

    file: str
    names: dict[int, str]
    point_shape: tuple[int, int] | None = None
    flip_pairs: tuple[tuple[int, int], ...] = ()


def read_classes(name: str, storage: files.StorageOptions) -> Classes | None:
    """`None` for a YAML file that is about something else."""
    text = decode_text(read_bytes(name, storage), name)
    if files.suffix(name) not in (".yaml", ".yml"):
        return Classes(name, dict(enumerate(line.strip() for line in text.rstrip().splitlines())))
    try:
        # This loader builds only strings, so a class called `no` does not become False.
        document: Any = yaml.load(text, yaml.BaseLoader)
        if not isinstance(document, dict) or not isinstance(document.get("names"), dict | list):
            return None
        names, shape = document["names"], document.get("kpt_shape")
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        swaps = swapped_pairs(list(map(int, document.get("flip_idx") or ())))
        return Classes(name, {int(key): value for key, value in pairs}, shape and (int(shape[0]), int(shape[1])), swaps)
    except (yaml.YAMLError, ValueError, TypeError, IndexError) as error:
        raise InputError(f"The class names in {name} cannot be read: {error}. Correct the file.") from None


def find_classes(folder: str, storage: files.StorageOptions) -> Classes | None:
    """The nearest names file in `folder` or above it."""
    for _ in range(_FOLDERS_UP):
        others = [] if files.is_url(folder) else sorted(os.listdir(folder))
        for name in (*_NAMES_FILES, *(other for other in others if other.endswith(_NAMES_SUFFIXES))):
            try:
                source_for(path := files.join(folder, name), storage).stat(path)
            except FileNotFoundError:
                continue
            if (classes := read_classes(path, storage)) is not None:
                return classes
        folder = files.parent(folder.rstrip("/"))
    warn("There is no classes.txt, .names or data.yaml file beside or above the labels, so the classes are numbers.")
    return None


def read_yolo(data: bytes, name: str, stem: str, classes: Classes | None) -> Annotated:
    """A line is a class, and then a box, a box and its keypoints, or an outline; all as shares of the size."""
    image = Annotated([stem], name, flip_pairs={classes.flip_pairs} if classes else set(), relative=True)
    for number, line in enumerate(decode_text(data, name).splitlines(), 1):
        try:
            if line.strip():
                _add(image, [float(word) for word in line.split()], classes)
        except ValueError as error:
            raise InputError(f"{name}, line {number}: {line.strip()[:200]!r} cannot be read: {error}.") from None
    return image


def _add(image: Annotated, numbers: list[float], classes: Classes | None) -> None:
    kind, *values = numbers
    if not all(map(math.isfinite, numbers)) or not kind.is_integer() or kind < 0:
        raise ValueError("it must be the number of a class, and then coordinates")
    if classes is not None and int(kind) not in classes.names:
        raise ValueError(f"{classes.file} names {len(classes.names)} classes, and not {int(kind)}. Add it there")
    count, each = (classes and classes.point_shape) or (0, 3)
    if len(values) == 4 + count * each:
        x, y, width, height = values[:4]
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        points = [values[start : start + each] for start in range(4, len(values), each)]
        image.keypoints.append([[*point, 2.0 * any(point)][:3] for point in points])
    elif not count and len(values) >= 6 and len(values) % 2 == 0:
        box = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    else:
        raise ValueError(
            f"it has {len(values)} numbers after the class. A box has 4, an outline has pairs, and keypoints need "
            "kpt_shape in data.yaml"
        )
    if max(box) > 1 + _OVERHANG or min(box) < -_OVERHANG:
        raise ValueError("YOLO's coordinates lie between 0 and 1. Divide them by the image's width and height")
    image.outlines.append([] if len(values) == 4 + count * each else [np.array(values)])
    image.boxes.append(box)
    image.labels.append(int(kind) if classes is None else classes.names[int(kind)])
