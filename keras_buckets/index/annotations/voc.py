"""Annotations of labelling tools: Pascal VOC and CVAT in XML, and LabelMe in JSON."""

import base64
import io
import math
import os
from typing import Any

import numpy as np

from keras_buckets.errors import InputError, within_limit
from keras_buckets.formats import others
from keras_buckets.index.annotations.base import Annotated, Annotations, Shape, names_of_image, reading, stated_size
from keras_buckets.index.annotations.outlines import as_outline, box_around, of_patch, within_box
from keras_buckets.tables.cells import class_name


def read_voc(root: Any, name: str, stem: str) -> Annotations:
    """The parts of an object are not objects. CVAT writes the rotation of a box as an attribute."""
    if root.tag != "annotation":
        raise InputError(f"{name} begins with <{root.tag}>, so it is neither Pascal VOC nor CVAT's XML.")
    where = f"{name}, its size"
    with reading("Pascal VOC", lambda: where):
        size = stated_size(*(root.findtext(f"size/{side}", "").strip() for side in ("height", "width")))
        image = Annotated(names_of_image(stem, root.findtext("filename", "").strip()), name, size)
        for number, thing in enumerate(root.findall("object"), 1):
            where, texts = f"{name}, object {number}", {each.tag: each.text for each in thing.iterfind("bndbox/*")}
            box = [float(texts[corner].replace(",", ".")) for corner in ("xmin", "ymin", "xmax", "ymax")]
            degrees = float(thing.findtext("attributes/attribute[name='rotation']/value") or 0)
            image.shapes.append(Shape(thing.findtext("name", ""), box, None, degrees=degrees))
    return Annotations([image])


def read_cvat(root: Any, name: str) -> Annotations:
    """The tags of an image become the column `tags`."""
    if root.find("track") is not None:
        raise InputError(f'{name} holds the tracks of a video. In CVAT, export it as "CVAT for images".')
    kinds = (each for each in root.iterfind("meta/*/labels/label") if each.findtext("type") != "tag")
    found = Annotations([], classes=[class_name(x.findtext("name", "")) for x in kinds if not x.findtext("parent")])
    element, has_tags = root, root.find("image/tag") is not None
    with reading("for CVAT", lambda: f"{name}, line {element.sourceline}"):
        for element in root.iterfind("image"):
            size, tags = stated_size(element.get("height"), element.get("width")), element.xpath("tag/@label")
            image = Annotated([element.attrib["name"]], f"{os.path.basename(name)}, line {element.sourceline}", size)
            image.more = {"tags": list(map(str, tags))} if has_tags else {}
            found.images.append(image)
            for element in element.xpath("*[not(self::tag)]"):  # noqa: B020
                if shape := element.get("label", "").strip() and _shape(element, size):
                    image.shapes.append(shape)
                else:
                    found.unused.append(f"{image.names[0]}: {element.tag} {element.get('label')!r}")
    return found


def _shape(element: Any, size: Any) -> Shape | None:
    """Lines, loose points and cuboids are no objects."""

    def numbers(keys: str, of: Any = element) -> list[float]:
        return [float(word) for key in keys.split() for word in of.attrib[key].replace(";", ",").split(",")]

    label, degrees = element.get("label"), float(element.get("rotation", 0))
    if element.tag == "box":
        return Shape(label, numbers("xtl ytl xbr ybr"), None, degrees=degrees)
    if element.tag == "polygon":
        return Shape(label, outline=as_outline(numbers("points")))
    if element.tag == "ellipse":
        x, y, across, down = numbers("cx cy rx ry")
        return Shape(label, outline=within_box([x - across, y - down, x + across, y + down], degrees, ellipse=True))
    if element.tag == "mask":
        top, left, height, width, *runs = map(int, numbers("top left height width rle"))
        within_limit("MAX_ENLARGED_PIXELS", sum(runs), "pixels in a mask")
        mask = np.repeat(np.arange(len(runs)) % 2 > 0, runs).reshape(height, width)
        return Shape(label, outline=of_patch(mask, top, left, *map(int, size)))
    joints = element.findall("points") if element.tag == "skeleton" else []
    seen = [0 if joint.get("outside") == "1" else 1 if joint.get("occluded") == "1" else 2 for joint in joints]
    points = [value for joint, how in zip(joints, seen, strict=True) for value in (*numbers("points", joint)[:2], how)]
    return Shape(label, points=points) if any(seen) else None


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
            if not (shape := entry["label"].strip() and _labelme_shape(entry, kind, size)):
                found.unused.append(f"{where}: {kind} {entry['label']!r}")
            elif group in groups and isinstance(shape.outline, list):
                groups[group] += shape.outline
            else:
                image.shapes.append(shape)
                groups |= {group: shape.outline} if group and isinstance(shape.outline, list) else {}
    return found


def _labelme_shape(entry: dict[str, Any], kind: str, size: Any) -> Shape | None:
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
