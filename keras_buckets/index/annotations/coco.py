"""COCO's JSON, which CVAT, Label Studio and Roboflow export too."""

import os
import re
from typing import Any

from keras_buckets.errors import InputError
from keras_buckets.index.annotations.base import NO_BOX, Annotated, Annotations, Shape, reading, stated_size
from keras_buckets.index.annotations.outlines import as_outline, swapped_pairs
from keras_buckets.index.classes import distinct_names
from keras_buckets.tables.cells import class_name

_SIDE = re.compile(r"(?i:left|right|(?<![a-z])[lr](?![a-z]))|^[LRlr](?=[A-Z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def read_coco(document: dict[str, Any], name: str) -> Annotations:
    """Ids may have gaps, and may be numbers or text."""
    file, part, number = os.path.basename(name), "its categories", None
    images: dict[str, Annotated] = {}
    with reading("COCO", lambda: f"{file}, {part} {number or ''}".strip()):
        kinds = {str(each["id"]): each for each in document["categories"]}
        classes = distinct_names({key: each["name"] for key, each in kinds.items()})
        # Roboflow adds an empty category above the real ones, often with the name of one, which then keeps that name.
        own = {each["name"]: key for key, each in kinds.items() if each.get("supercategory") == each["name"]}
        classes |= {key: class_name(name) for name, key in own.items()}
        part = "image"
        for number, image in enumerate(document["images"], 1):
            size, where = stated_size(image.get("height"), image.get("width")), f"{file}, image {number}"
            described = Annotated([str(image["file_name"])], where, size, more={"image_id": image["id"]})
            if (first := images.setdefault(str(image["id"]), described)) is not described:
                raise InputError(f"{where}: the id {image['id']} is also that of {first.names[0]}. Make ids unique.")
        part, with_points = "annotation", set()
        for number, entry in enumerate(document.get("annotations", ()), 1):
            image, kind = images.get(str(entry["image_id"])), str(entry["category_id"])
            if image is None or kind not in classes:
                key = "category_id" if image else "image_id"
                problem = f"{file}, annotation {number} has the {key} {entry[key]}, which is not listed."
                raise InputError(f"{problem} Add it.")
            image.shapes.append(shape := _shape(entry, classes[kind]))
            if shape.points:
                with_points.add(kind)
        swaps = {swapped_pairs(_mirrored(kinds[kind].get("keypoints") or [])) for kind in with_points}
    ids = [[name, kinds[key]["id"]] for key, name in classes.items()]
    return Annotations(list(images.values()), "xywh", list(classes.values()), flip_pairs=swaps, ids=ids)


def _mirrored(names: list[Any]) -> list[int]:
    """For each keypoint, the one whose name differs only in the side, or itself."""
    plain = [str(name) for name in names]
    others = (_SIDE.sub(lambda side: _OTHER_SIDE[side[0].lower()], name).lower() for name in plain)
    numbers = {name.lower(): number for number, name in enumerate(plain)}
    return [numbers.get(other, number) for number, other in enumerate(others)]


def _shape(entry: dict[str, Any], label: Any) -> Shape:
    """Some tools give only the outline or the points. CVAT writes the rotation of each box that was drawn as one."""
    box, points, outline = entry.get("bbox") or NO_BOX, entry.get("keypoints") or (), entry.pop("segmentation", ())
    if len(box) != 4 or len(points) % 3:
        raise ValueError(f"a bbox is x, y, width and height, and each keypoint is x, y and visibility, unlike {box}")
    if box is NO_BOX and not outline and not any(points):
        raise KeyError("bbox")
    try:
        outline = as_outline(outline) if outline else ()
    except (ValueError, TypeError, KeyError):
        outline = () if box is not NO_BOX else as_outline(outline)  # It is refused only where it is needed.
    is_crowd = bool(int(flag)) if (flag := entry.get("iscrowd")) else False
    if outline or type(more := entry.get("attributes")) is not dict or more.get("rotation") is None:
        return Shape(label, box, outline, points, 0, is_crowd)
    return Shape(label, box, None, points, float(more["rotation"] or 0), is_crowd)
