"""Decoding everything that an index lists, to find what a header cannot show."""

import contextlib
from collections import defaultdict
from typing import Any

from keras_buckets import files
from keras_buckets.index.gather import is_table
from keras_buckets.index.scan import SAME_TIME, ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.options import PixelOptions, ProcessOptions
from keras_buckets.pixels.decode import Decoder
from keras_buckets.pixels.survey import options_for
from keras_buckets.progress import map_files, progress_bar
from keras_buckets.rows import Rows
from keras_buckets.sources import source_for
from keras_buckets.sources.locations import is_member, location_of
from keras_buckets.store.decode_jobs import DecodeJob, verdict
from keras_buckets.tables.files import read_table
from keras_buckets.workers.pool import Pool

_TASK = 8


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
