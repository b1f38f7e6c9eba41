"""The ways to write a box as four numbers, under the names that Keras gives them."""

import numpy as np

from keras_buckets.arrays import Array, Size

BOX_FORMATS = "xyxy yxyx xywh center_xywh center_yxhw rel_xyxy rel_yxyx rel_xywh rel_center_xywh".split()


def from_xyxy(boxes: Array, box_format: str, size: Size) -> Array:
    """Boxes, along the last axis, in another format. Relative ones are shares of `size`."""
    first, second = boxes[..., :2], boxes[..., 2:4]
    if box_format.endswith(("wh", "hw")):
        first, second = (first + second) / 2 if "center" in box_format else first, second - first
    result = np.concatenate([first, second], axis=-1)
    if box_format.startswith("rel_"):
        result = result / (size[::-1] * 2)
    return result[..., [1, 0, 3, 2]] if _y_first(box_format) else result


def to_xyxy(boxes: Array, box_format: str, size: Size | Array) -> Array:
    """The inverse of `from_xyxy`. Each box may have its own `size`."""
    boxes = boxes[..., [1, 0, 3, 2]] if _y_first(box_format) else boxes[..., :4]
    if box_format.startswith("rel_"):
        boxes = boxes * np.asarray(size)[..., [1, 0, 1, 0]]
    if not box_format.endswith(("wh", "hw")):
        return boxes
    first = boxes[..., :2] - boxes[..., 2:] / 2 if "center" in box_format else boxes[..., :2]
    return np.concatenate([first, first + boxes[..., 2:]], axis=-1)


def _y_first(box_format: str) -> bool:
    return box_format.rpartition("_")[2].startswith("y")
