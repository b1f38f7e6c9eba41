"""Other ways to read same-size batches of grey pages. Each function gives a callable for one shuffled epoch."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import cv2
import numpy as np
import pandas as pd
from common import WORKERS
from PIL import Image

Epoch = Callable[[], Iterable[Any]]


def batches_of(table: pd.DataFrame) -> list[np.ndarray]:
    return list(table.groupby("batch_idx").indices.values())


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


def keras_sequence(table: pd.DataFrame, load: Callable[[np.ndarray], Any], *, processes: bool) -> Epoch:
    import keras

    batches = batches_of(table)

    class Pages(keras.utils.Sequence):
        def __len__(self) -> int:
            return len(batches)

        def __getitem__(self, index: int) -> Any:
            return load(batches[index])

    return as_fit_reads(Pages(workers=WORKERS, use_multiprocessing=processes))


def hand_written(table: pd.DataFrame) -> Epoch:
    """Pillow, float32, Keras's processes."""
    names = table["filename"].tolist()

    def load(rows: np.ndarray) -> Any:
        return np.stack(
            [np.asarray(Image.open(names[row]).convert("L"), np.float32)[..., None] / 255 for row in rows]
        ), rows

    return keras_sequence(table, load, processes=True)


def tuned(table: pd.DataFrame) -> Epoch:
    """OpenCV, uint8, Keras's threads."""
    return keras_sequence(table, OpenCVPages(table).batch, processes=False)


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


def pytorch(table: pd.DataFrame) -> Epoch:
    """A batch sampler, OpenCV, uint8 and persistent workers."""
    import torch

    batches, rng = [rows.tolist() for rows in batches_of(table)], np.random.default_rng(0)

    class Shuffled:
        def __iter__(self) -> Any:
            return (batches[number] for number in rng.permutation(len(batches)))

    return torch.utils.data.DataLoader(
        OpenCVPages(table), batch_sampler=Shuffled(), num_workers=WORKERS, persistent_workers=True, prefetch_factor=5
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
