"""Decoding everything that an index lists, to find what a header cannot show."""

import contextlib
from collections import defaultdict
from typing import Any

from keras_buckets import files
from keras_buckets.index.scan import ScanOptions
from keras_buckets.index.store import open_index
from keras_buckets.load.decode_jobs import DecodeJob, verdict
from keras_buckets.load.pixels.decode import Decoder
from keras_buckets.load.pixels.options import PixelOptions
from keras_buckets.load.pool.pool import Pool, WorkerOptions
from keras_buckets.load.rows import Rows
from keras_buckets.progress import progress_bar

_TASK = 8


def decode_all(
    table_rows: Rows, *, workers: int | None, storage_options: files.StorageOptions
) -> list[tuple[str, str]]:
    """For each image, `"ok"` and a digest of its pixels, or the kind of fault and its message."""
    rows, job = table_rows.first_rows, DecodeJob(verdict, Decoder(PixelOptions("rgb"), storage_options))
    pool = Pool(job, WorkerOptions(workers), prefer_processes=table_rows.worth_processes())
    verdicts: list[tuple[str, str]] = []
    with contextlib.closing(pool), progress_bar(len(rows), "Decoding", unit="image") as bar:
        for results, _ in pool.map(
            table_rows.take(rows[start : start + _TASK]) for start in range(0, len(rows), _TASK)
        ):
            verdicts += results
            bar.update(len(results))
    return verdicts


def find_faults(
    indexes: list[str], *, workers: int | None, storage_options: files.StorageOptions
) -> dict[str, list[Any]]:
    """The faults in some indexes, by kind.

    `missing`, `changed` and `unreadable` list single images. `duplicate` lists groups with the same pixels within
    one index, and `shared` groups that lie in several, under whatever names.
    """
    report: dict[str, list[Any]] = {kind: [] for kind in ("missing", "changed", "unreadable", "duplicate", "shared")}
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
        # Turned copies of a page are meant; the same page at the same turn is listed twice.
        images, turns, pages = (
            table_rows.images.tolist(),
            table_rows.column("turn").tolist(),
            table_rows.column("page").tolist(),
        )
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
