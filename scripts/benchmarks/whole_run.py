"""Ten epochs from a new loader, with its start and its end: this package's defaults against peers.

    python scripts/benchmarks/whole_run.py [--photos DIR] [--copies 1]

Photos are shrunk to 256 on two workers. Some peers decode in every epoch, and some keep their pixels. The peers give
each size its own batches, while the defaults also pad the photos to a few shapes.
"""

import contextlib
import functools
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import numpy as np
import peers
import real_files
from common import WORKERS
from real_files import Work

import keras_buckets as kb

Maker = Callable[[contextlib.ExitStack], peers.Epoch]


def in_a_list(work: Work) -> peers.Epoch:
    """OpenCV's threads fill a list in the first epoch. Later epochs stack new batches from it."""
    load, kept = real_files.opencv(work), [None] * len(work.table)

    def first(rows: np.ndarray) -> Any:
        images, _ = load(rows)
        for row, image in zip(rows, images, strict=True):
            kept[row] = image
        return images, rows

    decoding, shuffled = peers.plain_loop(work.batches, first), peers.Shuffled(work.batches)
    return lambda: decoding() if kept[0] is None else ((np.stack([kept[x] for x in rows]), rows) for rows in shuffled)


def tf_data_cache(work: Work) -> peers.Epoch:
    import tensorflow as tf

    def decoded(name: Any, size: Any, row: Any, bucket: Any) -> Any:
        image = tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(name), 3), size, antialias=True)
        return tf.cast(tf.round(image), tf.uint8), row, bucket

    buckets = np.unique(work.sizes, axis=0, return_inverse=True)[1].ravel()
    columns = work.table["filename"].tolist(), work.sizes.astype(np.int32), np.arange(len(buckets)), buckets
    images = tf.data.Dataset.from_tensor_slices(columns).map(decoded, WORKERS, deterministic=False).cache()
    batches = images.shuffle(len(buckets)).group_by_window(lambda *row: row[2], lambda _, each: each.batch(32), 32)
    ready = batches.prefetch(tf.data.AUTOTUNE)
    return lambda: ((memoryview(images), rows.numpy()) for images, rows, _ in ready)


def contenders(work: Work) -> dict[str, Maker]:
    def ours(stack: contextlib.ExitStack, **more: Any) -> peers.Epoch:
        options = {"class_names": range(len(work.table)), "batch_size": 32, "workers": WORKERS, **work.options, **more}
        return peers.as_fit_reads(stack.enter_context(kb.BucketSequence(work.table, **options)))

    found: dict[str, Maker] = {"OpenCV": lambda _: peers.plain_loop(work.batches, real_files.opencv(work))}
    if peers.installed("torchvision"):
        found["torchvision"] = lambda _: peers.torchvision(work.table, work.batches, work.sizes, grey=False)
    return found | {
        "OpenCV, kept in a list": lambda _: in_a_list(work),
        "tf.data with cache()": lambda _: tf_data_cache(work),
        "BucketSequence, no cache": functools.partial(ours, cache=None, use_multiprocessing=False),
        "BucketSequence": ours,
        "BucketSequence, exact sizes": functools.partial(ours, max_shapes=None),
    }


def run(make: Maker, rows: int, epochs: int) -> tuple[float, float]:
    """The seconds to the end of the first epoch, and to the end of all."""
    start = time.perf_counter()
    with contextlib.ExitStack() as stack:
        epoch = peers.checked(make(stack), rows)
        epoch()
        first = time.perf_counter() - start
        for _ in range(epochs - 1):
            epoch()
    return first, time.perf_counter() - start


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(rounds=5, forms=100)
    parser.add_argument("--photos", type=Path, help="a folder of JPEG photos; without it, forms are rendered")
    parser.add_argument("--copies", type=int, default=1, help="links to each photo (1)")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", kb.BucketsWarning)
    folder = arguments.photos or real_files.stand_ins(arguments, "photos", 0.5, "RGB", ".jpg")
    names = kb.build_index(folder)["filename"].tolist()
    links = common.linked(names, len(names) * arguments.copies, arguments.work / f"{folder.name}_links")
    work = real_files.work_for(kb.build_index(links), "rgb", 256)
    makers = list(contenders(work).items())
    times: dict[str, list[tuple[float, float]]] = {name: [] for name, _ in makers}
    for _, make in makers:  # Imports are not timed.
        run(make, len(links), 1)
    for number in range(arguments.rounds):
        for name, make in makers[number % len(makers) :] + makers[: number % len(makers)]:
            times[name].append(run(make, len(links), arguments.epochs))
    medians = {name: list(map(statistics.median, zip(*each, strict=True))) for name, each in times.items()}
    rows, counts = [], (len(links), len(links) * arguments.epochs)
    for name, own in medians.items():
        pairs = zip(counts, own, medians["OpenCV"], strict=True)
        rows.append(
            [name, *(x for count, taken, base in pairs for x in (f"{count / taken:,.0f}", f"{base / taken:.2f}"))]
        )
    header = ["", "first epoch", "times OpenCV", "whole run", "times OpenCV"]
    common.show(f"{arguments.epochs} epochs of {len(links):,} photos, in images a second", header, rows)


if __name__ == "__main__":
    main()
