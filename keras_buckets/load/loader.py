"""The loader that all frameworks share. It takes a table and options, and gives batches."""

import copy
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import IntArray, batch_numbers, mapped
from keras_buckets.config import as_json
from keras_buckets.errors import InputError, counted, warn, within_limit
from keras_buckets.fields.base import Geometry
from keras_buckets.fields.collection import SINGLE, Fields
from keras_buckets.fields.columns import Columns
from keras_buckets.load.assemble import Assembler, Batch
from keras_buckets.load.prefetch import Prefetcher
from keras_buckets.load.sample import SampleJob
from keras_buckets.options import AUTO, IMAGE_KEY, TORCHVISION, Options
from keras_buckets.pixels.decode import FILE
from keras_buckets.plan.base import ALONE, Plan, PlanInput, Ranks
from keras_buckets.plan.placement import Placement, Warps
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
            # Other images may all be dark if training's were not, or if an older config's model was trained on such.
            known = (options.fields.settled or {}).get(IMAGE_KEY, {}).get("deep") or not options.plan.keep_detail
            survey = self.table_rows.survey(options.table.storage_options)
            pixels = survey.options(options.pixels, may_be_dark=known)
            options = options.override(settled={IMAGE_KEY: {"deep": True}}) if survey.is_deep else options
            warn_if_slow(self.table_rows.names)
        else:
            self._pack = match(Pack(local_pack_path(options.store.pack)), self.table_rows, options.pixels)
            pixels = self._pack.options
        options = replace(options, pixels=replace(pixels, interpolation=pixels.filter))
        if options.plan.batch_format == TORCHVISION and options.sample.rescale is None and pixels.dtype[0] == "u":
            options = options.override(rescale=1 / np.iinfo(pixels.dtype).max)
        columns = Columns(table, folder, options.table.x_col, options.table.storage_options)
        self.fields = fields = Fields(options, columns, labelled=labelled)
        pads_unasked = fields.targets and all(field.pads_unasked for field in fields.targets.values())
        exact = options.plan.max_shapes == AUTO and not pads_unasked
        self.options = options = options.override(max_shapes=None) if exact else options
        self._prefetcher = Prefetcher(self.table_rows, fields.in_workers, options, self._pack)
        plan = self.table_rows.make_plan(options.plan, ranks, self._plan_input(columns), fill_rare=fill_rare)
        self._keep_detail(plan)
        stored = plan.stored
        table["batch_idx"] = batch_numbers(plan.size_ids, batch_size=plan.batch_size) if stored is None else stored
        self._use(plan)
        SampleJob(fields.in_workers, options)  # It refuses a transform that cannot move the fields.
        geometry = self._geometry()
        for field in fields.all:
            field.check(geometry)

    def _plan_input(self, columns: Columns) -> PlanInput:
        options, sizes, one_size = self.options.plan, self.table_rows.sizes, self.options.sample.output_size
        rows = PlanInput(sizes if one_size is None else np.broadcast_to(one_size, sizes.shape), None, bool(one_size))
        may_widen = options.shape_mode == "pad" and not (one_size or options.crop)
        for field in self.fields.targets.values():
            if field.least_widths is not None and may_widen:
                least = np.ceil(field.least_widths / min(options.scales or [1])).astype(np.int64)
                wider = np.maximum(rows.sizes, least[:, None] * [0, 1])
                rows = rows._replace(sizes=wider, widened=not np.array_equal(wider, sizes))
            if field.left_out is not None:
                if field.left_out.all():
                    raise InputError('All images show only crowds. Use label_mode="instances", which marks them.')
                rows = rows._replace(left_out=field.left_out)
        if options.repeat_col is not None:
            repeats = columns.amounts(options.repeat_col, "repeat_col").astype(np.float64)
            if (left_out := (repeats == 0) | (rows.left_out is not None and rows.left_out)).all():
                raise InputError(f"repeat_col={options.repeat_col!r} leaves no row. Give some a number above 0.")
            rows = rows._replace(repeats=repeats, left_out=left_out)
        if options.balance is not None:
            values, shares = columns.balance(options.balance, self.options.fields.y_col)
            rows = rows._replace(balance=values, shares=shares)
        return rows

    def _keep_detail(self, plan: Plan) -> None:
        """No image is decoded or stored below the size that a batch gives it, as far as its file has the pixels."""
        if not plan.enlarges or not self.table_rows.resized:
            return
        plans = plan, plan.every_row_once(ALONE, full=False, crop=False)
        raised = self.table_rows.store_at_least(np.concatenate([each.placed()[0] for each in plans]).max(axis=0))
        if self._pack is not None and len(raised):
            self._pack.stored[raised] = FILE
            problem = f"The pack holds {counted(len(raised), 'image')} smaller than a batch needs them."
            warn(f"{problem} Those are read from their files, which is slower. Pack at a larger size.")

    def _geometry(self) -> Geometry:
        rows, (placed, canvases) = self.table_rows, self.plan.placed()
        resizes, turns = bool((placed != rows.turned_sizes()).any()), bool(rows.column("turn").any())
        widths, cut = canvases[..., 1].min(axis=0), np.any(placed[..., 1] > canvases[..., 1], axis=0)
        shifts, follows = bool((placed != canvases).any()), self.options.batch.map_batch is not None
        return Geometry(resizes, turns, shifts, self.transform_moves, widths, cut, follows)

    def transform_moves(self) -> bool:
        if self.options.sample.transform is not None:
            job, sample = self._prefetcher.trial(self.options, self._placement)
            if sample is not None and job.moves_pixels(sample):
                return True
        transform = self.assembler.transform
        return transform is not None and transform.moves_pixels(self.plan.step(0, 0).canvas)

    def _use(self, plan: Plan) -> None:
        largest = plan.largest_batch(*self._prefetcher.row_bytes())
        within_limit("MAX_BATCH_BYTES", largest, "bytes in one batch (see pixels_per_batch)")
        self._prefetcher.expect(plan)
        self._fingerprints: dict[Plan, str] = {}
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

    def batch(self, epoch: int, index: int, *, upcoming: Sequence[int] = (), plan: Plan | None = None) -> Batch:
        """One batch, of the own plan or of a `Cursor`'s. The `upcoming` ones of the same epoch are read ahead."""
        if not self._predicts:
            self.fields.refuse_faults()
        plan = self.plan if plan is None or self._predicts else plan
        return self.assembler(self._prefetcher.load(plan, self._placement, epoch, index, upcoming), index)

    def rows(self, epoch: int, index: int, plan: Plan | None = None) -> IntArray:
        """The table positions of a batch, or of its rows and slots of tokens. Filler and unread rows have -1."""
        step = (self.plan if plan is None or self._predicts else plan).step(epoch, index)
        rows = step.rows.copy()
        rows[step.real :] = -1
        if self._skipped:
            rows[[row in self._skipped for row in rows.tolist()]] = -1
        return rows if step.slots is None else step.slots.spread(rows, -1)

    def warps(self, epoch: int, index: int) -> list[Warps]:
        return self._prefetcher.warps(self.plan.step(epoch, index), self._placement)

    def fingerprint(self, plan: Plan | None = None) -> str:
        """What a state is saved with. Loaders with the same batches have the same, wherever their files lie."""
        if (plan := plan or self.plan) not in self._fingerprints:
            usual, own = (as_json(each.keywords("hashed")) for each in (Options(), self.options))
            # Only what differs counts, so that a new option spoils no state.
            options = json.dumps({name: value for name, value in own.items() if value != usual[name]}, sort_keys=True)
            parts = *plan.identity(), self.table_rows.identity(), *self.fields.identity()
            self._fingerprints = {plan: fingerprint(options, *parts)}
        return self._fingerprints[plan]

    def summary(self, epoch: int) -> Summary:
        only, cache = self.fields.targets.get(SINGLE), self._prefetcher.cache
        classes = None if only is None or only.classes is None else only.classes.astype(np.int64)
        figures = summarise(self.plan, classes, self._prefetcher.row_bytes(), epoch)
        used, share = (None, None) if cache is None else (cache.used, cache.held / len(cache.stored))
        return replace(figures, skipped_rows=tuple(sorted(self._skipped)), cache_bytes=used, cache_share=share)

    def set_workers(self, **changes: int | bool | None) -> None:
        """Change the options of the pool. The next batch starts new workers."""
        self.options = self.options.override(**changes)
        self._prefetcher.set_workers(self.options.processes)

    def close(self) -> None:
        self._prefetcher.close()
