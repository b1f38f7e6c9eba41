"""Numbers as the table holds them."""

import re
from typing import Any

from keras_buckets.arrays import IntArray
from keras_buckets.errors import warn
from keras_buckets.fields.base import Field, Given, Moves

_COORDINATES = re.compile(
    r"(.*[_ .])?c?[xy](\d+|_?min|_?max|[_ .].*)?|.*(keypoint|landmark|bbox).*|box(es)?|(points|kps)"
)


class Numbers(Field):
    """`label_mode="raw"`."""

    mixable = True
    pads_unasked = False  # The numbers may be places or sizes in the image.

    def __init__(self, given: Given) -> None:
        self._values = given.columns.numbers(given.column, "y_col")
        self._names = list(given.column) if isinstance(given.column, list | tuple) else [given.column]

    def advise(self, moves: Moves) -> None:
        alike = [name for name in self._names if _COORDINATES.fullmatch(str(name).lower())]
        if moves.moved and self._values[0].size > 1 and len(alike) >= min(len(self._names), 2):
            warn(
                f"The columns {alike} look like places in the image. Raw labels stay as they are, while these options "
                'move the pixels. Use label_mode="keypoints" or "boxes", which follow them.'
            )

    def take(self, rows: IntArray) -> Any:
        return self._values[rows]

    def identity(self) -> tuple[Any, ...]:
        return (self._values,)
