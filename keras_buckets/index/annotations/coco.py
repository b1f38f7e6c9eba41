"""COCO's JSON, which CVAT, Label Studio and Roboflow export too."""

import collections
import os
import re
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from keras_buckets.errors import InputError, warn
from keras_buckets.index.annotations.base import Annotated, checked_outlines, stated_size, swapped_pairs

_SIDE = re.compile(r"(?i:left|right|(?<![a-z])[lr](?![a-z]))|^[LRlr](?=[A-Z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("images"), list) and "categories" in document


def read_coco(document: dict[str, Any], name: str) -> list[Annotated]:
    """Ids may have gaps, and may be numbers or text. Crowds are regions and not objects, so they are kept apart."""
    file = where = os.path.basename(name)
    images: dict[str, Annotated] = {}
    used = set()
    try:
        classes = {str(each["id"]): each["name"] for each in document["categories"]}
        swaps = {str(each["id"]): _mirrored(each.get("keypoints") or []) for each in document["categories"]}
        for number, image in enumerate(document["images"], 1):
            where = f"{file}, image {number}"
            if str(image["id"]) in images:
                raise InputError(
                    f"{where}: the id {image['id']} is also that of {images[str(image['id'])].names[0]}. "
                    "Make ids unique."
                )
            size = stated_size(image.get("height"), image.get("width"))
            images[str(image["id"])] = Annotated([str(image["file_name"])], where, size)
        for number, entry in enumerate(document.get("annotations", ()), 1):
            where = f"{file}, annotation {number}"
            for key, known, part in (("image_id", images, "images"), ("category_id", classes, "categories")):
                if str(entry[key]) not in known:
                    raise InputError(
                        f"{where} has the {key} {entry[key]}, which is not among the {part}. "
                        "Add it, or remove the annotation."
                    )
            category = str(entry["category_id"])
            _add(images[str(entry["image_id"])], entry, classes[category], swaps[category])
            used.add(category)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{where} lacks the key {error}. Export the annotations again, as COCO with boxes.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{where} is not valid COCO: {error}. Correct it, or export the annotations again.") from None
    if twice := [name for name, count in collections.Counter(classes[key] for key in used).items() if count > 1]:
        warn(f"{file} has several categories named {sorted(twice)}. Each name is one class; rename those that differ.")
    return list(images.values())


def _mirrored(names: list[Any]) -> list[int]:
    """For each keypoint, the one whose name differs only in the side, or itself."""
    plain = [str(name) for name in names]
    others = (_SIDE.sub(lambda side: _OTHER_SIDE[side[0].lower()], name).lower() for name in plain)
    numbers = {name.lower(): number for number, name in enumerate(plain)}
    return [numbers.get(other, number) for number, other in enumerate(others)]


def _add(image: Annotated, entry: dict[str, Any], label: Any, mirrored: list[int]) -> None:
    flat = [float(value) for value in entry.get("keypoints") or ()]
    if len(flat) % 3:
        raise ValueError(f"keypoints come as x, y and visibility, but there are {len(flat)} numbers")
    points = [flat[start : start + 3] for start in range(0, len(flat), 3)]
    try:
        (outline,) = checked_outlines([entry.get("segmentation") or []])
    except ValueError:
        if not entry.get("bbox"):
            raise
        outline = []  # The box is usable, so the outline is refused only where it is needed.
    if entry.get("bbox"):
        if len(entry["bbox"]) != 4:
            raise ValueError(f"a bbox is x, y, width and height, not {entry['bbox']}")
        left, top, width, height = map(float, entry["bbox"])
        box = [left, top, left + width, top + height]
    elif isinstance(outline, dict):  # Some tools give only the outline or the points.
        left, top, width, height = coco_mask.toBbox(outline).tolist()
        box = [left, top, left + width, top + height]
    else:
        flat = [value for polygon in outline for value in polygon] or [v for p in points if p[2] for v in p[:2]]
        if not flat:
            raise KeyError("bbox")
        box = [min(flat[::2]), min(flat[1::2]), max(flat[::2]), max(flat[1::2])]
    if int(entry.get("iscrowd") or 0):
        return image.crowds.append(outline or [np.array(box)[[0, 1, 2, 1, 2, 3, 0, 3]]])
    image.flip_pairs |= {swapped_pairs(mirrored)} if points else set()
    image.outlines.append(outline)
    image.boxes.append(box)
    image.labels.append(label)
    image.keypoints.append(points)
