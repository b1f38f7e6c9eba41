"""A table and options to batches: the plan, the loader and the labels, put together. Needs no framework."""

import copy
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.checks import within_limit
from keras_buckets.errors import InputError, listing, warn
from keras_buckets.feed import state
from keras_buckets.feed.assembly import Assembly
from keras_buckets.feed.options import Options, part
from keras_buckets.feed.ranks import Engine
from keras_buckets.index import columns
from keras_buckets.index.classes import encode
from keras_buckets.index.numbering import IntArray, batch_numbers, group_sizes
from keras_buckets.index.targets import LabelOptions, Targets
from keras_buckets.load.job import SampleOptions
from keras_buckets.load.loader import Loader, Started
from keras_buckets.load.pool.pool import WorkerOptions
from keras_buckets.load.rows import Rows
from keras_buckets.load.spec import PixelOptions, Pixels
from keras_buckets.plan import summary
from keras_buckets.plan.buckets import Batch, Plan, PlanOptions


class Batches:
    """`get(epoch, i)` is a pure function of the table and the options; all else here is read-ahead.

    Args:
        table: An index with absolute names. It is kept, with its `batch_idx` brought up to date.
        folder: What the names of masks resolve against.
        options: Every option of `BucketSequence`.
        engine: This process's share of each step.
    """

    def __init__(self, table: pd.DataFrame, folder: str, options: Options, engine: Engine) -> None:
        if table.empty:
            raise InputError("The table has no rows, so there is no batch to give.")
        self.table, self.options, self.engine = table, options, engine
        labels, image = part(LabelOptions, options), part(PixelOptions, options)
        sample = part(SampleOptions, options)
        if sample.transform is None and not 0 <= sample.pad_value <= np.iinfo(image.dtype).max:
            raise InputError(f"pad_value is in pixel units, 0 to {np.iinfo(image.dtype).max}, not {sample.pad_value}.")
        self.targets = Targets(table, labels)
        masks = None
        if labels.label_mode == "segmentation" and labels.y_col is not None:
            masks = columns.absolute_names(table, columns.require_column(table, labels.y_col, "y_col"), folder)
        sources = Rows(table, options["x_col"], image.max_side, masks)
        self.heights, self.widths = sources.heights, sources.widths
        if sample.output_size is not None:
            self.heights, self.widths = (np.full(len(table), side) for side in sample.output_size)
        self.loader = Loader(
            sources,
            image,
            sample if options["batch_transform"] is None else replace(sample, rescale=None),
            part(WorkerOptions, options),
            cache=options["cache"],
            pack=options["pack"],
            storage_options=options["storage_options"],
        )
        self._mask_names = masks
        self.skipped: dict[int, str] = {}
        self._lock = threading.RLock()
        self._pending: dict[tuple[int, int], tuple[Batch, Started]] = {}
        self._balance = None
        if options["balance"] is not None:
            self._balance = encode(table, columns.require_column(table, options["balance"], "balance"), None)[0]
        self._set_plan(self._first_plan())

    def _first_plan(self) -> Plan:
        table, engine = self.table, self.engine
        options = part(
            PlanOptions, self.options, rank=engine.rank, world_size=engine.world_size, devices=engine.devices
        )
        stored = columns.stored_batches(table) if options.batch_size is None else None
        if stored is not None and (self.options["max_side"] or self.options["output_size"]):
            # The stored batches are of the original sizes. Where those merge, fuller ones can be had.
            _, sizes = group_sizes(columns.integers(table, "height"), columns.integers(table, "width"))
            if len(sizes) != len(group_sizes(self.heights, self.widths)[1]):
                options = replace(options, batch_size=columns.stored_batch_size(table))
        plan = Plan(self.heights, self.widths, options, stored=stored, balance=self._balance)
        table["batch_idx"] = (
            batch_numbers(plan.size_ids, batch_size=plan.batch_size) if plan.stored is None else plan.stored
        )
        return plan

    def _set_plan(self, plan: Plan) -> None:
        self.plan, self.assembly = plan, Assembly(self.options, self.targets, plan, self._mask_names)
        pixels = summary.largest_batch(plan)
        within_limit("MAX_BATCH_BYTES", pixels * self._bytes_per_pixel(), "bytes in one batch (see pixels_per_batch)")
        self.loader.largest_batch = max(self.loader.largest_batch, pixels)
        self.loader.mean_batch = float(plan.batch_real.mean()) / plan.options.world_size

    def _bytes_per_pixel(self) -> int:
        return self.loader.bytes_per_pixel(rescaled=self.options["rescale"] is not None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_pending": {}}

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update(values, _lock=threading.RLock())

    def every_row_once(self, engine: Engine) -> "Batches":
        """The same shapes and workers, but the whole table on this rank: no row dropped, repeated or shuffled."""
        options = self.plan.options
        options = replace(
            options,
            batch_size=self.plan.batch_size,
            shuffle=False,
            max_shapes=None,
            shapes=self.plan.chosen,
            remainder="fill" if options.remainder == "fill" else "keep",
            rank=0,
            world_size=1,
            devices=engine.devices,
        )
        view = copy.copy(self)
        view._lock = self._lock
        view._set_plan(Plan(self.heights, self.widths, options))
        return view

    @cached_property
    def fingerprint(self) -> str:
        """Equal wherever the batches are, also if the files lie in another folder."""
        values = [target.values for target in self.targets.outputs.values()]
        pixels = [
            str(self.options[name]) for name in ("color_mode", "interpolation", "pad_value", "rescale", "on_error")
        ]
        pixels[1] = pixels[1].replace("fast", "bilinear")  # States were saved when that was the default.
        return state.fingerprint(
            *self.plan.identity(), self.loader.sources.identity(), *values, self.targets.weights, pixels
        )

    def summary(self) -> summary.Summary:
        """The plan's figures, and what has been skipped and cached so far."""
        target, cache = self.targets.single, self.loader.cache
        classes = target.values.astype(np.int64) if target is not None and target.class_names else None
        return replace(
            summary.summarise(self.plan, classes, bytes_per_pixel=self._bytes_per_pixel()),
            skipped_rows=tuple(sorted(self.skipped)),
            cache_bytes=None if cache is None else cache.used,
            cache_share=None if cache is None else cache.held / len(cache.places),
        )

    def rows(self, epoch: int, index: int) -> IntArray:
        """The table positions of a batch, with -1 for filler and for rows that could not be read."""
        with self._lock:
            batch = self.plan.batch(epoch, index)
            rows = batch.rows.copy()
            rows[batch.real :] = -1
            if self.skipped:
                rows[[row in self.skipped for row in rows.tolist()]] = -1
            return rows

    def close(self, *, keep_workers: bool = False) -> None:
        """Drop what was read ahead, and end the workers."""
        with self._lock:
            while self._pending:
                self._pending.popitem()[1][1].cancel()
            if not keep_workers:
                self.loader.close()

    def get(self, epoch: int, index: int, upcoming: Sequence[int]) -> Any:
        """A batch as Keras takes it. The `upcoming` ones are started meanwhile."""
        with self._lock:
            pending, pool = self._pending, self.loader.pool()
            if pending and next(iter(pending.values()))[1].pool is not pool:
                pending.clear()
            current = pending.pop((epoch, index), None)
            wanted = [(epoch, each) for each in upcoming[: pool.depth]]
            for key in pending.keys() - wanted:
                pending.pop(key)[1].cancel()
            batch, started = current or self._start(epoch, index, urgent=True)
            for key in wanted:
                if key not in pending:
                    pending[key] = self._start(*key, urgent=False)
            images, masks, failed = self.loader.finish(started)
            rows, real = self._repair(batch, images, masks, failed)
        return self.assembly(images, masks, rows, real, (epoch, index, self.engine.rank))

    def _start(self, epoch: int, index: int, *, urgent: bool) -> tuple[Batch, Started]:
        batch = self.plan.batch(epoch, index)
        rows = batch.rows[: batch.real or 1]  # Filler is copied from these.
        return batch, self.loader.start(
            rows, batch.shape, epoch, length=len(batch.rows), copies=batch.copies, urgent=urgent
        )

    def _repair(
        self, batch: Batch, images: Pixels, masks: Pixels | None, failed: list[tuple[int, str]]
    ) -> tuple[IntArray, Pixels | None]:
        """Fill the places of filler and of unreadable rows with repeats. Returns the rows shown, and which count."""
        if self.skipped:  # A fault may have passed.
            for row in set(np.delete(batch.rows[: batch.real], [at for at, _ in failed if at < batch.real]).tolist()):
                self.skipped.pop(row, None)
        if batch.real == len(batch.rows) and not failed:
            return batch.rows, None
        fresh = {int(batch.rows[at]): message for at, message in failed if batch.rows[at] not in self.skipped}
        self.skipped.update(fresh)
        if fresh:
            warn(f"Skipped, with weight zero (see summary().skipped_rows):{listing(list(fresh.values()))}")
        rows, loaded = batch.rows.copy(), np.arange(len(batch.rows)) < (batch.real or 1)
        loaded[[position for position, _ in failed]] = False
        good, gaps = np.flatnonzero(loaded), np.flatnonzero(~loaded)
        for array in (images, rows) if masks is None else (images, rows, masks):
            if len(good):
                for gap, stand_in in zip(gaps, np.resize(good, len(gaps)), strict=True):
                    array[gap] = array[stand_in]
            elif array is not rows:
                array[...] = 0
        return rows, loaded & (batch.real > 0)
