"""Pascal VOC: an XML file for each image, as labelImg writes them."""

from typing import Any

from keras_buckets.errors import InputError
from keras_buckets.index.annotations.base import Annotated, Annotations, Shape, names_of_image, reading, stated_size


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
