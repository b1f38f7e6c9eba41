"""Numbers as the table holds them."""

import re
from typing import Any

import numpy as np

from keras_buckets.arrays import Array
from keras_buckets.fields.base import Columns, Field, Geometry
from keras_buckets.fields.restoring import Outputs, Restorer, first_shape
from keras_buckets.fields.scores import Scoring, as_matrix

_COORDINATES = re.compile(r"(.*[_ .])?c?[xy](\d+|min|max|[_ .].*)?|.*(keypoint|landmark|bbox).*|box(es)?|points|kps")


class Numbers(Field):
    """`"raw"`."""

    mixable = fits_table = True
    pads_unasked = False  # The numbers may be places or sizes in the image.

    def read_table(self, columns: Columns) -> None:
        self.cells = columns.numbers(self.column, "y_col")

    def check(self, geometry: Geometry) -> None:
        names = self.column if isinstance(self.column, list | tuple) else [self.column]
        alike = [name for name in names if _COORDINATES.fullmatch(str(name).lower())]
        is_moved = geometry.resizes or geometry.turns or geometry.shifts
        if self.cells[0].size > 1 and len(alike) >= min(len(names), 2) and (is_moved or geometry.transform_moves()):
            self.fault = (
                f"The columns {alike} look like places in the image. Raw labels stay as they are, while these options "
                'move the pixels. Use label_mode="keypoints" or "boxes", which follow them. If they are no such '
                "places, give the columns other names."
            )

    def restore(self, outputs: Outputs, restorer: Restorer) -> Outputs:
        shape = self.cells.shape[1:] if hasattr(self, "cells") else None
        others = {path: column for path, column in outputs.items() if first_shape(column) != shape}
        return outputs | restorer.unmatched(others)

    def columns(self, outputs: list[Array], scoring: Scoring) -> dict[str, list[Any]]:
        if isinstance(self.column, list | tuple):
            values = as_matrix(outputs, (len(self.column),), f"one number for each of {list(self.column)}")
            return {f"predicted_{name}": each.tolist() for name, each in zip(self.column, values.T, strict=True)}
        return {"predicted": [float(row.item()) if row.size == 1 else row.tolist() for row in outputs]}

    def titles(self, values: Any) -> list[str]:
        return [np.array2string(row, precision=3, threshold=8) for row in values]


class InputColumn(Field):
    """`"column"`: numbers or text that the model gets beside the image."""

    def read_table(self, columns: Columns) -> None:
        self.cells = columns.numbers_or_texts(self.column, "inputs")

    def served(self, value: Any) -> Array:
        """A client's value as a batch of one."""
        array = np.array([value], object if isinstance(value, str) else None)
        return array.astype(np.float32) if array.dtype.kind in "fb" else array
