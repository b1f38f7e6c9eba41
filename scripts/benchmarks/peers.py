"""Other ways to read same-size batches. Each function gives a callable for one shuffled epoch."""

import collections
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import cv2
import numpy as np
import pandas as pd
from common import WORKERS
from PIL import Image

import keras_buckets as kb

Epoch = Callable[[], Iterable[Any]]


def batches_of(table: pd.DataFrame) -> list[np.ndarray]:
    return list(table.groupby("batch_idx").indices.values())


def installed(package: str) -> bool:
    """Whether an optional peer can run. Its absence is reported."""
    found = importlib.util.find_spec(package) is not None
    if not found:
        print(f'{package} is not installed, so it is left out. It comes with the extra "benchmarks".', file=sys.stderr)
    return found


def checked(epoch: Epoch, rows: int) -> Callable[[], int]:
    """Read an epoch, touch every image, and check that each row came once."""

    def run() -> int:
        seen = []
        for images, labels in epoch():
            np.asarray(images)[:, ::64, 0].max()
            seen.append(np.asarray(labels).copy())
        if not np.array_equal(np.sort(np.concatenate(seen)), np.arange(rows)):
            raise SystemExit("A contender lost or repeated a row.")
        return rows

    return run


def plain_loop(batches: list[np.ndarray], load: Callable[[np.ndarray], Any], pool: Executor | None = None) -> Epoch:
    """Shuffled batches through an executor, by default of threads, with ten of them on their way."""
    pool, rng = pool or ThreadPoolExecutor(WORKERS), np.random.default_rng(0)

    def epoch() -> Iterable[Any]:
        cv2.setNumThreads(0)  # The loop's own threads are the parallelism.
        pending: collections.deque[Any] = collections.deque()
        for number in rng.permutation(len(batches)):
            pending.append(pool.submit(load, batches[number]))
            if len(pending) > 10:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
        cv2.setNumThreads(-1)

    return epoch


def spdl_load(table: pd.DataFrame, sizes: np.ndarray, *, grey: bool) -> Callable[[np.ndarray], Any]:
    """FFmpeg decodes and scales straight into a batch."""
    import spdl.io

    names, layout = table["filename"].to_numpy(), "gray8" if grey else "rgb24"

    def load(rows: np.ndarray) -> Any:
        height, width = sizes[rows[0]].tolist()
        steps = spdl.io.get_video_filter_desc(
            scale_width=width, scale_height=height, scale_algo="area", scale_mode=None, pix_fmt=layout
        )
        images = spdl.io.load_image_batch(names[rows].tolist(), width=None, height=None, filter_desc=steps)
        return spdl.io.to_numpy(images).reshape(len(rows), height, width, -1), rows

    load(np.arange(1))  # SPDL aborts if two threads make its first call at once.
    return load


def spdl(table: pd.DataFrame, batches: list[np.ndarray], sizes: np.ndarray, *, grey: bool) -> Epoch:
    """`spdl_load` in SPDL's own pipeline of threads."""
    from spdl.pipeline import PipelineBuilder

    load, rng = spdl_load(table, sizes, grey=grey), np.random.default_rng(0)

    def epoch() -> Iterable[Any]:
        source = [batches[number] for number in rng.permutation(len(batches))]
        steps = PipelineBuilder().add_source(source).pipe(load, concurrency=WORKERS).add_sink(10)
        pipeline = steps.build(num_threads=WORKERS)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def torchvision_load(table: pd.DataFrame, sizes: np.ndarray, *, grey: bool) -> Callable[[np.ndarray], Any]:
    """Its own decoders, and its antialiased resize of uint8."""
    import torch
    from torchvision.io import decode_image
    from torchvision.transforms.v2.functional import resize

    torch.set_num_threads(1)
    names, mode = table["filename"].tolist(), "GRAY" if grey else "RGB"

    def load(rows: np.ndarray) -> Any:
        images = [resize(decode_image(names[row], mode), sizes[row].tolist(), antialias=True) for row in rows]
        return torch.stack([image.permute(1, 2, 0) for image in images]).numpy(), rows

    return load


def torchvision(table: pd.DataFrame, batches: list[np.ndarray], sizes: np.ndarray, *, grey: bool) -> Epoch:
    """`torchvision_load` in a plain loop of threads."""
    return plain_loop(batches, torchvision_load(table, sizes, grey=grey))


def our_decoder(table: pd.DataFrame, batches: list[np.ndarray], **options: Any) -> Epoch:
    """This package's decoding and filter, without its pool."""
    images = kb.ImageDataset(table, label_mode=None, verify=False, **options)
    return plain_loop(batches, lambda rows: (np.stack([images[row] for row in rows]), rows))


def as_fit_reads(sequence: Any) -> Epoch:
    """Through the adapter that `fit` itself uses, with its hooks, its shuffle and its workers."""
    from keras.src.trainers.data_adapters import get_data_adapter

    adapter = get_data_adapter(sequence, shuffle=True)
    adapter.on_epoch_end()

    def epoch() -> Iterable[Any]:
        adapter.on_epoch_begin()
        yield from adapter.get_numpy_iterator()
        adapter.on_epoch_end()

    return epoch


class OpenCVPages:
    """Pages by row, or a batch by an array of rows."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.names = table["filename"].to_numpy(str)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        return cv2.imread(self.names[row], cv2.IMREAD_GRAYSCALE)[:, :, None], row

    def batch(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.stack([self[row][0] for row in rows]), rows


def sequence_of(batches: list[np.ndarray], load: Callable[[np.ndarray], Any], *, processes: bool) -> Any:
    import keras

    class Pages(keras.utils.Sequence):
        def __len__(self) -> int:
            return len(batches)

        def __getitem__(self, index: int) -> Any:
            return load(batches[index])

    return Pages(workers=WORKERS, use_multiprocessing=processes)


def hand_written(table: pd.DataFrame) -> Epoch:
    """Pillow, float32, Keras's processes."""
    names = table["filename"].tolist()

    def load(rows: np.ndarray) -> Any:
        return np.stack(
            [np.asarray(Image.open(names[row]).convert("L"), np.float32)[..., None] / 255 for row in rows]
        ), rows

    return as_fit_reads(sequence_of(batches_of(table), load, processes=True))


def tuned(table: pd.DataFrame) -> Epoch:
    """OpenCV, uint8, Keras's threads."""
    return as_fit_reads(sequence_of(batches_of(table), OpenCVPages(table).batch, processes=False))


def tf_data(table: pd.DataFrame, *, cache: bool = False) -> Epoch:
    """A parallel, unordered map, `group_by_window`, and prefetching."""
    import tensorflow as tf

    decode = tf.io.decode_png if table["filename"][0].endswith(".png") else tf.io.decode_jpeg
    rows = tf.data.Dataset.from_tensor_slices(
        (table["filename"].tolist(), np.arange(len(table)), pd.factorize(table["wxh"])[0])
    )

    def decoded(data: Any) -> Any:
        return data.map(
            lambda name, row, size: (decode(tf.io.read_file(name), channels=1), row, size),
            num_parallel_calls=WORKERS,
            deterministic=False,
        )

    pages = decoded(rows).cache().shuffle(len(table)) if cache else decoded(rows.shuffle(len(table)))
    batches = pages.group_by_window(lambda image, row, size: size, lambda _, window: window.batch(32), window_size=32)
    ready = batches.prefetch(tf.data.AUTOTUNE)
    return lambda: ((memoryview(images), rows.numpy()) for images, rows, _ in ready)  # A view, not a copy.


class Shuffled:
    """The same batches in a new order for each pass."""

    def __init__(self, batches: list[Any]) -> None:
        self.batches, self.rng = batches, np.random.default_rng(0)

    def __iter__(self) -> Any:
        return (self.batches[number] for number in self.rng.permutation(len(self.batches)))


def pytorch(table: pd.DataFrame) -> Epoch:
    """A batch sampler, OpenCV, uint8 and persistent workers."""
    import torch

    batches = Shuffled([rows.tolist() for rows in batches_of(table)])
    return torch.utils.data.DataLoader(
        OpenCVPages(table), batch_sampler=batches, num_workers=WORKERS, persistent_workers=True, prefetch_factor=5
    ).__iter__


def grain_epochs(dataset: Any, batches: int, *, processes: bool) -> Epoch:
    """One endless iterator, so that its workers persist. `dataset` is a Grain `MapDataset` of batches."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    if processes:
        options = grain.MultiprocessingOptions(num_workers=WORKERS, per_worker_buffer_size=5)
        stream = iter(dataset.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(options))
    else:
        stream = iter(dataset.to_iter_dataset(grain.ReadOptions(num_threads=WORKERS, prefetch_buffer_size=10)))
    return lambda: itertools.islice(stream, batches)


def grain_pages(table: pd.DataFrame, *, processes: bool) -> Epoch:
    """Shuffled lists of rows, mapped with OpenCV."""
    import grain

    batches = batches_of(table)
    dataset = grain.MapDataset.source(batches).shuffle(0).repeat().map(OpenCVPages(table).batch)
    return grain_epochs(dataset, len(batches), processes=processes)
