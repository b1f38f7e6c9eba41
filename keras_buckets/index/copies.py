"""Finding the files of an index that have the same bytes. Only files of equal length and size are opened."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np
import pandas as pd
import xxhash

from keras_buckets import files
from keras_buckets.arrays import IntArray
from keras_buckets.errors import InputError
from keras_buckets.index import columns
from keras_buckets.progress import map_files
from keras_buckets.sources import source_for, storage_for
from keras_buckets.sources.locations import is_member, location_of

_SAMPLE = 16 * 1024


def content_ids(table: pd.DataFrame, column: str, storage: files.StorageOptions) -> IntArray:
    """For each row, a number that it shares with all rows of its file and of that file's copies."""
    of_rows = columns.image_ids(table, column)
    first = np.unique(of_rows, return_index=True)[1]
    names = np.array(columns.absolute_names(table.iloc[first], column, files.absolute(".")), object)
    lengths = columns.integers(table, "file_size")[first]

    def ask(question: Callable[[str], int], which: IntArray) -> list[int]:
        answers = map_files(functools.partial(_answer, question), names[which].tolist(), "Looking for copies")
        return [-2 - int(file) if answer is None else answer for file, answer in zip(which, answers, strict=True)]

    def sample(name: str) -> int:
        if is_member(name):
            return int(location_of(name).checksum, 16)
        return _digest(storage_for(name, storage).read_part(name, length_of[name] // 2, _SAMPLE))

    unknown = np.flatnonzero(lengths < 0)
    lengths[unknown] = ask(lambda name: source_for(name, storage).stat(name)[0], unknown)
    length_of = dict(zip(names.tolist(), lengths.tolist(), strict=True))
    areas = (columns.integers(table, "height") * columns.integers(table, "width"))[first]
    ids = _refined(lengths, areas * ("page" not in table.columns))  # The rows of a file may be any of its pages.
    for question in (sample, lambda name: _digest(source_for(name, storage).read(name))):
        alike, answers = np.flatnonzero(np.bincount(ids)[ids] > 1), np.zeros(len(ids), np.int64)
        answers[alike] = ask(question, alike)
        ids = _refined(ids, answers)
    return ids[of_rows]


def _answer(question: Callable[[str], int], name: str) -> int | None:
    """A file that is not there has no answer, and so no copy."""
    try:
        with contextlib.suppress(FileNotFoundError):
            return question(name)
    except OSError as error:
        problem = f"{name} cannot be compared with the other files: {files.reason(error)}."
        raise InputError(f"{problem} A URL may need storage_options.") from error
    return None


def _digest(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1


def _refined(first: IntArray, second: IntArray) -> IntArray:
    """Number the distinct pairs."""
    numbers = pd.factorize(first)[0] * len(first) + pd.factorize(second)[0]
    return pd.factorize(numbers)[0].astype(np.int64)
