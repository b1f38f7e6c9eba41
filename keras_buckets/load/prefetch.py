"""The parent's side of loading: steps become tasks for the pool, ahead of their use."""

import itertools
import math
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from keras_buckets import files
from keras_buckets.arrays import IntArray
from keras_buckets.errors import WorkerError
from keras_buckets.fields.base import Field, Spatial
from keras_buckets.fields.layout import ArraySpec, Layout
from keras_buckets.load.patch_layout import token_row
from keras_buckets.load.sample import Fill, Probe, SampleJob, SampleOptions
from keras_buckets.options import Options
from keras_buckets.pixels.arrays import Pixels
from keras_buckets.pixels.decode import Decoder
from keras_buckets.pixels.image_ref import FILE
from keras_buckets.plan.buckets import BucketPlan
from keras_buckets.plan.placement import Placement
from keras_buckets.plan.step import Plan, Step
from keras_buckets.plan.summary import largest_batch
from keras_buckets.plan.warp import Size
from keras_buckets.rows import Rows
from keras_buckets.store.cache import Cache, parse_budget
from keras_buckets.store.match import MatchedPack
from keras_buckets.workers.pool import ALIGNMENT, Pool, WorkerOptions
from keras_buckets.workers.threads import Ticket

_PROBE_ROWS = 64
_FEW_WORKERS = 4
_TASKS_PER_WORKER = 3
_PIXELS_PER_TASK = 25_000_000  # This many pixels of the files take a few tens of milliseconds to decode.
_ROWS_WORTH_PROCESSES = 1000
_PACK_BYTES_WORTH_PROCESSES = 10**9


class Loaded(NamedTuple):
    """A step's spatial arrays, the image first, and the positions that could not be read, each with the reason."""

    step: Step
    arrays: list[Pixels]
    failed: list[tuple[int, str]]


class _Started(NamedTuple):
    step: Step
    ticket: Ticket
    layout: Layout


class Prefetcher:
    """Loads the steps of any plan over one table. Workers and cache begin with the first step."""

    def __init__(self, rows: Rows, fields: Sequence[Field], options: Options, pack: MatchedPack | None) -> None:
        self._rows, self._pack, self._workers = rows, pack, options.workers
        self._fields = [field for field in fields if field.spatial is not None]
        if options.batch.batch_transform is not None:  # Rescaling comes after it.
            options = options.override(rescale=None)
        self._options = options
        self.spatials: Sequence[Spatial] = [options.image(), *(field.spatial for field in fields if field.spatial)]
        self._probed = False
        self.cache: Cache | None = None
        self._most_pixels, self._most_rows, self._mean_rows = 0, 0, 0.0
        self._exact = True
        self._mean_pixels = float((rows.column("height") * rows.column("width")).mean())
        self._pool: Pool | None = None
        self._pending: dict[tuple[Plan, int, int], _Started] = {}
        self._layouts: dict[tuple[int, Size], Layout] = {}
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None, "cache": None, "_pending": {}, "_lock": None}

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update(values, _lock=threading.RLock())

    def specs(self, canvas: Size) -> tuple[ArraySpec, ...]:
        """One row's arrays. Before the first step, a transform is taken to keep channels and dtype."""
        return tuple(spatial.spec(canvas) for spatial in self.spatials)

    def row_bytes(self) -> tuple[int, int]:
        """A row's bytes for each pixel of its canvas, and those that do not depend on the canvas, such as boxes."""
        one, two = (sum(spec.size() for spec in self.specs((height, 1))) for height in (1, 2))
        return two - one, 2 * one - two

    def expect(self, plan: BucketPlan) -> None:
        """Say how large steps will be, so that buffers are made large enough at once and work is split well."""
        self._most_pixels = max(self._most_pixels, largest_batch(plan, per_pixel=1))
        self._most_rows = max(self._most_rows, int(plan.batch_length.max()))
        self._exact &= plan.exact
        self._mean_rows = float(plan.batch_real.mean()) / plan.ranks.world_size

    def set_workers(self, workers: WorkerOptions) -> None:
        """The next step starts new workers. The cache stays."""
        with self._lock:
            self._workers = workers
            if self._pool is not None:
                self._pool.close()

    def close(self) -> None:
        """End the workers and free the cache."""
        with self._lock:
            self.set_workers(self._workers)
            self._pool, self.cache, self._pending = None, None, {}

    def load(self, plan: Plan, placement: Placement, epoch: int, index: int, upcoming: Sequence[int]) -> Loaded:
        """One step. The `upcoming` ones are started meanwhile, and all others that were started are given up."""
        with self._lock:
            pool, pending = self._running_pool(), self._pending
            current = pending.pop((plan, epoch, index), None)
            wanted = [(plan, epoch, each) for each in upcoming[: pool.depth]]
            for key in pending.keys() - wanted:
                pool.cancel(pending.pop(key).ticket)
            step, ticket, layout = current or self._start(pool, plan.step(epoch, index), placement, urgent=True)
            for key in wanted:
                if key not in pending:
                    pending[key] = self._start(pool, plan.step(epoch, key[2]), placement, urgent=False)
            try:
                reports, buffer = pool.result(ticket)
            except WorkerError:
                if self._pack is not None:  # A worker dies if the pack that it has mapped is cut short.
                    self._pack.pack.check_unchanged()
                raise
            failed = []
            for faults, offers in reports:
                failed += faults
                for row, codec, data in offers:
                    if self.cache is not None:
                        self.cache.offer(self._rows.images.item(row), codec, data)
        return Loaded(step, layout.arrays(buffer), failed)

    def _running_pool(self) -> Pool:
        if self._pool is not None and self._pool.usable:
            return self._pool
        options, forked = self._options, self._pool is not None and self._pool.pid != os.getpid()
        self._pending = {}
        if self._pool is not None:
            self._pool.close()
        if options.store.cache is not None and (self.cache is None or forked):
            images = self._rows.first_rows
            raw_bytes = int(self._rows.stored_pixels()[images].sum()) * self._stored_bytes_per_pixel()
            self.cache = Cache(parse_budget(options.store.cache), len(images), raw_bytes)
        job = self._job(options.sample)
        inherited = self.cache.arena.descriptors if self.cache else []
        pool = Pool(job, self._workers, prefer_processes=self._worth_processes(), inherited=inherited)
        if options.sample.transform is not None and not self._probed:
            self._probe(pool)
        per_pixel, per_row = self.row_bytes()
        pool.reserve(self._most_pixels * per_pixel + self._most_rows * per_row + ALIGNMENT * len(self.spatials))
        self._pool = pool
        return pool

    def _job(self, sample: SampleOptions) -> SampleJob:
        options = self._options
        decoder = Decoder(options.pixels, options.table.storage_options)
        store = self.cache.reader if self.cache else self._pack.pack if self._pack else None
        return SampleJob(decoder, self.spatials, sample, store=store, patch_size=options.plan.patch_size or 1)

    def _stored_bytes_per_pixel(self) -> int:
        return self._options.pixels.channels * np.dtype(self._options.pixels.dtype).itemsize

    def _worth_processes(self) -> bool:
        """Decide whether to use processes.

        Threads start sooner, and they are as fast where all the work for an image is one call into a library.
        """
        rows, options = self._rows, self._options
        if options.sample.transform is not None:
            # Albumentations moves coordinates in many small steps, each of which holds the interpreter.
            coordinates = any(spatial.keyword in ("bboxes", "keypoints") for spatial in self.spatials)
            return len(rows) * (10 if coordinates else 1) >= _ROWS_WORTH_PROCESSES or rows.worth_processes()
        plan, planar = options.plan, options.batch.channels_first and options.pixels.channels > 1
        rearranged = (
            planar or not self._exact or plan.scales is not None or plan.patch_size is not None or bool(self._fields)
        )
        if self._pack is not None:
            large = int(rows.stored_pixels().sum()) * self._stored_bytes_per_pixel() > _PACK_BYTES_WORTH_PROCESSES
            return large or (rearranged and len(rows) >= _ROWS_WORTH_PROCESSES)
        # The JPEG decoder releases the interpreter's lock, so a few threads are faster than as many processes.
        jpeg = all(files.suffix(name) in (".jpg", ".jpeg") for name in rows.names[:: len(rows) // 100 + 1])
        one_call = jpeg and not rearranged and not rows.resized
        return rows.worth_processes() and not (one_call and self._workers.count() <= _FEW_WORKERS)

    def _probe(self, pool: Pool) -> None:
        """Learn the transform's channels, dtype and padding from the first image that can be read."""
        for task in self._probes():
            (spatials,), _ = pool.result(pool.submit([task], 0))
            if spatials is not None:
                self.spatials, self._probed, self._layouts = spatials, True, {}
                return

    def trials(self, transform: Any) -> Iterator[Pixels]:
        """What `transform` makes of the first readable image under several seeds, in this process."""
        job = self._job(replace(self._options.sample, transform=transform))
        for task in self._probes():
            if (first := next(results := job.trials(task), None)) is not None:
                return itertools.chain([first], results)
        return iter(())

    def _probes(self) -> Iterator[Probe]:
        for start in range(0, len(self._rows), _PROBE_ROWS):
            rows = np.arange(start, min(start + _PROBE_ROWS, len(self._rows)))
            refs = self._rows.take(rows, self._pack and self._pack.places)
            yield Probe(refs, self._cells(rows), self._rows.planned(rows), self._options.placement)

    def _cells(self, rows: IntArray) -> list[list[Any]]:
        return [field.take(rows) for field in self._fields]

    def _parts(self, pool: Pool, rows: IntArray, *, urgent: bool) -> int:
        """Into how many tasks a step is split. An `urgent` one goes to all workers."""
        if not pool.workers:
            return 1
        # While one worker is on a large step, the others would finish the rest of the queue and then idle.
        share = self._mean_rows * pool.depth / (_TASKS_PER_WORKER * pool.workers)
        parts = pool.workers if urgent else min(math.ceil(len(rows) / share), pool.workers)
        if self._pack is None and self.cache is None:  # Short tasks let the workers end an epoch together.
            parts = max(parts, int(len(rows) * self._mean_pixels / _PIXELS_PER_TASK))
        return min(parts, len(rows))

    def _start(self, pool: Pool, step: Step, placement: Placement, *, urgent: bool) -> _Started:
        rows, slots = step.rows[: step.real or 1], step.slots  # Filler is copied from these rows.
        length = len(step.rows) if slots is None else slots.shape[0]
        layout = self._layouts.get((length, step.canvas))
        if layout is None:
            specs = self.specs(step.canvas)
            if slots is not None:
                specs = (token_row(specs[0], step.canvas[0], self._options.plan.patch_size or 1),)
            layout = self._layouts[length, step.canvas] = Layout(length, specs)
        packed = None if slots is None else np.column_stack([slots.token_rows, slots.firsts, slots.canvases]).tolist()
        places = self.cache.places if self.cache else self._pack.places if self._pack else None
        parts = max(self._parts(pool, rows, urgent=urgent), 1)
        tasks, spatials = [], self.spatials if self._probed else None
        for start, end in itertools.pairwise(len(rows) * part // parts for part in range(parts + 1)):
            copies = None if step.copies is None else step.copies[start:end].tolist()
            refs, cells = self._rows.take(rows[start:end], places), self._cells(rows[start:end])
            planned = self._rows.planned(rows[start:end], step.scale)
            fill = Fill(
                refs, cells, planned, copies, step.epoch, start, length, step.canvas, layout.specs, placement, spatials
            )
            tasks.append(fill if packed is None else fill._replace(packed=packed[start:end]))
        # Copying from the cache takes less time than a message to a process.
        only_copies = self.cache is not None and self._options.sample.transform is None and not self._fields
        only_copies = only_copies and step.scale == 1 and not self._rows.resampled_again
        run_in_parent = only_copies and all(place[0] > FILE for task in tasks for place in task.refs.places or ())
        return _Started(step, pool.submit(tasks, layout.size, run_in_parent=run_in_parent), layout)
