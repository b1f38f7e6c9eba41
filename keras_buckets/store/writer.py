"""Decoding every image of an index once: into a pack, or to find the faults that a header cannot show."""

import contextlib
import errno
import os
import shutil
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

from keras_buckets import files
from keras_buckets.arrays import IntArray, first_true
from keras_buckets.errors import ImageChangedError, ImageError, InputError, PackError
from keras_buckets.index.build import IndexLike, is_table
from keras_buckets.index.scan import SAME_TIME, ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.options import Options, PixelOptions, ProcessOptions
from keras_buckets.pixels.decode import Decoder, options_for
from keras_buckets.progress import map_files, progress_bar
from keras_buckets.rows import Rows
from keras_buckets.sources import source_for
from keras_buckets.sources.locations import is_member, location_of
from keras_buckets.store import codec, pack
from keras_buckets.store.decode_jobs import DecodeJob, encoded, verdict
from keras_buckets.store.match import portable
from keras_buckets.tables.files import read_table
from keras_buckets.workers.pool import Pool

# Checksum of the rest of the record and of what it was made from; codec, length, checksum, file's checksum.
_RECORD = struct.Struct("<qqqqq")
_SAMPLE = 24
_TASK_PIXELS = 8_000_000
_TASK = 8


def build_pack(
    index: IndexLike,
    path: files.PathLike,
    *,
    color_mode: str | int = "rgb",
    max_side: int | None = None,
    interpolation: str | None = None,
    dtype: str = "uint8",
    directory: files.PathLike | None = None,
    x_col: str = "filename",
    workers: int | None = None,
    storage_options: files.StorageOptions = None,
    height: int | None = None,
    min_side: int | None = None,
    area: int | None = None,
    batch_format: str | None = None,
) -> None:
    """Decode every image once, and store the pixels without loss in one file for `pack=`.

    The pack serves any table of those images, whatever its labels, split, turns or batches. A sequence that reads it
    must have the same `color_mode`, `dtype`, `interpolation`, `max_side`, `height`, `min_side` and `area`. If the call
    is stopped, calling again resumes it. Further options are as in `BucketSequence`.

    Args:
        index: An index file or DataFrame, or anything else that `build_index` takes.
        path: The local file to write.
        batch_format: That of the loader. Under `"transformers"`, `min_side` rounds the long side down.
    """
    given = {name: value for name, value in locals().items() if name in vars(PixelOptions())}
    options = Options(pixels=PixelOptions(**given)).override(batch_format=batch_format).pixels
    worker_options = ProcessOptions(workers=workers)
    target = pack.local_pack_path(path)
    table, _ = open_index(index, x_col=x_col, directory=directory, options=ScanOptions(storage_options=storage_options))
    if table.empty:
        raise InputError("The index has no rows, so there is nothing to pack.")
    table_rows = Rows(table, x_col, options)
    options = table_rows.survey(storage_options).options(options)
    _refuse_to_overwrite_other_files(target)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        with filelock.FileLock(target + ".lock", timeout=0):
            entries = _entries(table_rows, storage_options)
            job = DecodeJob(encoded, Decoder(options, storage_options))
            pool = Pool(job, worker_options, prefer_processes=table_rows.worth_processes())
            flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
            with contextlib.closing(pool), open(os.open(target + ".partial", flags, 0o666), "r+b") as file:
                _Writer(file, target, table_rows, entries, options, pool).write()
            os.replace(target + ".partial", target)
    except filelock.Timeout:
        raise PackError(f"Another job is building {target}. Wait for it to finish, or choose another path.") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"Writing {target} failed: {error.strerror}. Make room and run again; it resumes."
            raise PackError(message) from error
        raise


def _refuse_to_overwrite_other_files(target: str) -> None:
    if os.path.isdir(target):
        raise InputError(f"{target} is a folder. A pack is one file; give a name such as training.pack.")
    if os.path.exists(target) and not target.endswith(".pack"):
        with open(target, "rb") as file:
            if file.read(len(pack.MAGIC)) not in (pack.MAGIC, b""):
                raise InputError(f"{target} exists and is not a pack. Choose another path.")


def _entries(table_rows: Rows, storage: files.StorageOptions) -> NDArray[np.void]:
    rows = table_rows.first_rows
    entries = np.zeros(len(rows), pack.ENTRY)
    for field in ("height", "width", "out_height", "out_width", "orientation", "page"):
        entries[field] = table_rows.column(field)[rows]
    names = table_rows.names[rows].tolist()
    if len(set(zip(names, entries["page"].tolist(), strict=True))) < len(names):
        raise InputError("The index lists one page at two sizes or orientations. Build a pack for each.")

    def stat(name: str) -> tuple[int, float]:
        try:
            return source_for(name, storage).stat(name)
        except ImageChangedError as error:
            raise ImageChangedError(f"{name} {error}. Rebuild the index: keras-buckets index --update") from None
        except OSError as error:
            raise ImageError(f"{name} cannot be packed: {files.reason(error)}. Update the index.") from error

    entries["file_size"], entries["file_mtime"] = zip(*map_files(stat, names, "Checking files"), strict=True)
    indexed = table_rows.column("file_size")[rows]
    if (image := first_true((indexed >= 0) & (indexed != entries["file_size"]))) is not None:
        raise ImageChangedError(f"{names[image]} has changed. Rebuild the index: keras-buckets index --update")
    return entries


class _Writer:
    def __init__(self, file: Any, target: str, rows: Rows, entries: Any, options: PixelOptions, pool: Pool) -> None:
        self._file, self._target, self._table_rows, self._entries = file, target, rows, entries
        self._options, self._pool = options, pool
        self._names = [portable(name) for name in rows.names[rows.first_rows]]
        self._origins = entries[["height", "width", "orientation", "page", "file_size", "file_mtime"]].tolist()
        self._pixels = entries["out_height"] * entries["out_width"]

    def write(self) -> None:
        file, entries = self._file, self._entries
        file.write(pack.HEADER.pack(pack.MAGIC, pack.VERSION, 0, 0, 0, 0))
        done = self._resume()
        file.truncate()
        todo = np.arange(done, len(entries))
        self._check_space(todo)
        with progress_bar(len(entries), "Packing", unit="image") as bar:
            bar.update(done)
            for image, (kind, data, of_file) in enumerate(self._encoded(todo), done):
                fields = (kind, len(data), codec.checksum(data), of_file)
                file.write(_RECORD.pack(self._seal(image, fields), *fields))
                self._note(image, fields)
                file.write(data)
                bar.update()
        root = os.path.commonprefix(self._names).rfind("/") + 1  # noqa: RUF071  (names may be URLs)
        start, names = file.tell(), [name[root:] for name in self._names]
        digests = pack.folder_digests(self._names[0][:root], self._target)
        directory = pack.Directory(entries, names, self._options, *digests).to_bytes()
        file.write(directory)
        file.seek(0)
        end, checksum = start + len(directory), codec.checksum(directory)
        file.write(pack.HEADER.pack(pack.MAGIC, pack.VERSION, len(entries), start, end, checksum))
        file.flush()
        os.fsync(file.fileno())

    def _seal(self, image: int, fields: tuple[int, ...]) -> int:
        """A record's checksum, which also covers what the record was made from."""
        described = self._names[image], self._origins[image], pack.stored_options(self._options), fields
        return codec.checksum(ascii(described).encode())

    def _note(self, image: int, fields: tuple[int, ...]) -> None:
        """Add an image to the directory. Its bytes begin at the file's position."""
        entry = self._entries[image]
        entry["codec"], entry["length"], entry["checksum"], entry["file_checksum"] = fields
        entry["offset"] = self._file.tell()

    def _resume(self) -> int:
        """Skip the images that an earlier run wrote whole from the same files and options, and return their number."""
        for image in range(len(self._entries)):
            start = self._file.tell()
            seal, *fields = _RECORD.unpack(self._file.read(_RECORD.size).ljust(_RECORD.size, b"\0"))
            if seal == self._seal(image, tuple(fields)):
                self._note(image, tuple(fields))
                if codec.checksum(self._file.read(fields[1])) == fields[2]:
                    continue
            self._file.seek(start)
            return image
        return len(self._entries)

    def _encoded(self, images: IntArray) -> Iterator[tuple[int, bytes, int]]:
        cost = np.cumsum(np.maximum(self._pixels[images], _TASK_PIXELS // 64)) // _TASK_PIXELS
        chunks = np.split(self._table_rows.first_rows[images], np.flatnonzero(np.diff(cost)) + 1)
        for results, _ in self._pool.map(self._table_rows.take(rows) for rows in chunks):
            yield from results

    def _check_space(self, todo: IntArray) -> None:
        """If the bare pixels would not fit, estimate from a sample how far they compress."""
        free = shutil.disk_usage(os.path.dirname(self._target)).free
        needed = int(self._pixels[todo].sum()) * self._options.channels * np.dtype(self._options.dtype).itemsize
        if needed > free:
            sample = todo[:: -(-len(todo) // _SAMPLE)]
            per_pixel = sum(len(data) for _, data, _ in self._encoded(sample)) / self._pixels[sample].sum()
            needed = int(self._pixels[todo].sum() * per_pixel)
        needed += len(self._entries) * (pack.ENTRY.itemsize + _RECORD.size) + sum(map(len, self._names))
        if needed > free:
            problem = f"The pack {self._target} needs about {needed / 1e6:,.1f} MB more, but {free / 1e6:,.1f} MB"
            raise PackError(f'{problem} are free. Make room, or use max_side or color_mode="grayscale".')


def decode_all(table_rows: Rows, workers: int | None, storage_options: files.StorageOptions) -> list[tuple[str, str]]:
    """For each image, `"ok"` and a digest of its pixels, or the kind of fault and its message."""
    options = options_for(PixelOptions(), table_rows.survey(storage_options).loosely())
    rows, job = table_rows.first_rows, DecodeJob(verdict, Decoder(options, storage_options))
    pool = Pool(job, ProcessOptions(workers=workers), prefer_processes=table_rows.worth_processes())
    verdicts: list[tuple[str, str]] = []
    with contextlib.closing(pool), progress_bar(len(rows), "Decoding", unit="image") as bar:
        tasks = (table_rows.take(rows[start : start + _TASK]) for start in range(0, len(rows), _TASK))
        for results, _ in pool.map(tasks):
            verdicts += results
            bar.update(len(results))
    return verdicts


def _with_other_times(rows: Rows, images: list[int], storage: files.StorageOptions) -> list[int]:
    """The rows of those images whose file has another time than the index says; of a container, only the first."""
    own = rows.first_rows[images].tolist()
    first = {location_of(x).container if is_member(x := rows.names[row]) else x: row for row in reversed(own)}
    asked, indexed = sorted(first.values()), rows.mtimes()
    times = map_files(lambda name: source_for(name, storage).stat(name)[1], list(rows.names[asked]), "Checking times")
    return [row for row, now in zip(asked, times, strict=True) if abs(now - indexed[row]) > SAME_TIME]


def find_faults(indexes: list[str], *, workers: int | None, storage_options: files.StorageOptions) -> dict[str, Any]:
    """The faults in some indexes, by kind.

    `missing`, `changed` and `unreadable` list single images. `duplicate` lists groups with the same pixels within
    one index, and `shared` groups that lie in several, under whatever names. `unknown` lists the indexes that
    lack the time of some file, so that a change of its pixels cannot be seen.
    """
    report: dict[str, list[Any]] = {kind: [] for kind in ("missing", "changed", "unreadable", "duplicate", "shared")}
    report["unknown"] = []
    alike: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def unindexable(name: str, error: Exception) -> bool:
        fault = {"index": index, "row": None, "filename": name, "page": 0, "message": f"{name}: {files.reason(error)}"}
        report["missing" if isinstance(error, FileNotFoundError) else "unreadable"].append(fault)
        return True

    scan = ScanOptions(storage_options=storage_options, ignore_error=unindexable)
    for index in dict.fromkeys(indexes):
        table, _ = open_index(index, x_col="filename", directory=None, options=scan)
        table_rows = Rows(table)
        rows = table_rows.first_rows
        verdicts = decode_all(table_rows, workers=workers, storage_options=storage_options)
        stored = is_table(name := files.absolute(index), None, scan) and read_table(name, "filename", storage_options)
        timed = (table_rows.mtimes()[rows] > 0) & (stored is not False and "file_mtime" in stored.columns)
        report["unknown"] += [] if timed.all() else [index]
        read = [image for image, (kind, _) in enumerate(verdicts) if kind == "ok" and timed[image]]
        for row in _with_other_times(table_rows, read, storage_options):
            found = {"index": index, "row": row, "filename": table_rows.names[row], "page": 0}
            message = f"row {row}, {found['filename']} was edited or copied after indexing, and has the same size."
            report["changed"].append({**found, "message": message})
        # Turned copies of a page are meant; the same page at the same turn is listed twice.
        images = table_rows.images.tolist()
        turns, pages = table_rows.column("turn").tolist(), table_rows.column("page").tolist()
        first_rows = rows.tolist()
        for row, image in enumerate(images):
            kind, detail = verdicts[image]
            found = {"index": index, "row": row, "filename": table_rows.names[row], "page": pages[row]}
            if kind != "ok" and row == first_rows[image]:
                report[kind].append({**found, "message": detail})
            elif kind == "ok" and turns[row] == turns[first_rows[image]]:
                alike[detail].append(found)
    for group in alike.values():
        by_index = [[found for found in group if found["index"] == index] for index in dict.fromkeys(indexes)]
        report["duplicate"] += [part for part in by_index if len(part) > 1]
        if sum(map(bool, by_index)) > 1:
            report["shared"].append(group)
    return report
