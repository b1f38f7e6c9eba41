"""Drawing the outlines of objects, once, at the size of the batch.

An outline is a list of polygons, each as x, y, x, y and so on; or COCO's dict of run lengths; or a mask that is drawn.
"""

from typing import Any

import cv2
import numpy as np
import xxhash
from pycocotools import mask as coco

from keras_buckets.arrays import Array
from keras_buckets.pixels.geometry import resize, warped
from keras_buckets.plan.warp import Box, Warp


def draw(outline: Any, warp: Warp, out: Array, value: int = 1, stride: int = 1) -> bool:
    """Give the `value` to the cells of `out` whose centres lie in the outline, and tell whether there are any."""
    if isinstance(outline, list):
        polygons = [warp.points(polygon.reshape(-1, 2)) / stride for polygon in outline]
        points, limits = np.concatenate(polygons), np.ceil(warp.target.corners() / stride - 0.5)
        low, high = np.floor(points.min(axis=0)).clip(*limits), np.ceil(points.max(axis=0)).clip(*limits)
        out = out[Box.between(np.stack([low, high])).slices()]
        if not out.size:
            return False
        # Only the outline's own box is drawn. It is transposed, because the library's masks lie column by column.
        runs = coco.frPyObjects([(polygon - low)[:, ::-1].ravel() for polygon in polygons], *out.shape[::-1])
        inside = coco.decode(coco.merge(runs)).T
    else:
        plane = (coco.decode(outline) if isinstance(outline, dict) else outline)[:, :, None]
        if stride == 1:  # Then the padding need not be made.
            size, out = warp.target.rounded_size(), out[warp.target.slices()]
            inside = warped(plane, warp._replace(target=Box(0, 0, *size), canvas=size), "nearest")[:, :, 0]
        else:
            cells = Box(0, 0, out.shape[0] * stride, out.shape[1] * stride)
            inside = resize(warped(plane, warp, "nearest"), cells, out.shape[:2], "nearest")[:, :, 0]
        left, top, width, height = cv2.boundingRect(inside := inside.astype(np.uint8, copy=False))
        inside, out = (each[top : top + height, left : left + width] for each in (inside, out))
    if out.itemsize == 1:  # A mask of its own.
        np.logical_or(out, inside, out=out.view(bool))
    else:
        out[inside != 0] = value
    return bool(inside.any())


def digest(outlines: list[Any]) -> str:
    parts = (np.concatenate(each).tobytes() if isinstance(each, list) else repr(each).encode() for each in outlines)
    return xxhash.xxh3_64_hexdigest(b"".join(map(xxhash.xxh3_64_digest, parts)))
