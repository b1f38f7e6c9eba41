"""The parent's side of loading: steps become tasks for the pool, ahead of their use."""

import contextlib
import functools
import itertools
import math
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from keras_buckets import files
from keras_buckets.arrays import ALIGNMENT, IntArray
from keras_buckets.errors import WorkerError
from keras_buckets.fields.base import Layout, WorkerField
from keras_buckets.fields.objects import Objects
from keras_buckets.load.assemble import Loaded
from keras_buckets.load.sample import Forms, Sample, SampleJob, Task, adopt, layout_of
from keras_buckets.options import AUTO, RESAMPLING, Options, ProcessOptions
from keras_buckets.pixels.decode import FILE
from keras_buckets.plan.base import Plan, Step
from keras_buckets.plan.placement import Placement, Warps
from keras_buckets.rows import Rows
from keras_buckets.sources import Downloads, download
from keras_buckets.store.cache import Cache
from keras_buckets.store.match import MatchedPack
from keras_buckets.workers.pool import Pool, Ticket, worker_count

_PROBE_ROWS = 64
_FEW_WORKERS, _TASKS_PER_WORKER = 4, 3
_PIXELS_PER_TASK = 25_000_000  # This many pixels of the files take a few tens of milliseconds to decode.
_FILES_AHEAD, _BYTES_AHEAD = 256, 256 * 2**20
_Key = tuple[Plan, int, int]  # A step, by its epoch and its number.
_ROWS_WORTH_PROCESSES = 1000
_PACK_BYTES_WORTH_PROCESSES, _BYTES_WORTH_THREADS = 10**9, 250_000


class _Started(NamedTuple):
    step: Step
    ticket: Ticket
    layout: Layout


class Prefetcher:
    """Loads the steps of any plan over one table. Workers and cache begin with the first step."""

    def __init__(self, rows: Rows, fields: Sequence[WorkerField], options: Options, pack: MatchedPack | None) -> None:
        self._rows, self._fields, self._options, self._pack = rows, fields, options, pack
        self._forms: Forms | None = None
        self.cache: Cache | None = None
        self._most_pixels, self._most_rows, self._mean_rows, self._exact = 0, 0, 0.0, True
        self._mean_pixels = float((rows.column("height") * rows.column("width")).mean())
        self._pool: Pool | None = None
        self._ranks, self._storage, self._reads_ahead = 1, options.table.storage_options, True
        self._named = [field for field in fields if field.names_files and files.is_url(field.cells[0])]
        self._is_remote = pack is None and any(map(files.is_remote, rows.names[:: len(rows) // 100 + 1]))
        is_held_bare = rows.names[0].startswith(files.HELD) and rows.names[0].endswith(".npy") and not rows.resized
        self._caches = pack is None and options.store.cache not in ((None, AUTO) if is_held_bare else (None,))
        self._pending, self._ahead = dict[_Key, _Started](), dict[_Key, Downloads]()
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None, "cache": None, "_pending": {}, "_ahead": {}, "_lock": None}

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update(values, _lock=threading.RLock())

    def row_bytes(self) -> tuple[int, int]:
        """A row's bytes for each pixel of its canvas, and those that do not depend on the canvas, such as boxes."""
        layouts = (Layout(ALIGNMENT, [field.specs((side, side)) for field in self._fields]) for side in (64, 128))
        one, two = (layout.size() // ALIGNMENT for layout in layouts)
        return -(-(two - one) // (3 * 64**2)), (4 * one - two) // 3

    def expect(self, plan: Plan) -> None:
        """Say how large steps will be, so that buffers are made large enough at once and work is split well."""
        self._most_pixels = max(self._most_pixels, plan.largest_batch(1))
        self._most_rows = max(self._most_rows, int(plan.batch_length.max()))
        self._exact, self._ranks = self._exact and plan.exact, max(self._ranks, plan.ranks.world_size)
        self._mean_rows = len(plan.size_ids) / len(plan) / plan.ranks.world_size

    def set_workers(self, workers: ProcessOptions) -> None:
        with self._lock:
            self._options = replace(self._options, processes=workers)
            if self._pool is not None:
                self._pool.close()

    def close(self) -> None:
        """End the workers and free the cache."""
        with self._lock:
            self.set_workers(self._options.processes)
            for downloads in self._ahead.values():
                downloads.cancel()
            self._pool, self.cache, self._pending, self._ahead = None, None, {}, {}

    def load(self, plan: Plan, placement: Placement, epoch: int, index: int, upcoming: Sequence[int]) -> Loaded:
        """One step. The `upcoming` ones are started meanwhile, and all others that were started are given up."""
        with self._lock:
            if self.cache is not None and self.cache.is_crowded():
                self._caches = False
                self.close()
            pool, pending = self._running_pool(placement), self._pending
            keys = [(plan, epoch, each) for each in (index, *upcoming[: pool.depth])]
            for key in pending.keys() - keys:
                pool.cancel(pending.pop(key).ticket)
            if self._is_remote or self._named:
                self._download_ahead(plan, epoch, [index, *upcoming[: _FILES_AHEAD if pool.depth else 0]], len(keys))
            for key in keys if self._reads_ahead else keys[:1]:
                if key not in pending:
                    pending[key] = self._start(pool, key, placement, urgent=key is keys[0])
            (step, ticket, layout), _ = pending.pop(keys[0]), self._ahead.pop(keys[0], None)
            try:
                reports, buffer = pool.result(ticket)
            except WorkerError:
                if self._pack is not None:  # A worker dies if the pack that it has mapped is cut short.
                    self._pack.pack.check_unchanged()
                raise
            for row, *place in (each for _, kept in reports for each in kept):
                cast(Cache, self.cache).note(self._rows.images.item(row), *place)
        failed = [fault for faults, _ in reports for fault in faults]
        return Loaded(step, layout.arrays(buffer), failed, functools.partial(self.warps, step, placement))

    def _download_ahead(self, plan: Plan, epoch: int, indices: list[int], least: int) -> None:
        """Have the remote files of the first of these steps on their way, up to a number of files and of bytes."""
        before, self._ahead, count, size = self._ahead, {}, 0, 0
        for key in ((plan, epoch, index) for index in indices):
            if len(self._ahead) >= least and (count > _FILES_AHEAD or size > _BYTES_AHEAD):
                break
            if key not in before:
                step = plan.step(epoch, key[2])
                rows = step.rows[: step.real or 1]
                stored = self.cache.stored if self.cache else None
                refs = self._rows.take(rows, stored).refs() if self._is_remote else []
                sizes = {ref.name: ref.file_size for ref in refs if ref.codec <= FILE and ref.is_read_whole}
                sizes |= {name: 0 for field in self._named for name in field.cells[rows]}
                before[key] = download(sizes, self._storage)
            self._ahead[key] = downloads = before.pop(key)
            count, size = count + max(len(downloads.files), 1), size + downloads.size
        for downloads in before.values():
            downloads.cancel()

    def warps(self, step: Step, placement: Placement) -> list[Warps]:
        task = Task(self._rows.take(step.rows), [], self._rows.planned(step.rows, step.scale), placement, step)
        return [task.warps(number, ref) for number, ref in enumerate(task.refs.refs())]

    def _running_pool(self, placement: Placement) -> Pool:
        if self._pool is not None and self._pool.usable:
            return self._pool
        options, forked = self._options, self._pool is not None and self._pool.pid != os.getpid()
        self._pending = {}
        if self._pool is not None:
            self._pool.close()
        if self._caches and (self.cache is None or forked or self.cache.memory.is_private):
            sizes = self._rows.stored_pixels()[self._rows.first_rows] * self._stored_bytes_per_pixel()
            # The automatic one is given up if the system refuses its memory.
            with contextlib.suppress(*[WorkerError] * (options.store.cache == AUTO)):
                self.cache = Cache(sizes, options.store.cache_bytes(), self._ranks)
        job = SampleJob(self._fields, options, self.cache.memory if self.cache else self._pack and self._pack.pack)
        inherited = self.cache.arena.descriptors if self.cache else []
        pool = Pool(job, options.processes, prefer_processes=self._worth_processes(), inherited=inherited)
        if self.cache is not None and not (pool.has_processes or self.cache.held or self.cache.memory.compresses):
            self.cache.memory.open(is_private=True)
        for task in self._probes(placement) if options.sample.transform is not None else ():
            if self._forms is not None:  # The first image that can be read shows what the transform gives.
                break
            (self._forms,), _ = pool.result(pool.submit([task], 0))
        adopt(self._fields, self._forms or {})
        per_pixel, per_row = self.row_bytes()
        pool.reserve(self._most_pixels * per_pixel + self._most_rows * per_row + ALIGNMENT * 8 * len(self._fields))
        self._pool = pool
        return pool

    def _stored_bytes_per_pixel(self) -> int:
        return self._options.pixels.channels * np.dtype(self._options.pixels.dtype).itemsize

    def _worth_processes(self) -> bool:
        """Threads start sooner, and they are as fast where all the work for an image is one call into a library."""
        rows, options = self._rows, self._options
        if options.sample.transform is not None or any("masks" in field.keywords for field in self._fields):
            # Moving and drawing objects takes many small steps, each of which holds the interpreter.
            steps = max(max(field.most, 10) if isinstance(field, Objects) else 1 for field in self._fields)
            return len(rows) * steps >= _ROWS_WORTH_PROCESSES or rows.worth_processes()
        plan, planar = options.plan, options.batch.channels_first and options.pixels.channels > 1
        rearranged = bool(planar or not self._exact or plan.scales or plan.patch_size or len(self._fields) > 1)
        if self._pack is not None:
            large = int(rows.stored_pixels().sum()) * self._stored_bytes_per_pixel() > _PACK_BYTES_WORTH_PROCESSES
            return large or (rearranged and len(rows) >= _ROWS_WORTH_PROCESSES)
        # The JPEG decoder releases the interpreter's lock, so a few threads are faster than as many processes.
        jpeg = all(files.suffix(name) in (".jpg", ".jpeg") for name in rows.names[:: len(rows) // 100 + 1])
        decodes_once = self.cache is not None and self.cache.fits and len(rows) < _ROWS_WORTH_PROCESSES * 2
        one_call = jpeg and (decodes_once or not (rearranged or rows.resized))
        return rows.worth_processes() and not (one_call and worker_count(options.processes) <= _FEW_WORKERS)

    def trial(self, options: Options, placement: Placement) -> tuple[SampleJob, Sample | None]:
        """A job under other options, and the first readable row, for trying a transform in this process."""
        job = SampleJob(self._fields, options, self._pack and self._pack.pack)
        return job, next(filter(None, map(job.first_readable, self._probes(placement))), None)

    def _probes(self, placement: Placement) -> Iterator[Task]:
        for start in range(0, len(self._rows), _PROBE_ROWS):
            yield self._task(np.arange(start, min(start + _PROBE_ROWS, len(self._rows))), placement)

    def _task(self, rows: IntArray, placement: Placement, step: Step | None = None, *more: Any) -> Task:
        stored = self.cache.stored if self.cache and step else self._pack.stored if self._pack else None
        cells = [field.take(rows) for field in self._fields]
        planned = self._rows.planned(rows, step.scale if step else 1)
        return Task(self._rows.take(rows, stored), cells, planned, placement, step, *more)

    def _parts(self, pool: Pool, rows: IntArray, *, urgent: bool, decodes: bool) -> int:
        """Into how many tasks a step is split. An `urgent` one goes to all workers."""
        if not pool.workers:
            return 1
        # While one worker is on a large step, the others would finish the rest of the queue and then idle.
        share = self._mean_rows * pool.depth / (_TASKS_PER_WORKER * pool.workers)
        parts = pool.workers if urgent else min(math.ceil(len(rows) / share), pool.workers)
        if decodes:  # Short tasks let the workers end an epoch together.
            parts = max(parts, int(len(rows) * self._mean_pixels / _PIXELS_PER_TASK))
        return min(parts, len(rows))

    def _start(self, pool: Pool, key: _Key, placement: Placement, *, urgent: bool) -> _Started:
        step, ahead = key[0].step(*key[1:]), self._ahead.get(key)
        rows, cache = step.rows[: step.real or 1], self.cache  # Filler is copied from these rows.
        is_cached = cache is not None and bool((cache.stored[self._rows.images[rows], 0] > FILE).all())
        if cache is not None and not is_cached and not (placement.centred and cache.memory.is_automatic):
            cache.make_room_for(self._rows.images[rows])  # A prediction reads each image only once.
        layout = layout_of(step, self._fields, self._options.plan.patch_size)
        # Copying from the cache takes less time than a message to a process. On small images, threads only take turns.
        only_copies = is_cached and self._options.sample.transform is None and len(self._fields) == 1
        only_copies &= step.scale == 1 and not self._rows.resampled_again and placement.shape_mode not in RESAMPLING
        at_once = only_copies and layout.size() < len(rows) * _BYTES_WORTH_THREADS
        self._reads_ahead = not (at_once and cache and cache.held == len(cache.stored))  # One buffer stays warm.
        parts = at_once or max(self._parts(pool, rows, urgent=urgent, decodes=self._pack is None and not is_cached), 1)
        runs = itertools.pairwise(len(rows) * part // parts for part in range(parts + 1))
        sent = step._replace(rows=cast(Any, ()))  # Each task has its own rows, and an array is slow to pickle.
        tasks = [self._task(rows[start:end], placement, sent, start, layout, self._forms) for start, end in runs]
        for at, task in enumerate(tasks if ahead else ()):
            further = (name for field in self._named for name in field.cells[task.refs.rows])
            tasks[at] = task._replace(downloads=ahead and ahead.of([*task.refs.names, *further]))
        return _Started(step, pool.submit(tasks, layout.size(), run_in_parent=only_copies, at_once=at_once), layout)
