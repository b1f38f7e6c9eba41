"""Classes and numbers, with the shapes and dtypes of Keras's own image loaders."""

import io
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_buckets.arrays import Array, IntArray, Size, object_column, places_in_runs, starts_of
from keras_buckets.errors import InputError
from keras_buckets.fields.base import ArraySpec, BatchContext, Columns, Field, Geometry, Weights, WorkerField
from keras_buckets.fields.restoring import Outputs, Restorer, Scoring, as_matrix, first_shape
from keras_buckets.pixels.decode import ImageRef, as_image_error
from keras_buckets.plan.warp import Warp
from keras_buckets.sources import read_file
from keras_buckets.store.cache import ImageReader

_COORDINATES = re.compile(r"(.*[_ .])?c?[xy](\d+|min|max|[_ .].*)?|.*(keypoint|landmark|bbox).*|box(es)?|points|kps")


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


class Numbers(Field):
    mixable = fits_table = True
    pads_unasked = False  # The numbers may be places or sizes in the image.

    def read_table(self, columns: Columns) -> None:
        self.cells = columns.numbers(self.column, "y_col")

    def check(self, geometry: Geometry) -> None:
        names = self.column if isinstance(self.column, list | tuple) else [self.column]
        alike = [name for name in names if _COORDINATES.fullmatch(str(name).lower()) and not geometry.user_follows]
        is_moved = geometry.resizes or geometry.turns or geometry.shifts
        if self.cells[0].size > 1 and len(alike) >= min(len(names), 2) and (is_moved or geometry.transform_moves()):
            self.fault = (
                f"The columns {alike} look like places in the image. Raw labels stay as they are, while these options "
                'move the pixels. Use label_mode="keypoints" or "boxes", which follow them. If they are no such '
                "places, give the columns other names."
            )

    def restore(self, outputs: Outputs, restorer: Restorer) -> Outputs:
        shape = self.cells.shape[1:] if hasattr(self, "cells") else None
        others = {path: column for path, column in outputs.items() if first_shape(column) != shape}
        return outputs | restorer.unmatched(others)

    def columns(self, outputs: list[Array], scoring: Scoring) -> dict[str, list[Any]]:
        if isinstance(self.column, list | tuple):
            values = as_matrix(outputs, (len(self.column),), f"one number for each of {list(self.column)}")
            return {f"predicted_{name}": each.tolist() for name, each in zip(self.column, values.T, strict=True)}
        return {"predicted": [float(row.item()) if row.size == 1 else row.tolist() for row in outputs]}

    def to_average(self, outputs: list[Array], scoring: Scoring) -> tuple[Any, Scoring]:
        return [np.array(each, np.float64) for each in outputs], scoring

    def titles(self, values: Any) -> list[str]:
        return [np.array2string(row, precision=3, threshold=8) for row in values]


class InputColumn(Field):
    """`"column"`: numbers or text that the model gets beside the image."""

    def read_table(self, columns: Columns) -> None:
        self.cells = columns.numbers_or_texts(self.column, "inputs")
        self.settled = {"type": self.cells.dtype.name, "shape": self.cells.shape[1:]}

    def served(self, value: Any) -> Array:
        """A client's value in the form that training had. An older config does not say which that is."""
        try:
            array = np.array(value, object if isinstance(value, str) else None)
        except ValueError:  # Its lists differ in length.
            array = np.array(None)
        usual = "float32" if array.dtype.kind in "fb" else array.dtype.name
        kind, shape = np.dtype(self.settled.get("type", usual)), tuple(self.settled.get("shape", array.shape))
        usable = isinstance(value, str) if kind.kind == "O" else array.dtype.kind in "biuf" and np.isfinite(array).all()
        if usable and array.shape == shape and ((cast := array.astype(kind)) == array).all() | (kind.kind == "f"):
            return cast
        wanted = "text" if kind.kind == "O" else f"finite numbers of {kind} in the shape {shape}"
        raise InputError(f"The input {self.name!r} must be {wanted}, not {value!r:.200}.")


class InputArray(WorkerField, InputColumn):
    """`"array"`: the names of .npy files, such as embeddings. All have the shape and the type of the first."""

    names_files = True

    def read_table(self, columns: Columns) -> None:
        self.cells = columns.file_names(self.column, "inputs")
        first = self._load(self.cells[0], columns.row_name(0))
        self.settled = self.settled or {"type": first.dtype.name.replace("float64", "float32"), "shape": first.shape}

    def _load(self, name: str, row: object) -> Array:
        with as_image_error(f"{row}: its input {name}"):
            return self.served(np.load(io.BytesIO(read_file(name, self.storage)), allow_pickle=False))

    def identity(self) -> tuple[Any, ...]:
        return (list(map(os.path.basename, self.cells)),)

    def specs(self, canvas: Size) -> dict[str, ArraySpec]:
        return {"values": ArraySpec(tuple(self.settled["shape"]), self.settled["type"])}

    def read(self, cell: Any, ref: ImageRef, reader: ImageReader) -> Any:
        return self._load(cell, ref) if isinstance(cell, str) else cell

    def write(self, value: Any, warp: Warp, out: Mapping[str, Array]) -> None:
        out["values"][...] = value

    def finish(self, values: Any, batch: BatchContext) -> tuple[Any, Weights | None]:
        return values["values"], None
