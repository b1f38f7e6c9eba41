"""The loader that all frameworks share. It takes a table and options, and gives batches."""

import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import IntArray, batch_numbers
from keras_buckets.checks import within_limit
from keras_buckets.errors import InputError
from keras_buckets.fields.base import Moves
from keras_buckets.fields.columns import Columns
from keras_buckets.fields.targets import Targets
from keras_buckets.load.assemble import Assembler, Batch
from keras_buckets.load.chance import is_random
from keras_buckets.load.prefetch import Prefetcher
from keras_buckets.load.transforms import warn_of_missing_params
from keras_buckets.options import Options
from keras_buckets.pixels.padding import BACKGROUND
from keras_buckets.plan import summary
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.plan.placement import Warps
from keras_buckets.plan.step import Ranks
from keras_buckets.rows import Rows
from keras_buckets.sources.places import warn_if_slow
from keras_buckets.state import fingerprint
from keras_buckets.store.match import match
from keras_buckets.store.pack import Pack, local_pack_path

_BATCH_TRIALS = 8


class Loader:
    """`batch(epoch, index)` is a pure function of the table, the options and the ranks. The loader keeps no position.

    Args:
        table: An index with absolute names. It is kept, with its `batch_idx` brought up to date.
        folder: What the file names in its other columns resolve against.
        options: The loader settles what they leave to the pack, the arrays or the targets, in `self.options`.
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
        self.options = options = replace(options, pixels=replace(pixels, interpolation=pixels.filter)).for_targets()
        options.check_pixel_values()
        columns = Columns(table, folder, options.table.x_col, options.table.storage_options)
        self.targets = Targets(columns, options.fields, options.image())
        self._prefetcher = Prefetcher(self._rows, list(self.targets.fields.values()), options, pack)
        if options.sample.transform is not None:
            self._check_transform()
        self._skipped: dict[int, str] = {}
        self.placement, self._predicts = options.placement, False
        balance = None if options.plan.balance is None else columns.values_of(options.plan.balance, "balance")
        self._make_plan = functools.partial(
            self._rows.make_plan, ranks=ranks, one_size=options.sample.output_size, balance=balance, fill_rare=fill_rare
        )
        plan = self._make_plan(options.plan)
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
        self._warps_of = functools.partial(self._rows.warps, self.placement)
        self.plan, self._assemble = plan, Assembler(self.options, self.targets, plan, self._skipped, self._warps_of)

    def _row_bytes(self) -> tuple[int, int]:
        """Count a row's bytes as the prefetcher does, but count the image as floats even if it is rescaled later."""
        (per_pixel, per_row), image = self._prefetcher.row_bytes(), self._prefetcher.specs((1, 1))[0]
        if self.options.sample.rescale is not None:
            per_pixel += image._replace(dtype="float32").size() - image.size()
        return per_pixel, per_row

    @property
    def has_gaps(self) -> bool:
        """Whether the batches hold filler, empty slots or pixels that no loss or metric may count."""
        return self._assemble.has_gaps

    @property
    def per_pixel(self) -> bool:
        """Whether the target lies on the pixels."""
        return self._assemble.per_pixel

    def for_predicting(self, ranks: Ranks, *, full: bool = False, crop: bool = False) -> "Loader":
        """A loader that gives each row once and leaves nothing to chance; see `Plan.every_row_once`.

        It shares this one's workers, cache and pack.
        """
        other = copy.copy(self)
        plan = self.plan.every_row_once(ranks, full=full, crop=crop)
        other.placement = replace(self.options, plan=plan.options).placement._replace(centred=True)
        other._predicts = True
        other._use(plan)
        if (name := other._random_step()) is not None:
            raise InputError(
                f"The {name} is random, so the predictions would be too. Predict with like(table, {name}=...), and "
                f"give only the steps that prepare the images, such as a normalisation; or {name}=None."
            )
        return other

    def _random_step(self) -> str | None:
        """The option that holds a random function, if one does."""
        options = self.options
        if options.sample.transform is not None and is_random(options.sample.transform, self._prefetcher.trials):
            return "transform"
        for name in ("batch_transform", "map_batch"):
            function, trials = getattr(options.batch, name), functools.partial(self._batch_trials, name)
            if function is not None and is_random(function, trials, gets_info=name == "map_batch"):
                return name
        return None

    def _batch_trials(self, name: str, function: Any) -> Iterator[Any]:
        """The first batch's `x` under several seeds, with `function` as the option `name`, and no later step."""
        options = self.options.override(**{"map_batch": None, name: function})
        assemble = Assembler(options, self.targets, self.plan, self._skipped, self._warps_of)
        loaded = self._prefetcher.load(self.plan, self.placement, 0, 0, ())
        for number in range(_BATCH_TRIALS):
            yield assemble(loaded._replace(arrays=[array.copy() for array in loaded.arrays]), number).x

    def batch(self, epoch: int, index: int, *, upcoming: Sequence[int] = ()) -> Batch:
        """One batch. The `upcoming` ones of the same epoch are read ahead."""
        if not self._predicts:
            self.targets.refuse_faults()
        return self._assemble(self._prefetcher.load(self.plan, self.placement, epoch, index, upcoming), index)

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
        and for the filter of a pack. The default padding was 0, which stands for today's default.
        """
        return self._marks(self.plan)

    def at_exact_sizes(self) -> tuple[tuple[str, ...], int] | None:
        """If the shapes are automatic, the marks and the number of batches that exact sizes would have."""
        if not self.plan.automatic:
            return None
        try:
            plan = self._make_plan(replace(self.options.plan, max_shapes=None))
        except InputError:  # Exact sizes leave no full batch, so no state was saved with them.
            return None
        return self._marks(plan), len(plan)

    def _marks(self, plan: BucketPlan) -> tuple[str, ...]:
        options, found = self.options, []
        padding = 0 if options.sample.padding == BACKGROUND else options.sample.padding
        parts = (*plan.identity(), self._rows.identity(), *self.targets.identity())
        own = options.pixels.filter.replace("fast", "bilinear")
        for name in dict.fromkeys([own, "bilinear"] if options.store.pack is not None else [own]):
            pixels = options.pixels.color_mode, name, padding, options.sample.rescale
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
