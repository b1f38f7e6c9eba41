"""Pascal VOC: an XML file for each image, as labelImg writes them."""

from xml.etree import ElementTree

from keras_buckets.errors import InputError
from keras_buckets.index.annotations.base import Annotated, stated_size

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(data: bytes, name: str, stem: str) -> Annotated:
    """Read one XML file. `stem` is that file's name without its suffix.

    The stem is tried before the name that the file states, because that one is out of date if the files were renamed.
    """
    try:
        root = ElementTree.fromstring(data.lstrip())
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{name} is not valid XML: {error}. Correct it, or export it again.") from None
    if root.tag != "annotation":
        raise InputError(f"{name} is not Pascal VOC: it begins with <{root.tag}>. Export as VOC, COCO or YOLO.")
    where = f"{name}, its size"
    try:
        size = stated_size(*(root.findtext(f"size/{side}", "").strip() for side in ("height", "width")))
        image = Annotated([stem, *filter(None, [root.findtext("filename", "").strip()])], name, size)
        for number, thing in enumerate(root.findall("object"), 1):  # The parts of an object are not objects.
            where = f"{name}, object {number}"
            image.boxes.append([_number(thing, corner) for corner in _CORNERS])
            image.labels.append(thing.findtext("name", "").strip())
    except ValueError as error:
        raise InputError(f"{where}: {error}. Correct the file.") from None
    return image


def _number(thing: ElementTree.Element, corner: str) -> float:
    text = thing.findtext(f"bndbox/{corner}")
    if text is None:
        raise ValueError(f"it has no <bndbox> with <{corner}>")
    return float(text.replace(",", "."))
