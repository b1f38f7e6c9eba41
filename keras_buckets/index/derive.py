"""Indexes made from an index: turned copies, and splits."""

from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.checks import finite_number, whole_number
from keras_buckets.errors import InputError
from keras_buckets.index import columns
from keras_buckets.index.classes import encode
from keras_buckets.index.measure import is_index
from keras_buckets.index.numbering import IntArray, first_true, stable_order

ANGLES = (0, 90, 180, 270)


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
            raise InputError(
                f"add_rotations takes upright pages, but row {row} has {column} {table[column].iloc[row]}. "
                f"Keep the rows where it is 0, or rename the column if it means something else."
            )
    result = table.take(np.repeat(np.arange(len(table)), len(ANGLES))).reset_index(drop=True)
    turns = np.tile(ANGLES, len(table))
    heights, widths = columns.integers(result, "height"), columns.integers(result, "width")
    sideways = turns % 180 != 0
    result["width"], result["height"] = (
        np.where(sideways, heights, widths),
        np.where(sideways, widths, heights),
    )
    result["rotation"] = result["turn"] = turns
    return columns.assign_batches(result, batch_size=batch_size)


def split_index(
    table: pd.DataFrame,
    *,
    test_size: float = 0.2,
    stratify: str | None = None,
    group: str | None = None,
    seed: int = 0,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Split an index into `(train, test)`. All rows of one file stay on the same side.

    Both parts keep the table's order, and get a new `batch_idx`.

    Args:
        table: The index.
        test_size: The share of the rows for the test side. It is met as closely as whole files and groups allow.
        stratify: A column whose values get the same share on both sides.
        group: A column whose equal values stay on one side, such as a customer or a form template.
        seed: The same seed gives the same split.
    """
    batch_size = columns.stored_batch_size(table)
    if not 0 < finite_number("test_size", test_size) < 1:
        raise InputError(f"test_size must be a share between 0 and 1, not {test_size!r}.")
    units = columns.image_ids(table, columns.require_column(table, "filename", "x_col"))
    if group is not None:
        units = _merge(units, _codes(table, group, "group"))
    sizes = np.bincount(units)
    if len(sizes) < 2:
        raise InputError(f"A split needs at least two {'groups' if group else 'files'}; the table has {len(sizes)}.")
    strata = np.zeros(len(sizes), np.int64)
    if stratify is not None:
        strata = _rarest(units, _codes(table, stratify, "stratify"))

    # Walk the shuffled units of each stratum, taking one whenever that brings the test side nearer its share.
    shuffled = np.random.default_rng(whole_number("seed", seed, minimum=0)).permutation(len(sizes))
    order = shuffled[stable_order(strata[shuffled])]
    due = np.cumsum(np.bincount(strata, weights=sizes)) * test_size
    chosen = np.zeros(len(sizes), bool)
    taken = 0
    for unit, size, goal in zip(order.tolist(), sizes[order].tolist(), due[strata[order]].tolist(), strict=True):
        if taken + size / 2 < goal:
            chosen[unit], taken = True, taken + size
    if chosen.all() or not chosen.any():
        chosen[order[np.argmin(sizes[order])]] ^= True
    train, test = (
        columns.assign_batches(table[side].reset_index(drop=True), batch_size=batch_size)
        for side in (~chosen[units], chosen[units])
    )
    return train, test


def _codes(table: pd.DataFrame, name: Any, argument: str) -> IntArray:
    return encode(table, columns.require_column(table, name, argument), None)[0]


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
