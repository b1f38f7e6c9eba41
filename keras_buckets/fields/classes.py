"""Classes, with the shapes and dtypes of Keras's own image loaders."""

from typing import Any

import numpy as np

from keras_buckets.arrays import Array, IntArray, object_column, places_in_runs, starts_of
from keras_buckets.errors import InputError
from keras_buckets.fields.base import Columns, Field
from keras_buckets.fields.restoring import Scoring, as_matrix


def _ranked(scores: Array, chances: Array, names: list[Any], count: int) -> tuple[Array, Array]:
    order = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    return object_column(names)[order], np.take_along_axis(chances, order, axis=1)


class _Scored(Field):
    fits_table = one_for_each_image = True
    class_names: list[Any]

    def to_average(self, outputs: list[Array], scoring: Scoring) -> tuple[Any, Scoring]:
        scores = as_matrix(outputs, (len(self.class_names), 1), "one score for each class")
        if not scoring.from_logits:
            return scores, scoring
        exclusive = scores.shape[1] > 1 and not isinstance(self, MultiHot)
        return scoring.chances(scores, exclusive=exclusive), scoring._replace(from_logits=False)


class ClassNumbers(_Scored):
    holds_class_numbers = True

    def read_table(self, columns: Columns) -> None:
        numbers, self.class_names = columns.classes(self.column, self.class_names)
        self.classes = self.cells = numbers.astype(np.int32)

    def columns(self, outputs: list[Array], scoring: Scoring) -> dict[str, list[Any]]:
        count = len(self.class_names)
        scores = as_matrix(outputs, (2, 1) if count == 2 else (count,), f"one score for each of the {count} classes")
        chances = scoring.chances(scores, exclusive=scores.shape[1] == count, needed=scores.shape[1] < count)
        if scores.shape[1] < count:
            scores = chances = np.concatenate([1 - chances, chances], axis=1)
        best, chances = _ranked(scores, chances, self.class_names, scoring.top_k)
        ranks, both = range(best.shape[1]), {"predicted": best, "confidence": chances}
        return {name + f"_{rank + 1}" * (rank > 0): both[name][:, rank].tolist() for rank in ranks for name in both}

    def titles(self, values: Any) -> list[str]:
        if values.ndim == 2:
            values = values.argmax(axis=1) if values.shape[1] > 1 else np.rint(values[:, 0])
        return [str(self.class_names[number]) for number in values.astype(np.int64)]


class OneHot(ClassNumbers):
    holds_class_numbers, mixable = False, True

    def take(self, rows: IntArray) -> Any:
        return np.asarray(self.cells[rows][:, None] == np.arange(len(self.class_names)), np.float32)


class Binary(OneHot):
    def read_table(self, columns: Columns) -> None:
        super().read_table(columns)
        if len(self.class_names) != 2:
            way_out = "If this table lacks one, give both as class_names."
            raise InputError(f'label_mode="binary" needs two classes, but there are {self.class_names}. {way_out}')

    def take(self, rows: IntArray) -> Any:
        return self.cells[rows].astype(np.float32)[:, None]


class MultiHot(_Scored):
    """`"multi"`: any number of classes for each row. Its cells hold those of all rows end to end."""

    verbatim = mixable = True
    own_options = ("label_separator",)

    def read_table(self, columns: Columns) -> None:
        separator, given = self.options.label_separator, self.class_names
        if (vectors := columns.vectors(self.column)) is None:
            self.cells, self._counts, self.class_names = columns.class_lists(self.column, given, separator)
        elif given is None or len(given) == vectors.shape[1]:
            self.cells, self._counts = vectors.nonzero()[1], vectors.sum(axis=1)
            self.class_names = given or list(range(vectors.shape[1]))
        else:
            raise InputError(f"{self.column!r} has vectors of {vectors.shape[1]} places, but class_names {len(given)}.")
        if not self.class_names:
            raise InputError(f"The column {self.column!r} holds no class at all. To predict, pass label_mode=None.")
        self._starts = starts_of(self._counts)

    def take(self, rows: IntArray) -> Any:
        y, counts = np.zeros((len(rows), len(self.class_names)), np.float32), self._counts[rows]
        numbers = self.cells[np.repeat(self._starts[rows], counts) + places_in_runs(counts)]
        y[np.repeat(np.arange(len(rows)), counts), numbers] = 1
        return y

    def identity(self) -> tuple[Any, ...]:
        return self.cells, self._counts

    def columns(self, outputs: list[Array], scoring: Scoring) -> dict[str, list[Any]]:
        """The classes whose probability is at least a half, best first. With `top_k` above 1, that many."""
        count, top_k = len(self.class_names), scoring.top_k
        scores = as_matrix(outputs, (count,), f"one score for each of the {count} classes")
        chances = scoring.chances(scores, exclusive=False, needed=top_k == 1)
        best, chances = _ranked(scores, chances, self.class_names, count if top_k == 1 else top_k)
        kept, both = (chances >= 0.5) | (top_k > 1), {"predicted": best, "confidence": chances}
        return {name: [row[keep].tolist() for row, keep in zip(both[name], kept, strict=True)] for name in both}

    def titles(self, values: Any) -> list[str]:
        return [", ".join(str(self.class_names[number]) for number in np.flatnonzero(row >= 0.05)) for row in values]
