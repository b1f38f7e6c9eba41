"""An index as flat arrays, from which a batch's rows are cut in a time that does not grow with the table."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from keras_buckets import files
from keras_buckets.arrays import Array, FloatArray, IntArray, group_sizes
from keras_buckets.errors import InputError, within_limit
from keras_buckets.index import columns
from keras_buckets.options import PixelOptions, PlanOptions
from keras_buckets.pixels.decode import ImageRef, RefBlock, Survey
from keras_buckets.plan.base import ALONE, Plan, PlanInput, Ranks
from keras_buckets.plan.patches import kind_of_plan
from keras_buckets.plan.sizing import scaled, sized
from keras_buckets.sources.locations import is_member, location_of

_FIELDS = ImageRef._fields[2:10]
_SURVEYED = 32
_OWN_SIZE = PixelOptions()
_PIXELS_PER_FILE = 20_000  # Opening a file takes about as long as decoding this many pixels.
_WORTH_PROCESSES = 100_000_000


class Rows:
    """The rows of an index. `sizes` holds each row's (height, width) after the sizing rule and `turn`.
    `resampled_again` says that some row's planned size differs from the one at which it is decoded and stored."""

    def __init__(self, table: pd.DataFrame, x_col: Any = "filename", pixels: PixelOptions = _OWN_SIZE) -> None:
        self._table, self._x_col = table, x_col
        self.names: Array = table[x_col].to_numpy(object, copy=True)
        self._numbers = self._own_numbers = np.empty((len(table), len(_FIELDS)), np.int64)
        for name in ("file_size", "orientation", "page"):
            self.column(name)[:] = columns.integers(table, name)
        self.column("turn")[:] = columns.integers(table, "turn") % 360
        sideways = self.column("turn") % 180 != 0
        displayed = self.turned_sizes()
        if sideways.any():
            displayed = np.where(sideways[:, None], displayed[:, ::-1], displayed)
        self._numbers[:, :2], self._numbers[:, 2:4] = displayed, sized(displayed, pixels, stored=True)
        self.sizes, self.resized = sized(self.turned_sizes(), pixels), pixels.resizes
        if self.resized and len(self) and (gained := self.sizes.prod(axis=1) - displayed.prod(axis=1)).max() > 0:
            what = f"pixels that sizing would add to {self.names[gained.argmax()]} (see max_side)"
            within_limit("MAX_ENLARGED_PIXELS", int(gained.max()), what)
        self.resampled_again = self.resized and bool((self.sizes.prod(axis=1) != self.stored_pixels()).any())

    def store_at_least(self, sizes: IntArray) -> IntArray:
        """Raise the stored sizes towards these, which are after `turn`. Return the images whose size has changed."""
        sizes = np.where(self.column("turn")[:, None] % 180 != 0, sizes[:, ::-1], sizes)
        stored, self._own_numbers = self._numbers[self.first_rows, 2:4], self._numbers.copy()
        np.maximum.at(stored, self.images, np.minimum(sizes, self._numbers[:, :2]))
        self._numbers[:, 2:4] = stored[self.images]
        changed = (self._numbers != self._own_numbers).any(axis=1)
        self.resampled_again |= bool(changed.any())
        return np.flatnonzero(changed[self.first_rows])

    def turned_sizes(self) -> IntArray:
        """Each row's size after `turn`, and before the sizing rule."""
        return np.stack([columns.integers(self._table, "height"), columns.integers(self._table, "width")], axis=1)

    def __len__(self) -> int:
        return len(self.names)

    def survey(self, storage: files.StorageOptions) -> Survey:
        """A sample of the files, from all over the table unless reaching them is slow."""
        is_slow = len(self) and is_member(self.names[0]) and location_of(self.names[0]).is_slow()
        rows = np.linspace(0, len(self), _SURVEYED, endpoint=False) if not is_slow else np.arange(_SURVEYED)
        return Survey(self.take(np.unique(rows[rows < len(self)].astype(np.int64))).refs(), storage)

    def worth_processes(self) -> bool:
        """Whether decoding all rows once takes about as long as starting processes, or longer."""
        pixels = int((self.column("height") * self.column("width") + _PIXELS_PER_FILE).sum())
        return pixels * (2 if self.resized else 1) > _WORTH_PROCESSES  # Resizing costs about as much as decoding.

    def column(self, field: str) -> IntArray:
        return self._numbers[:, _FIELDS.index(field)]

    def stored_pixels(self) -> IntArray:
        return self.column("out_height") * self.column("out_width")

    @cached_property
    def images(self) -> IntArray:
        """Each row's image, numbered in order of first appearance. Turned copies are one image."""
        upright = self._table.assign(height=self.column("height"), width=self.column("width"))
        return columns.image_ids(upright, self._x_col, "page", "orientation", "height", "width")

    @cached_property
    def first_rows(self) -> IntArray:
        return np.flatnonzero(np.diff(np.maximum.accumulate(self.images), prepend=-1))

    def identity(self) -> str:
        """A digest of the rows, wherever the files lie."""
        names = "\0".join(name.partition("::")[0].replace("\\", "/").rpartition("/")[2] for name in self.names)
        return xxhash.xxh3_64_hexdigest(names.encode("utf-8", "surrogatepass") + self._own_numbers.tobytes())

    def mtimes(self) -> FloatArray:
        if "file_mtime" not in self._table.columns:
            return np.full(len(self), np.nan)
        return self._table["file_mtime"].to_numpy(np.float64, na_value=np.nan)

    def take(self, rows: IntArray, stored: IntArray | None = None) -> RefBlock:
        """These rows, for a worker. `stored` says where each image lies in a cache or pack."""
        own = None if stored is None else stored.take(self.images.take(rows), axis=0).tolist()
        return RefBlock(rows.tolist(), self.names.take(rows).tolist(), self._numbers.take(rows, axis=0).tolist(), own)

    def planned(self, rows: IntArray, scale: float = 1.0) -> list[list[int]]:
        """The (height, width) of these rows after the sizing rule, `turn` and a step's scale."""
        sizes = self.sizes.take(rows, axis=0)
        planned: list[list[int]] = (sizes if scale == 1 else scaled(sizes, scale)).tolist()
        return planned

    def make_plan(
        self, options: PlanOptions, ranks: Ranks = ALONE, rows: PlanInput | None = None, *, fill_rare: bool = True
    ) -> Plan:
        """Batches of these rows. Without a `batch_size`, the index's own batches are kept where they still apply."""
        if not len(self):
            raise InputError("The table has no rows, so there is no batch to give.")
        rows, own_sizes = rows or PlanInput(self.sizes), self.turned_sizes()
        stored = columns.stored_batches(self._table) if options.batch_size is options.patch_size is None else None
        # The stored batches are of the original sizes. Where those merge, fuller ones can be had.
        changed = stored is not None and not np.array_equal(own_sizes, rows.sizes)
        if changed and len(group_sizes(*own_sizes.T)[1]) != len(group_sizes(*rows.sizes.T)[1]):
            options = replace(options, batch_size=columns.stored_batch_size(self._table))
        rows = rows._replace(aspects=None if rows.fixed else own_sizes, stored=stored)
        return kind_of_plan(options)(rows, options, ranks, fill_rare=fill_rare)
