"""Any number of classes for each row."""

from typing import Any

import numpy as np

from keras_buckets.arrays import IntArray, places_in_runs, starts_of
from keras_buckets.errors import InputError, warn
from keras_buckets.fields.base import Field, Given
from keras_buckets.fields.classes import combination_in


class MultiHot(Field):
    """`label_mode="multi"`."""

    verbatim = mixable = True
    class_names: list[Any]

    def __init__(self, given: Given) -> None:
        separator = given.options.label_separator
        self._numbers, self._counts, self.class_names = given.columns.class_lists(
            given.column, given.class_names, separator
        )
        if not self.class_names:
            raise InputError(f"The column {given.column!r} holds no class at all. To predict, pass label_mode=None.")
        self._starts = starts_of(self._counts)
        unsplit = separator is None and given.class_names is None and self._counts.max() < 2
        if unsplit and (found := combination_in(self.class_names)):
            warn(f"The class {found[0]!r} looks like several. To split it, pass label_separator={found[1]!r}.")

    def take(self, rows: IntArray) -> Any:
        y, counts = np.zeros((len(rows), len(self.class_names)), np.float32), self._counts[rows]
        numbers = self._numbers[np.repeat(self._starts[rows], counts) + places_in_runs(counts)]
        y[np.repeat(np.arange(len(rows)), counts), numbers] = 1
        return y

    def identity(self) -> tuple[Any, ...]:
        return self._numbers, self._counts
