"""Working through many files with a progress bar, in threads if that is faster."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from keras_buckets.errors import printable
from keras_buckets.files import is_remote

_T = TypeVar("_T")
_THREADS = 64
_CHUNK = 128


def progress_bar(total: int | None, description: str, *, unit: str = "file") -> Any:
    from tqdm import tqdm

    return tqdm(total=total, desc=printable(description), unit=unit, unit_scale=unit == "B", disable=None, leave=False)


def map_files(function: Callable[[str], _T], names: list[str], label: str, workers: int | None = None) -> list[_T]:
    """Call `function` on each name with a progress bar, and return the results in order.

    Threads help when reading waits for a disk or a network. When the files are in the page cache, threads only queue
    for the interpreter. So by default they are started once a stretch of files has been spent mostly waiting.
    """

    def run(chunk: list[str]) -> list[_T]:
        return [function(name) for name in chunk]

    results: list[_T] = []
    remote = bool(names) and is_remote(names[0])
    threads = workers if workers is not None else _THREADS if remote else 0
    with progress_bar(len(names), label) as bar:
        while threads <= 1 and len(results) < len(names):
            wall, busy = time.perf_counter(), time.thread_time()
            chunk = run(names[len(results) : len(results) + _CHUNK])
            wall, busy = time.perf_counter() - wall, time.thread_time() - busy
            results += chunk
            bar.update(len(chunk))
            if workers is None and wall > max(3 * busy, 0.015):
                threads = _THREADS
        step = 1 if remote else _CHUNK // 4
        pool = ThreadPoolExecutor(max(threads, 1))
        try:
            starts = range(len(results), len(names), step)
            for chunk in pool.map(run, (names[start : start + step] for start in starts)):
                results += chunk
                bar.update(len(chunk))
        finally:
            pool.shutdown(cancel_futures=True)
    return results
