"""LabelMe: a JSON file for each image."""

import base64
import io
import math
from typing import Any

import numpy as np

from keras_buckets.errors import within_limit
from keras_buckets.formats import others
from keras_buckets.index.annotations.base import Annotated, Annotations, Shape, names_of_image, reading, stated_size
from keras_buckets.index.annotations.outlines import box_around, of_patch, within_box


def is_labelme(document: Any) -> bool:
    return isinstance(document, dict) and "shapes" in document and "imagePath" in document


def read_labelme(document: dict[str, Any], name: str, stem: str) -> Annotations:
    """Polygons with one label and one `group_id` are one object. The flags of an image become the column `tags`."""
    where, groups = name, dict[Any, list[Any]]()
    with reading("for LabelMe", lambda: where):
        size, flags = stated_size(document.get("imageHeight"), document.get("imageWidth")), document.get("flags")
        more = {"tags": [flag for flag, is_set in flags.items() if is_set]} if flags else {}
        found = Annotations([image := Annotated(names_of_image(stem, document["imagePath"]), name, size, more=more)])
        for number, entry in enumerate(document["shapes"], 1):
            where, kind = f"{name}, shape {number}", entry.get("shape_type") or "polygon"
            group = None if entry.get("group_id") is None else (entry["label"], entry["group_id"])
            if not (shape := entry["label"].strip() and _shape(entry, kind, size)):
                found.unused.append(f"{where}: {kind} {entry['label']!r}")
            elif group in groups and isinstance(shape.outline, list):
                groups[group] += shape.outline
            else:
                image.shapes.append(shape)
                groups |= {group: shape.outline} if group and isinstance(shape.outline, list) else {}
    return found


def _shape(entry: dict[str, Any], kind: str, size: Any) -> Shape | None:
    """Lines and points are no objects. The corners of a rectangle come in the order in which they were drawn."""
    label, points = entry["label"], np.array(entry["points"], np.float64).reshape(-1, 2)
    if kind == "rectangle":
        return Shape(label, box_around([points]).tolist(), None)
    if kind == "circle":
        return Shape(label, outline=within_box(points[0] + np.array([[-1], [1]]) * math.dist(*points), ellipse=True))
    if kind == "mask":
        with others.opened(io.BytesIO(base64.b64decode(entry["mask"])), "PNG") as mask:
            within_limit("MAX_ENLARGED_PIXELS", mask.width * mask.height, "pixels")
            pixels = np.asarray(mask.convert("L"))
        return Shape(label, outline=of_patch(pixels, *map(int, (*points[0, ::-1], *size))))
    is_polygon = kind in ("polygon", "rotation", "oriented_rectangle") and len(points) > 2
    return Shape(label, outline=[points.ravel()]) if is_polygon else None
