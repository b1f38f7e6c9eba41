"""An index as flat arrays, from which a batch's rows are cut in a time that does not grow with the table."""

import contextlib
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xxhash
from numpy.typing import NDArray

from keras_buckets import files
from keras_buckets.arrays import IntArray, group_sizes
from keras_buckets.errors import InputError
from keras_buckets.formats import npy
from keras_buckets.index import columns
from keras_buckets.pixels.image_ref import ImageRef, RefBlock
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.plan.patches import PatchPlan
from keras_buckets.plan.placement import Placement, Warps
from keras_buckets.plan.scales import scaled
from keras_buckets.plan.sizing import MaxSide, Sizing
from keras_buckets.plan.step import ALONE, PlanOptions, Ranks, Step
from keras_buckets.plan.warp import Size
from keras_buckets.sources import source_for

_FIELDS = ImageRef._fields[2:10]
_ARRAYS_TRIED = 32
_OWN_SIZE = MaxSide(None)
_PIXELS_PER_FILE = 20_000  # Opening a file takes about as long as decoding this many pixels.
_WORTH_PROCESSES = 100_000_000


class Rows:
    """The rows of an index. `sizes` holds each row's (height, width) after the sizing rule and `turn`.

    `resampled_again` says that some row's planned size differs from the one at which it is decoded and stored.
    """

    def __init__(self, table: pd.DataFrame, x_col: Any = "filename", sizing: Sizing = _OWN_SIZE) -> None:
        self._table, self._x_col = table, x_col
        self.names: NDArray[np.object_] = table[x_col].to_numpy(object, copy=True)
        self._numbers = np.empty((len(table), len(_FIELDS)), np.int64)
        for name in ("file_size", "orientation", "page"):
            self.column(name)[:] = columns.integers(table, name)
        self.column("turn")[:] = columns.integers(table, "turn") % 360
        sideways = self.column("turn") % 180 != 0
        displayed = self._turned_sizes()
        if sideways.any():
            displayed = np.where(sideways[:, None], displayed[:, ::-1], displayed)
        self._numbers[:, :2], self._numbers[:, 2:4] = displayed, sizing.stored(displayed)
        self.sizes = sizing.planned(self._turned_sizes())
        self.resized = sizing != _OWN_SIZE
        self.resampled_again = self.resized and bool((self.sizes.prod(axis=1) != self.stored_pixels()).any())
        self._by_aspect = sizing.by_aspect

    def _turned_sizes(self) -> IntArray:
        return np.stack([columns.integers(self._table, "height"), columns.integers(self._table, "width")], axis=1)

    def __len__(self) -> int:
        return len(self.names)

    def first_array(self, storage: files.StorageOptions) -> npy.Stored | None:
        """How the first readable image is stored, if the images are `.npy` files or arrays."""
        for name in self.names[:_ARRAYS_TRIED].tolist():
            if files.suffix(name) != ".npy":
                break
            with contextlib.suppress(OSError, InputError), source_for(name, storage).open(name) as file:
                return npy.stored(file)  # A file that fails is reported when its batch comes.
        return None

    def worth_processes(self) -> bool:
        """Whether decoding all rows once takes about as long as starting processes, or longer."""
        pixels = int((self.column("height") * self.column("width") + _PIXELS_PER_FILE).sum())
        return pixels * (2 if self.resized else 1) > _WORTH_PROCESSES  # Resizing costs about as much as decoding.

    def column(self, field: str) -> IntArray:
        """One of `ImageRef`'s integer fields, for every row."""
        return self._numbers[:, _FIELDS.index(field)]

    def stored_pixels(self) -> IntArray:
        """How many pixels each row has in a cache or pack."""
        return self.column("out_height") * self.column("out_width")

    @cached_property
    def images(self) -> IntArray:
        """Each row's image, numbered in order of first appearance. Turned copies are one image."""
        upright = self._table.assign(height=self.column("height"), width=self.column("width"))
        return columns.image_ids(upright, self._x_col, "page", "orientation", "height", "width")

    @cached_property
    def first_rows(self) -> IntArray:
        """Each image's first row."""
        return np.flatnonzero(np.diff(np.maximum.accumulate(self.images), prepend=-1))

    def identity(self) -> str:
        """A digest of the rows, wherever the files lie. Saved states hash it, so its bytes must never change."""
        names = "\0".join(name.partition("::")[0].replace("\\", "/").rpartition("/")[2] for name in self.names)
        return xxhash.xxh3_64_hexdigest(names.encode("utf-8", "surrogatepass") + self._numbers.tobytes())

    def mtimes(self) -> NDArray[np.float64]:
        """Each row's `file_mtime`, or NaN."""
        if "file_mtime" not in self._table.columns:
            return np.full(len(self), np.nan)
        return self._table["file_mtime"].to_numpy(np.float64, na_value=np.nan)

    def take(self, rows: IntArray, places: IntArray | None = None) -> RefBlock:
        """These rows, for a worker. `places` says where each image lies in a cache or pack."""
        stored = None if places is None else places.take(self.images.take(rows), axis=0).tolist()
        return RefBlock(
            rows.tolist(), self.names.take(rows).tolist(), self._numbers.take(rows, axis=0).tolist(), stored
        )

    def planned(self, rows: IntArray, scale: float = 1.0) -> list[list[int]]:
        """The (height, width) of these rows after the sizing rule, `turn` and a step's scale."""
        sizes = self.sizes.take(rows, axis=0)
        planned: list[list[int]] = (sizes if scale == 1 else scaled(sizes, scale)).tolist()
        return planned

    def warps(self, placement: Placement, step: Step) -> list[Warps]:
        """Where each row of a step lies, as the workers work it out."""
        copies = [0] * len(step.rows) if step.copies is None else step.copies.tolist()
        rows = zip(
            self.take(step.rows).refs(), self.planned(step.rows, step.scale), copies, step.canvases(), strict=True
        )
        return [
            placement.warps(ref[2:4], ref.turn, (height, width), canvas, (step.epoch, ref.row, copy))
            for ref, (height, width), copy, canvas in rows
        ]

    def make_plan(
        self,
        options: PlanOptions,
        ranks: Ranks = ALONE,
        *,
        one_size: Size | None = None,
        balance: IntArray | None = None,
        fill_rare: bool = True,
    ) -> BucketPlan:
        """Batches of these rows. Without a `batch_size`, the index's own batches are kept where they still apply.

        `one_size` is the size that a transform gives to all images. See `BucketPlan` for the other arguments.
        """
        if not len(self):
            raise InputError("The table has no rows, so there is no batch to give.")
        heights, widths = (self.sizes if one_size is None else np.broadcast_to(one_size, self.sizes.shape)).T
        if options.patch_size is not None:
            return PatchPlan(
                heights, widths, options, ranks, balance=balance, fill_rare=fill_rare, fixed=bool(one_size)
            )
        stored = columns.stored_batches(self._table) if options.batch_size is None else None
        if stored is not None and (self.resized or one_size):
            # The stored batches are of the original sizes. Where those merge, fuller ones can be had.
            _, sizes = group_sizes(columns.integers(self._table, "height"), columns.integers(self._table, "width"))
            if len(sizes) != len(group_sizes(heights, widths)[1]):
                options = replace(options, batch_size=columns.stored_batch_size(self._table))
        aspects = self._turned_sizes() if self._by_aspect and one_size is None else None
        return BucketPlan(
            heights,
            widths,
            options,
            ranks,
            stored=stored,
            balance=balance,
            fill_rare=fill_rare,
            aspects=aspects,
            fixed=one_size is not None,
        )
