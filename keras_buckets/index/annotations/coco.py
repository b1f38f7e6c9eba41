"""COCO's JSON, which CVAT, Label Studio and Roboflow export too."""

import collections
import os
from typing import Any

from keras_buckets.errors import InputError, counted, listing, warn
from keras_buckets.index.annotations.base import Annotated, stated_size


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("images"), list) and "categories" in document


def read_coco(document: dict[str, Any], name: str) -> list[Annotated]:
    """Ids may have gaps, and may be numbers or text. Crowds are regions and not objects, so they are left out."""
    file = where = os.path.basename(name)
    images: dict[str, Annotated] = {}
    crowds, used = [], set()
    try:
        classes = {str(each["id"]): each["name"] for each in document["categories"]}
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
            if int(entry.get("iscrowd") or 0):
                crowds.append(f"{where}, in {images[str(entry['image_id'])].names[0]}")
            else:
                _add(images[str(entry["image_id"])], entry, classes[str(entry["category_id"])])
                used.add(str(entry["category_id"]))
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{where} lacks the key {error}. Export the annotations again, as COCO with boxes.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{where} is not valid COCO: {error}. Correct it, or export the annotations again.") from None
    if crowds:
        warn(f"Left out {counted(len(crowds), 'crowd region')}, since a crowd is not one object:{listing(crowds)}")
    if twice := [name for name, count in collections.Counter(classes[key] for key in used).items() if count > 1]:
        warn(f"{file} has several categories named {sorted(twice)}. Each name is one class; rename those that differ.")
    return list(images.values())


def _add(image: Annotated, entry: dict[str, Any], label: Any) -> None:
    flat = [float(value) for value in entry.get("keypoints") or ()]
    if len(flat) % 3:
        raise ValueError(f"keypoints come as x, y and visibility, but there are {len(flat)} numbers")
    points = [flat[start : start + 3] for start in range(0, len(flat), 3)]
    if entry.get("bbox"):
        if len(entry["bbox"]) != 4:
            raise ValueError(f"a bbox is x, y, width and height, not {entry['bbox']}")
        left, top, width, height = map(float, entry["bbox"])
        box = [left, top, left + width, top + height]
    else:  # Some tools give only the outline or the points.
        outlines = entry.get("segmentation") if isinstance(entry.get("segmentation"), list) else ()
        flat = [value for outline in outlines or () for value in outline] or [v for p in points if p[2] for v in p[:2]]
        if not flat:
            raise KeyError("bbox")
        box = [min(flat[::2]), min(flat[1::2]), max(flat[::2]), max(flat[1::2])]
    image.boxes.append(box)
    image.labels.append(label)
    image.keypoints.append(points)
