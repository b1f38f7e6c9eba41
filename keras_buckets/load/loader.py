"""The loader that all frameworks share. It takes a table and options, and gives batches."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from keras_buckets.checks import within_limit
from keras_buckets.errors import InputError, warn
from keras_buckets.index.numbering import IntArray, batch_numbers
from keras_buckets.load.assemble import Assembler, Batch
from keras_buckets.load.cursor import fingerprint
from keras_buckets.load.fields.base import Moves
from keras_buckets.load.fields.columns import Columns
from keras_buckets.load.fields.targets import Targets
from keras_buckets.load.options import Options
from keras_buckets.load.prefetch import Prefetcher
from keras_buckets.load.rows import Rows
from keras_buckets.load.store.match import match
from keras_buckets.load.store.pack import Pack, local_pack_path
from keras_buckets.load.transforms import warn_of_missing_params
from keras_buckets.plan import summary
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.plan.placement import Warps
from keras_buckets.plan.step import Ranks
from keras_buckets.sources.places import warn_if_slow


class Loader:
    """`batch(epoch, index)` is a pure function of the table, the options and the ranks. The loader keeps no position.

    Args:
        table: An index with absolute names. It is kept, with its `batch_idx` brought up to date.
        folder: What the file names in its other columns resolve against.
        options: The loader settles what they leave to the pack or to the arrays; `self.options` has the result.
        ranks: This process's share of each step.
        fill_rare: See `BucketPlan`.
    """

    def __init__(
        self, table: pd.DataFrame, folder: str, options: Options, ranks: Ranks, *, fill_rare: bool = True
    ) -> None:
        if table.empty:
            raise InputError("The table has no rows, so there is no batch to give.")
        self.table, self.folder = table, folder
        self._rows = Rows(table, options.table.x_col, options.pixels.sizing)
        pixels, pack = options.pixels, None
        if options.store.pack is None:
            pixels = pixels.for_arrays(self._rows.first_array(options.table.storage_options))
            warn_if_slow(self._rows.names)
        else:
            pack = match(Pack(local_pack_path(options.store.pack)), self._rows, pixels)
            pixels = pack.options
        self.options = options = replace(options, pixels=replace(pixels, interpolation=pixels.filter))
        options.check_pixel_values()
        columns = Columns(table, folder, options.table.x_col, options.table.storage_options)
        self.targets = Targets(columns, options.fields, options.image())
        self._prefetcher = Prefetcher(self._rows, list(self.targets.fields.values()), options, pack)
        if options.sample.transform is not None:
            self._check_transform()
        self._skipped: dict[int, str] = {}
        self._checked_padding = False
        balance = None if options.plan.balance is None else columns.classes(options.plan.balance, None, "balance")[0]
        one_size = options.sample.output_size
        plan = self._rows.make_plan(options.plan, ranks, one_size=one_size, balance=balance, fill_rare=fill_rare)
        table["batch_idx"] = (
            batch_numbers(plan.size_ids, batch_size=plan.batch_size) if plan.stored is None else plan.stored
        )
        self._use(plan)
        moves = self._moves()
        for field in self.targets.fields.values():
            field.advise(moves)

    def _check_transform(self) -> None:
        keywords = [spatial.keyword for spatial in self._prefetcher.spatials]
        if None in keywords:
            raise InputError(
                "A transform cannot move an image and a target of another size together. Augment with crop= and the "
                "index's turn, or change both with map_batch=."
            )
        warn_of_missing_params(self.options.sample.transform, keywords)

    def _moves(self) -> Moves:
        plan, rows = self.plan, self._rows
        scaled = rows.resized or plan.scales != (1,)
        moved = scaled or not plan.exact or self.options.sample.transform is not None or rows.column("turn").any()
        cut = self.options.plan.crop is not None or (plan.shape_mode != "pad" and not plan.exact)
        return Moves(bool(moved), cut, plan.sizes_at(min(plan.scales))[plan.size_ids, 1])

    def _use(self, plan: BucketPlan) -> None:
        per_pixel, per_row = self._row_bytes()
        largest = summary.largest_batch(plan, per_pixel=per_pixel, per_row=per_row)
        within_limit("MAX_BATCH_BYTES", largest, "bytes in one batch (see pixels_per_batch)")
        self._prefetcher.expect(plan)
        self._warps_of = functools.partial(self._rows.warps, self.options.placement)
        self.plan, self._assemble = plan, Assembler(self.options, self.targets, plan, self._skipped, self._warps_of)

    def _row_bytes(self) -> tuple[int, int]:
        """Count a row's bytes as the prefetcher does, but count the image as floats even if it is rescaled later."""
        (per_pixel, per_row), image = self._prefetcher.row_bytes(), self._prefetcher.specs((1, 1))[0]
        if self.options.sample.rescale is not None:
            per_pixel += image._replace(dtype="float32").size() - image.size()
        return per_pixel, per_row

    def with_plan(self, plan: BucketPlan) -> "Loader":
        """A loader of other batches of the same table, which shares this one's workers, cache and pack."""
        other = copy.copy(self)
        vars(other).pop("fingerprints", None)
        other._use(plan)
        return other

    def batch(self, epoch: int, index: int, *, upcoming: Sequence[int] = ()) -> Batch:
        """One batch. The `upcoming` ones of the same epoch are read ahead."""
        loaded = self._prefetcher.load(self.plan, epoch, index, upcoming)
        if not self._checked_padding:
            self._checked_padding = True
            self._warn_of_bright_padding()
        return self._assemble(loaded, index)

    def _warn_of_bright_padding(self) -> None:
        probed = self._prefetcher.probed
        if probed is not None and probed.small_floats and self.plan.may_pad:
            warn(
                f"The transform gives small floats, as from scaling to [0, 1] or normalising, but padding is added "
                f"after it with pad_value={self.options.sample.pad_value}. Give pad_value in the transform's units, "
                "such as 1.0 for white, or scale with rescale= instead."
            )

    def rows(self, epoch: int, index: int) -> IntArray:
        """The table positions of a batch, with -1 for filler and for rows that could not be read.

        Under patch packing they are (rows of tokens, slots).
        """
        step = self.plan.step(epoch, index)
        rows = step.rows.copy()
        rows[step.real :] = -1
        if self._skipped:
            rows[[row in self._skipped for row in rows.tolist()]] = -1
        return rows if step.slots is None else step.slots.spread(rows, -1)

    def warps(self, epoch: int, index: int) -> list[Warps]:
        """Where the rows of a batch lie in it."""
        return self._warps_of(self.plan.step(epoch, index))

    @functools.cached_property
    def fingerprints(self) -> tuple[str, ...]:
        """The mark that a state is saved with, followed by the other marks that a valid state may bear.

        Loaders with the same batches have the same mark, even if their files lie in different folders. The first
        release saved its states with "bilinear" as the default filter. So in a mark that name also stands for "fast",
        and for the filter of a pack.
        """
        options, found = self.options, []
        parts = (*self.plan.identity(), self._rows.identity(), *self.targets.identity())
        own = options.pixels.filter.replace("fast", "bilinear")
        for name in dict.fromkeys([own, "bilinear"] if options.store.pack is not None else [own]):
            pixels = options.pixels.color_mode, name, options.sample.pad_value, options.sample.rescale
            found.append(fingerprint(*parts, [str(value) for value in (*pixels, options.sample.on_error)]))
        return tuple(found)

    def summary(self) -> summary.Summary:
        """The plan's figures, and what has been skipped and cached so far."""
        single, cache = self.targets.fields.get(None), self._prefetcher.cache
        classes = None if single is None or single.classes is None else single.classes.astype(np.int64)
        per_pixel, per_row = self._row_bytes()
        return replace(
            summary.summarise(self.plan, classes, bytes_per_pixel=per_pixel, bytes_per_row=per_row),
            skipped_rows=tuple(sorted(self._skipped)),
            cache_bytes=None if cache is None else cache.used,
            cache_share=None if cache is None else cache.held / len(cache.places),
        )

    def set_workers(self, **changes: int | bool | None) -> None:
        """Change the options of the pool. The next batch starts new workers."""
        self.options = self.options.override(**changes)
        self._prefetcher.set_workers(self.options.workers)

    def close(self) -> None:
        """End the workers and free the cache. The next batch starts them anew."""
        self._prefetcher.close()
