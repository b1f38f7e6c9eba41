"""The parent's side of loading images: it turns rows into tasks, and keeps the pool, the cache and the pack."""

import itertools
import math
import os
from typing import Any, NamedTuple

import numpy as np

from keras_buckets import files
from keras_buckets.errors import InputError, WorkerError
from keras_buckets.index.numbering import IntArray
from keras_buckets.load.job import Fill, ImageJob, Layout, SampleOptions
from keras_buckets.load.pixels.decode import Decoder
from keras_buckets.load.pool.pool import ALIGNMENT, Pool, WorkerOptions
from keras_buckets.load.pool.threads import Ticket
from keras_buckets.load.rows import Rows
from keras_buckets.load.spec import FILE, PixelOptions, Pixels
from keras_buckets.load.store.cache import Cache, parse_budget
from keras_buckets.load.store.match import match
from keras_buckets.load.store.pack import Pack
from keras_buckets.load.store.writer import local_pack_path
from keras_buckets.load.transforms import takes_rng

_PROBE_ROWS = 64
_FEW_WORKERS = 4
_TASKS_PER_WORKER = 3
_ROWS_WORTH_PROCESSES = 1000
_PACK_BYTES_WORTH_PROCESSES = 10**9


class Started(NamedTuple):
    """A batch on its way. It is void once its pool has closed."""

    pool: Pool
    ticket: Ticket
    layout: Layout

    def cancel(self) -> None:
        self.pool.cancel(self.ticket)


class Loader:
    """Loads any rows of one table at any shape. Workers and cache begin with the first batch."""

    def __init__(
        self,
        sources: Rows,
        image: PixelOptions,
        sample: SampleOptions,
        workers: WorkerOptions,
        *,
        cache: int | str | None,
        pack: files.PathLike | None,
        storage_options: files.StorageOptions,
    ) -> None:
        if cache is not None and pack is not None:
            raise InputError("A pack is already decoded, and the system keeps it in memory. Leave out cache.")
        if sample.transform is not None:
            takes_rng("transform", sample.transform)
        self.sources, self.workers = sources, workers
        self.largest_batch = 0  # In pixels. Buffers are made that large at once.
        self.mean_batch = 0.0  # In rows.
        self.cache: Cache | None = None
        self._image, self._sample, self._storage = image, sample, storage_options
        self._budget = None if cache is None else parse_budget(cache)
        self._pack = None if pack is None else Pack(local_pack_path(pack))
        self._places = None if self._pack is None else match(self._pack, sources, image)
        self._kind = (image.channels, image.dtype) if sample.transform is None else None
        self._pool: Pool | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None, "cache": None}

    def stop_workers(self) -> None:
        """End the workers; the next batch starts new ones."""
        if self._pool is not None:
            self._pool.close()

    def close(self) -> None:
        """End the workers and free the cache."""
        self.stop_workers()
        self._pool = self.cache = None

    def bytes_per_pixel(self, *, rescaled: bool) -> int:
        """Of a batch, masks included. Before the first batch, a transform is taken to keep the dtype."""
        channels, dtype = self._kind or (self._image.channels, self._image.dtype)
        return channels * (4 if rescaled else np.dtype(dtype).itemsize) + 4 * self.sources.has_masks

    def pool(self) -> Pool:
        """The running pool."""
        if self._pool is not None and self._pool.usable:
            return self._pool
        sources, image = self.sources, self._image
        if self._budget is not None and (self.cache is None or (self._pool and self._pool.pid != os.getpid())):
            pixels = int((sources.heights * sources.widths)[sources.first_rows].sum())
            raw_bytes = pixels * image.channels * np.dtype(image.dtype).itemsize
            self.cache = Cache(self._budget, len(sources.first_rows), raw_bytes)
        if self._sample.transform is not None:
            heavy = len(sources) >= _ROWS_WORTH_PROCESSES or sources.worth_processes()
        elif self._pack is not None:
            heavy = int((sources.heights * sources.widths).sum()) * image.channels > _PACK_BYTES_WORTH_PROCESSES
        else:
            heavy = sources.worth_processes() and not self._suits_threads()
        job = ImageJob(Decoder(image, self._storage), self._sample, self.cache.reader if self.cache else self._pack)
        self._pool = Pool(job, self.workers, prefer_processes=heavy, arena=self.cache.arena if self.cache else None)
        if self._kind is None:
            self._kind = self._probe(self._pool)
        self._pool.reserve(self.largest_batch * self.bytes_per_pixel(rescaled=bool(self._sample.rescale)) + ALIGNMENT)
        return self._pool

    def _suits_threads(self) -> bool:
        """The JPEG decoder runs free of the interpreter, so a few threads beat as many processes."""
        names = self.sources.names[:: len(self.sources) // 100 + 1]
        few = self.workers.count() <= _FEW_WORKERS
        return few and all(files.suffix(name) in (".jpg", ".jpeg") for name in names)

    def _probe(self, pool: Pool) -> tuple[int, str]:
        """What the transform gives for the first image that can be read."""
        for start in range(0, len(self.sources), _PROBE_ROWS):
            rows = np.arange(start, min(start + _PROBE_ROWS, len(self.sources)))
            (kind,), _ = pool.result(pool.submit([Fill(self.sources.take(rows, self._places), 0, None, 0)], 0))
            if kind is not None:
                return kind[0], kind[1]
        return self._image.channels, self._image.dtype

    def start(
        self,
        rows: IntArray,
        shape: tuple[int, int],
        epoch: int,
        *,
        length: int,
        copies: IntArray | None,
        urgent: bool,
    ) -> Started:
        """Begin to load `rows` into a batch of `length`. An `urgent` one is split over all workers."""
        pool = self.pool()
        channels, dtype = self._kind or (0, "")
        layout = Layout(length, *shape, channels, "float32" if self._sample.rescale else dtype, self.sources.has_masks)
        sources = self.sources.take(rows, self.cache.places if self.cache else self._places)
        repeats = None if copies is None else copies.tolist()
        # While one worker is on a large batch, the others would finish the rest of the queue and then idle.
        share = self.mean_batch * pool.depth / (_TASKS_PER_WORKER * pool.workers or 1)
        parts = min(
            len(sources), pool.workers, pool.workers if urgent or not share else math.ceil(len(sources) / share)
        )
        if parts <= 1:
            tasks = [Fill(sources, 0, layout, epoch, repeats)]
        else:
            cuts = itertools.pairwise(len(sources) * part // parts for part in range(parts + 1))
            tasks = [Fill(sources[a:b], a, layout, epoch, repeats and repeats[a:b]) for a, b in cuts]
        run_in_parent = (
            self.cache is not None
            and self._sample.transform is None
            and all(source.codec > FILE and source.mask is None for source in sources)
        )
        return Started(pool, pool.submit(tasks, layout.size(), run_in_parent=run_in_parent), layout)

    def finish(self, started: Started) -> tuple[Pixels, Pixels | None, list[tuple[int, str]]]:
        """The images, the masks, and the positions that could not be read, each with the reason."""
        try:
            reports, buffer = started.pool.result(started.ticket)
        except WorkerError:
            if self._pack is not None:
                self._pack.check_unchanged()
            raise
        failed = []
        for report in reports:
            failed += report.failed
            for row, kind, data in report.offered:
                if self.cache is not None:
                    self.cache.offer(self.sources.images.item(row), kind, data)
        return *started.layout.arrays(buffer), failed
