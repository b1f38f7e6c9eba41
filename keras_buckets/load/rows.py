"""An index as flat arrays, from which a batch's sources are cut in O(batch)."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xxhash
from numpy.typing import NDArray

from keras_buckets.index.columns import image_ids, integers
from keras_buckets.index.numbering import IntArray
from keras_buckets.load.spec import ImageRef

_FIELDS = ImageRef._fields[3:11]
_PIXELS_PER_FILE = 20_000  # What opening a file costs, in decoded pixels.
_WORTH_PROCESSES = 100_000_000


class Rows:
    """The rows of an index. `heights` and `widths` are what loading gives, after `max_side` and `turn`."""

    def __init__(self, table: pd.DataFrame, x_col: Any, max_side: int | None, masks: list[str] | None = None) -> None:
        self._table, self._x_col = table, x_col
        self.names: NDArray[np.object_] = table[x_col].to_numpy(object, copy=True)
        self._masks = None if masks is None else np.array(masks, dtype=object)
        heights, widths, turns = (integers(table, name) for name in ("height", "width", "turn"))
        self.heights, self.widths = _shrunk(heights, widths, max_side)
        sideways = turns % 180 != 0
        self._numbers = np.empty((len(table), len(_FIELDS)), np.int64)
        for position, (first, second) in enumerate([(heights, widths), (self.heights, self.widths)]):
            self._numbers[:, 2 * position] = np.where(sideways, second, first)
            self._numbers[:, 2 * position + 1] = np.where(sideways, first, second)
        for name in ("file_size", "orientation", "page"):
            self.column(name)[:] = integers(table, name)
        self.column("turn")[:] = turns % 360

    def __len__(self) -> int:
        return len(self.names)

    @property
    def has_masks(self) -> bool:
        return self._masks is not None

    def worth_processes(self) -> bool:
        """Whether decoding all rows once takes about as long as starting processes, or longer."""
        return bool((self.column("height") * self.column("width") + _PIXELS_PER_FILE).sum() > _WORTH_PROCESSES)

    def column(self, field: str) -> IntArray:
        """One of `ImageRef`'s integer fields, for every row."""
        return self._numbers[:, _FIELDS.index(field)]

    @cached_property
    def images(self) -> IntArray:
        """Each row's image, numbered in order of first appearance. Turned copies are one image."""
        upright = self._table.assign(height=self.column("height"), width=self.column("width"))
        return image_ids(upright, self._x_col, "page", "orientation", "height", "width")

    @cached_property
    def first_rows(self) -> IntArray:
        """Each image's first row."""
        return np.flatnonzero(np.diff(np.maximum.accumulate(self.images), prepend=-1))

    def identity(self) -> str:
        """A digest of the rows that does not depend on the folder that the files are in."""
        names = "\0".join(name.partition("::")[0].replace("\\", "/").rpartition("/")[2] for name in self.names)
        return xxhash.xxh3_64_hexdigest(names.encode("utf-8", "surrogatepass") + self._numbers.tobytes())

    def mtimes(self) -> NDArray[np.float64]:
        """Each row's `file_mtime`, or NaN."""
        if "file_mtime" not in self._table.columns:
            return np.full(len(self), np.nan)
        return self._table["file_mtime"].to_numpy(np.float64, na_value=np.nan)

    def take(self, rows: IntArray, stored: IntArray | None = None) -> list[ImageRef]:
        """These rows. `stored` gives each image's codec, offset, length and checksum."""
        numbers = self._numbers[rows].tolist()
        places = [()] * len(numbers) if stored is None else stored[self.images[rows]].tolist()
        masks = [None] * len(numbers) if self._masks is None else self._masks[rows].tolist()
        return [
            ImageRef(row, name, mask, *own, *place)
            for row, name, mask, own, place in zip(
                rows.tolist(), self.names[rows].tolist(), masks, numbers, places, strict=True
            )
        ]


def _shrunk(heights: IntArray, widths: IntArray, max_side: int | None) -> tuple[IntArray, IntArray]:
    if max_side is None:
        return heights, widths
    long = np.maximum(np.maximum(heights, widths), max_side)
    return np.maximum((heights * max_side + long // 2) // long, 1), np.maximum(
        (widths * max_side + long // 2) // long, 1
    )
