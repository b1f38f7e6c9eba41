"""Objects with their outlines or keypoints, and the crowds among which no object is marked."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_buckets.arrays import Array, Size, first_true, object_column
from keras_buckets.errors import InputError
from keras_buckets.fields.base import ArraySpec, Columns, TransformCall, TransformError
from keras_buckets.fields.objects import Objects, Parts
from keras_buckets.fields.outlines import digest, draw
from keras_buckets.fields.restoring import Outputs, Restorer
from keras_buckets.plan.warp import Warp


class Instances(Objects):
    """`"instances"`. Its cells and values are pairs: the objects' `Parts`, and a list of the outlines of crowds."""

    usual_column, own_options = "boxes", ("mask_stride", "flip_pairs")

    def read_table(self, columns: Columns) -> None:
        counts, parts = self.read_boxes(columns)
        has_points = columns.holds_arrays("keypoints") or "points" in self.settled
        found = {"keypoints": self.read_points(columns, "keypoints")} if has_points else {}
        found |= {"outlines": columns.outlines("outlines")} if columns.has("outlines") else {}
        if not found:
            raise InputError('"instances" needs the column "outlines" or "keypoints". For boxes alone, use "boxes".')
        for name, (own_counts, more) in found.items():
            if (row := first_true(own_counts != counts)) is not None:
                raise InputError(f"{columns.row_name(row)} has {counts[row]} boxes, but {name} for {own_counts[row]}.")
            parts |= more
        self.keep(counts, parts)
        self._crowds, self._has_masks = columns.crowds(), self._shapes.pop("outlines", None) is not None
        self.keywords = ("bboxes", "masks", *{"keypoints"} & set(found))

    def take(self, rows: Any) -> Any:
        return list(zip(self.cells[rows], self._crowds[rows], strict=True))

    def identity(self) -> tuple[Any, ...]:
        outlines = [outline for cell in self.cells for outline in cell.get("outlines", ())]
        return *super().identity(), digest(outlines), digest([each for cell in self._crowds for each in cell])

    def specs(self, canvas: Size) -> dict[str, ArraySpec]:
        size = tuple(-(-side // self.options.mask_stride) for side in canvas)
        masks = {"masks": ArraySpec((self.most, *size), "bool")} if self._has_masks else {}
        return super().specs(canvas) | masks | {"ignore": ArraySpec(size, "bool")}

    def warp(self, value: Any, warp: Warp) -> Any:
        parts = super().warp(value[0], warp)
        outlines = parts.get("outlines", ())
        planes = np.zeros((len(outlines) + 1, *warp.canvas), np.uint8)
        for outline, plane in zip(outlines, planes[:-1], strict=True):
            draw(outline, warp, plane)
        for crowd in value[1]:
            draw(crowd, warp, planes[-1])
        return self._with_planes(parts, planes)

    def _with_planes(self, parts: Parts, planes: Any) -> Any:
        """The value in which the `planes` stand for the outlines, and the last of them for the crowds."""
        return parts | ({"outlines": object_column(list(planes[:-1]))} if self._has_masks else {}), [planes[-1]]

    def write(self, value: Any, warp: Warp, out: Mapping[str, Array]) -> None:
        """An object is dropped if the edge cuts off its whole outline, though a corner of its box may remain."""
        parts, stride, kept = super().warp(value[0], warp), self.options.mask_stride, list[int]()
        out["ignore"][...] = False
        for crowd in value[1]:
            draw(crowd, warp, out["ignore"], stride=stride)
        if self._has_masks:
            out["masks"][...] = False
            at_edge = np.abs(parts["boxes"] - warp.target.corners().ravel()).min(axis=1) < 0.5
            for number, outline in enumerate(parts["outlines"]):
                if draw(outline, warp, out["masks"][len(kept)], stride=stride) or not at_edge[number]:
                    kept.append(number)
            parts = {name: part[kept] for name, part in parts.items()}
        self.fill_slots(parts, out)

    def to_transform(self, value: Any, call: TransformCall) -> dict[str, Any]:
        return super().to_transform(value[0], call) | {"masks": np.stack([*value[0].get("outlines", ()), *value[1]])}

    def from_transform(self, result: Mapping[str, Any], value: Any, call: TransformCall) -> Any:
        planes, count = np.asarray(result.get("masks", ())), len(value[0].get("outlines", ())) + 1
        if planes.shape != (count, *call.after):
            raise TransformError(f"must return all {count} 'masks' in their order, each with the size of the image.")
        parts, crowds = self._with_planes(value[0], planes)
        return super().from_transform(result, parts, call), crowds

    def restore(self, outputs: Outputs, restorer: Restorer) -> Outputs:
        """Masks are (objects, ..., height, width), whatever the data format."""
        masks = {path: column for path, column in outputs.items() if path[-1:] in (("masks",), ("ignore",))}
        others = {path: column for path, column in outputs.items() if path not in masks}
        return super().restore(others, restorer) | restorer.planes(masks)
