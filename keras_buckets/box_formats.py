"""The ways to write a box as four numbers, under the names that Keras gives them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_buckets.arrays import Size

BOX_FORMATS = "xyxy yxyx xywh center_xywh center_yxhw rel_xyxy rel_yxyx rel_xywh rel_center_xywh".split()


def from_xyxy(boxes: NDArray[Any], box_format: str, size: Size) -> NDArray[Any]:
    """Boxes, along the last axis, in another format. Relative ones are shares of `size`.

    >>> from_xyxy(np.array([10, 20, 30, 60]), "rel_center_xywh", (100, 200)).tolist()
    [0.1, 0.4, 0.1, 0.4]
    """
    first, second = boxes[..., :2], boxes[..., 2:4]
    if box_format.endswith(("wh", "hw")):
        first, second = (first + second) / 2 if "center" in box_format else first, second - first
    result = np.concatenate([first, second], axis=-1)
    if box_format.startswith("rel_"):
        result = result / (size[::-1] * 2)
    return result[..., [1, 0, 3, 2]] if _y_first(box_format) else result


def to_xyxy(boxes: NDArray[Any], box_format: str, size: Size | NDArray[Any]) -> NDArray[Any]:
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
