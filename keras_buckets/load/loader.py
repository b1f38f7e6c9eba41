"""The loader that all frameworks share. It takes a table and options, and gives batches."""

import copy
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import IntArray, batch_numbers
from keras_buckets.checks import within_limit
from keras_buckets.config import as_json
from keras_buckets.errors import InputError
from keras_buckets.fields.base import Geometry
from keras_buckets.fields.collection import SINGLE, Fields
from keras_buckets.fields.columns import Columns
from keras_buckets.load.assemble import Assembler
from keras_buckets.load.batch import Batch
from keras_buckets.load.prefetch import Prefetcher
from keras_buckets.load.sample import SampleJob
from keras_buckets.nested import mapped
from keras_buckets.options import AUTO, Options
from keras_buckets.plan.base import Plan, PlanInput
from keras_buckets.plan.placement import Placement, Warps
from keras_buckets.plan.shapes import placed_sizes
from keras_buckets.plan.step import Ranks
from keras_buckets.plan.summary import Summary, summarise
from keras_buckets.rows import Rows
from keras_buckets.sources.locations import warn_if_slow
from keras_buckets.state import fingerprint
from keras_buckets.store.match import match
from keras_buckets.store.pack import Pack, local_pack_path


class Loader:
    """`batch(epoch, index)` is a pure function of the table, the options and the ranks. The loader keeps no position.

    Args:
        table: An index with absolute names. It is kept, with its `batch_idx` brought up to date.
        folder: What the file names in its other columns resolve against.
        options: The loader settles what they leave to the pack, the arrays or the targets, in `self.options`.
        ranks: This process's share of each step.
        labelled: Whether the table holds the targets that the options describe.
        fill_rare: See `Plan`.
    """

    def __init__(
        self, table: pd.DataFrame, folder: str, options: Options, ranks: Ranks, *, labelled: bool, fill_rare: bool
    ) -> None:
        if table.empty:
            raise InputError("The table has no rows, so there is no batch to give.")
        self.table, self.folder, self._skipped, self._predicts = table, folder, dict[int, str](), False
        self.table_rows, self._pack = Rows(table, options.table.x_col, options.pixels), None
        if options.store.pack is None:
            pixels = self.table_rows.pixel_options(options.pixels, options.table.storage_options)
            warn_if_slow(self.table_rows.names)
        else:
            self._pack = match(Pack(local_pack_path(options.store.pack)), self.table_rows, options.pixels)
            pixels = self._pack.options
        options = replace(options, pixels=replace(pixels, interpolation=pixels.filter))
        columns = Columns(table, folder, options.table.x_col, options.table.storage_options)
        self.fields = fields = Fields(options, columns, labelled=labelled)
        pads_unasked = fields.targets and all(field.pads_unasked for field in fields.targets.values())
        exact = options.plan.max_shapes == AUTO and not pads_unasked
        self.options = options = options.override(max_shapes=None) if exact else options
        self._prefetcher = Prefetcher(self.table_rows, fields.in_workers, options, self._pack)
        sizes, one_size = self.table_rows.sizes, options.sample.output_size
        rows = PlanInput(
            sizes if one_size is None else np.broadcast_to(one_size, sizes.shape),
            fixed=one_size is not None,
            balance=None if options.plan.balance is None else columns.values_of(options.plan.balance, "balance"),
        )
        plan = self.table_rows.make_plan(options.plan, ranks, rows, fill_rare=fill_rare)
        stored = plan.stored
        table["batch_idx"] = batch_numbers(plan.size_ids, batch_size=plan.batch_size) if stored is None else stored
        self._use(plan)
        SampleJob(fields.in_workers, options)  # It refuses a transform that cannot move the fields.
        geometry = self._geometry()
        for field in fields.all:
            field.check(geometry)

    def _geometry(self) -> Geometry:
        plan, rows, scale = self.plan, self.table_rows, min(self.plan.scales)
        pairs = [
            (plan.sizes_at(each)[plan.size_ids], shapes[plan.shape_ids])
            for each, shapes in zip(plan.scales, plan.canvases, strict=True)
        ]
        refits = any((sizes != shapes).any() for sizes, shapes in pairs)
        cut = np.any(
            [placed_sizes(sizes, shapes, plan.shape_mode)[:, 1] > shapes[:, 1] for sizes, shapes in pairs], axis=0
        )
        resizes = (
            (rows.sizes != rows.turned_sizes()).any() or plan.scales != (1,) or (plan.shape_mode == "resize" and refits)
        )
        widths = pairs[plan.scales.index(scale)][1][:, 1]
        return Geometry(bool(resizes), rows.column("turn").any().item(), refits, self.transform_moves, widths, cut)

    def transform_moves(self) -> bool:
        """Whether the user's transforms move pixels."""
        return self.options.sample.transform is not None

    def _use(self, plan: Plan) -> None:
        largest = plan.largest_batch(*self._prefetcher.row_bytes())
        within_limit("MAX_BATCH_BYTES", largest, "bytes in one batch (see pixels_per_batch)")
        self._prefetcher.expect(plan)
        self.plan, self.assembler = plan, Assembler(self.options, self.fields, plan, self._skipped)
        self._placement = Placement.of(plan, self.options.sample.output_size, centred=self._predicts)

    def for_predicting(self, ranks: Ranks, *, full: bool = False, crop: bool = False) -> "Loader":
        """A loader that gives each row once; see `Plan.every_row_once`. It shares this one's workers and cache."""
        other = copy.copy(self)
        other._predicts = True
        other._use(self.plan.every_row_once(ranks, full=full, crop=crop))
        return other

    def sample_trials(self, transform: Any) -> Iterator[Any]:
        """What `transform` makes of one image under several seeds. A little noise makes sure that flips show."""
        job, sample = self._prefetcher.trial(self.options.override(transform=transform), self._placement)
        if sample is not None:
            image, *others = sample.values
            noise = np.random.default_rng(0).integers(2, size=image.shape).astype(image.dtype)
            noisy = image + noise / 1000 if image.dtype.kind == "f" else image ^ noise
            yield from (values[0] for values in job.trials(sample._replace(values=[noisy, *others])))

    def batch_trials(self, options: Options) -> Iterator[Batch]:
        """The first batch under other options, with the seeds of several steps."""
        assemble = Assembler(options, self.fields, self.plan, self._skipped)
        loaded = self._prefetcher.load(self.plan, self._placement, 0, 0, ())
        return (assemble(loaded._replace(arrays=mapped(np.copy, loaded.arrays)), number) for number in range(8))

    def batch(self, epoch: int, index: int, *, upcoming: Sequence[int] = ()) -> Batch:
        """One batch. The `upcoming` ones of the same epoch are read ahead."""
        if not self._predicts:
            self.fields.refuse_faults()
        return self.assembler(self._prefetcher.load(self.plan, self._placement, epoch, index, upcoming), index)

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
        return self._prefetcher.warps(self.plan.step(epoch, index), self._placement)

    @functools.cached_property
    def fingerprint(self) -> str:
        """What a state is saved with. Loaders with the same batches have the same, wherever their files lie."""
        usual = Options().keywords("hashed")  # Only what differs counts, so that a new option spoils no state.
        given = {name: value for name, value in self.options.keywords("hashed").items() if value != usual[name]}
        described = json.dumps(as_json(given), sort_keys=True)
        return fingerprint(described, *self.plan.identity(), self.table_rows.identity(), *self.fields.identity())

    def summary(self, epoch: int) -> Summary:
        """The plan's figures, and what has been skipped and cached so far."""
        only, cache = self.fields.targets.get(SINGLE), self._prefetcher.cache
        classes = None if only is None or only.classes is None else only.classes.astype(np.int64)
        return replace(
            summarise(self.plan, classes, self._prefetcher.row_bytes(), epoch),
            skipped_rows=tuple(sorted(self._skipped)),
            cache_bytes=None if cache is None else cache.used,
            cache_share=None if cache is None else cache.held / len(cache.stored),
        )

    def set_workers(self, **changes: int | bool | None) -> None:
        """Change the options of the pool. The next batch starts new workers."""
        self.options = self.options.override(**changes)
        self._prefetcher.set_workers(self.options.processes)

    def close(self) -> None:
        """End the workers and free the cache. The next batch starts them anew."""
        self._prefetcher.close()
