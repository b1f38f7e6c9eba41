"""Indexes made from an index: with turned copies of each page, or split so that no image is on both sides.

A unit is a set of rows that must stay together. Each unit draws a lot from its own name and the seed, and the lowest
lots of each stratum go to the test side. A new unit therefore displaces at most a few others.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from keras_buckets import files
from keras_buckets.arrays import BoolArray, IntArray, first_true
from keras_buckets.errors import InputError, finite_number, whole_number
from keras_buckets.index import columns
from keras_buckets.index.classes import class_key, encode, remember_whole
from keras_buckets.index.measure import is_index
from keras_buckets.progress import map_files
from keras_buckets.sources import source_for, storage_for
from keras_buckets.sources.locations import is_member, location_of
from keras_buckets.tables.cells import find_column, require_column

ANGLES = (0, 90, 180, 270)
_SAMPLE = 16 * 1024


def add_rotations(table: pd.DataFrame) -> pd.DataFrame:
    """Return an index with four rows for each upright page of `table`, one for each quarter turn.

    The new column `rotation` is the label, and `turn` tells the loader to turn the page. Both hold 0, 90, 180 and 270
    degrees anticlockwise. No file is written.
    """
    batch_size = columns.stored_batch_size(table)
    if "turn" in table.columns and not is_index(table):
        raise columns.reserved_error("turn", "this table is not an index")
    for column in ("rotation", "turn"):
        if column not in table.columns:
            continue
        if (row := first_true(pd.to_numeric(table[column], errors="coerce").to_numpy() != 0)) is not None:
            problem = f"add_rotations takes upright pages, but row {row} has {column} {table[column].iloc[row]}."
            raise InputError(f"{problem} Keep the rows where it is 0, or rename the column if it means something else.")
    result = table.take(np.repeat(np.arange(len(table)), len(ANGLES))).reset_index(drop=True)
    turns = np.tile(ANGLES, len(table))
    heights, widths = columns.integers(result, "height"), columns.integers(result, "width")
    sideways = turns % 180 != 0
    result["width"], result["height"] = (np.where(sideways, heights, widths), np.where(sideways, widths, heights))
    result["rotation"] = result["turn"] = turns
    return columns.assign_batches(result, batch_size=batch_size)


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
    numbers = pd.factorize(first)[0] * len(first) + pd.factorize(second)[0]
    return pd.factorize(numbers)[0].astype(np.int64)


def split_index(
    table: pd.DataFrame,
    *,
    test_size: float = 0.2,
    stratify: str | None = None,
    group: str | None = None,
    seed: int = 0,
    storage_options: files.StorageOptions = None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Split an index into `(train, test)`. All rows of one file, and of its copies, stay on the same side.

    Both parts keep the table's order and its classes, and get a new `batch_idx`. If you add files to the table, all but
    a few of the others stay on their sides.

    Args:
        table: The index.
        test_size: The share of the rows for the test side. It is met as closely as whole files and groups allow.
        stratify: A column whose values get the same share on both sides.
        group: A column whose equal values stay on one side, such as a customer or a form template.
        seed: The same seed gives the same split.
        storage_options: The settings that fsspec needs to open URLs. Files of equal length are read to find copies.
    """
    batch_size, seed = columns.stored_batch_size(table), whole_number("seed", seed, minimum=0)
    if not 0 < finite_number("test_size", test_size) < 1:
        raise InputError(f"test_size must be a share between 0 and 1, not {test_size!r}.")
    x_col = require_column(table, "filename", "x_col")
    units = content_ids(table, x_col, storage_options)
    if group is None:
        lots = _lots_of_files(table, x_col, units, seed)
    else:
        groups, names = _codes(table, group, "group")
        units = _merge(units, groups)
        lots = _lots([(str(class_key(names[groups[row]])), "") for row in _first_by(units, groups)], seed)
    sizes = np.bincount(units)
    if len(sizes) < 2:
        what = "groups" if group else "different files"
        raise InputError(f"A split needs at least two {what}; the table has {len(sizes)}.")
    codes = None if stratify is None else _codes(table, stratify, "stratify")[0]
    strata = np.zeros(len(sizes), np.int64) if codes is None else _rarest(units, codes)
    chosen = _test_side(sizes, strata, lots, test_size)[units]
    sides = (table[side].reset_index(drop=True) for side in (~chosen, chosen))
    train, test = (columns.assign_batches(side, batch_size=batch_size) for side in sides)
    remember_whole(table, (train, test), labels=[] if stratify is None else [find_column(table, stratify)])
    return train, test


def _codes(table: pd.DataFrame, name: Any, argument: str) -> tuple[IntArray, list[Any]]:
    return encode(table, require_column(table, name, argument), None)


def _first_by(units: IntArray, *keys: IntArray) -> list[int]:
    """For each unit, its row with the lowest keys. The last key counts most."""
    order = np.lexsort((*keys, units))
    return list(order[np.diff(units[order], prepend=-1) > 0].tolist())


def _lots_of_files(table: pd.DataFrame, x_col: Any, units: IntArray, seed: int) -> IntArray:
    """A file is known by its own name and length, which stay when it moves. Of copies, the shortest name counts."""
    ids, names = pd.factorize(table[x_col].astype(str), sort=True)
    paths = [files.own_path(name).rsplit("/", 2) for name in names]
    lengths, keys = columns.integers(table, "file_size"), []
    for row in _first_by(units, ids, np.array([len(path[-1]) for path in paths])[ids]):
        name, path = names[ids[row]], paths[ids[row]]
        own = location_of(name).checksum if is_member(name) else path[-1]  # A member's name may be only its position.
        keys.append((f"{own} {lengths[row]}", "/".join(path[-2:])))
    return _lots(keys, seed)


def _lots(keys: list[tuple[str, str]], seed: int) -> IntArray:
    """A random place for each key. Its second part only breaks ties."""
    digests = [xxhash.xxh3_64_intdigest(f"{seed} {part!a}".encode()) for key in keys for part in key]
    first, second = np.array(digests, np.uint64).reshape(-1, 2).T
    return np.argsort(np.lexsort((second, first)))


def _test_side(sizes: IntArray, strata: IntArray, lots: IntArray, test_size: float) -> BoolArray:
    """Each stratum takes units as long as they fit its share. Those that are furthest short of it then get one more."""
    chosen, lengths, runners_up = np.zeros(len(sizes), bool), sizes.tolist(), []
    for _, members in itertools.groupby(np.lexsort((lots, strata)).tolist(), strata.item):
        units = list(members)
        left, passed = test_size * sum(lengths[unit] for unit in units), []
        for unit in units:
            if lengths[unit] <= left + 1e-9:
                chosen[unit], left = True, left - lengths[unit]
            else:
                passed.append(unit)
        if passed:
            unit = min(passed, key=lengths.__getitem__)
            runners_up.append((-round(left / lengths[unit], 6), lots[unit], unit))
    left = test_size * sizes.sum() - sizes[chosen].sum()
    for *_, unit in sorted(runners_up):
        if lengths[unit] / 2 < left:
            chosen[unit], left = True, left - lengths[unit]
    if chosen.all() or not chosen.any():
        chosen[np.lexsort((lots, sizes))[0]] ^= True
    return chosen


def _merge(first: IntArray, second: IntArray) -> IntArray:
    """Number the sets of rows that are linked by an equal value in either array."""
    labels = first
    while True:
        merged = labels
        for ids in (second, first):
            least = np.full(int(ids.max(initial=0)) + 1, len(ids))
            np.minimum.at(least, ids, merged)
            merged = least[ids]
        if (merged == labels).all():
            return np.unique(labels, return_inverse=True)[1].astype(np.int64)
        labels = merged


def _rarest(units: IntArray, codes: IntArray) -> IntArray:
    """Each unit's stratum: the rarest of its rows' values, as that is the one a split can lose."""
    rarity = np.argsort(np.argsort(np.bincount(codes), kind="stable"))
    strata = np.full(int(units.max()) + 1, len(rarity), np.int64)
    np.minimum.at(strata, units, rarity[codes])
    return strata
