"""Predictions in a folder. Each part is an `.npz` file of some batches, which appears only once it is whole."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_buckets import files
from keras_buckets.arrays import Array, IntArray, object_column
from keras_buckets.errors import InputError
from keras_buckets.feed.predict import Predicted, Predictor
from keras_buckets.feed.ranks import Engine
from keras_buckets.fields.restoring import Outputs
from keras_buckets.nested import leaves, to_numpy
from keras_buckets.progress import progress_bar
from keras_buckets.sources import exists, storage_for
from keras_buckets.state import fingerprint

_PARTS, _MOST_BATCHES = 64, 32
_SAMPLED = 4096


class PredictionParts:
    """Writes this rank's share of the parts that the `folder` lacks, and reads them all."""

    def __init__(self, predictor: Predictor, folder: str, engine: Engine) -> None:
        self._predictor, self.folder, batches = predictor, folder, len(predictor.view)
        self._options = predictor.loader.options.table.storage_options
        self._storage, length = storage_for(folder, self._options), min(-(-batches // _PARTS), _MOST_BATCHES)
        starts = range(0, batches, length)
        self._names = [files.join(folder, f"part-{number:06}.npz") for number in range(len(starts))]
        # The first two batches differ in both sides if any do, so every part reads the outputs in the same way.
        known = {index: predictor.outputs(index) for index in range(min(batches, 2))}
        self._first = predictor.predicted(list(known), known)
        self._claim()
        own = list(zip(self._names, starts, strict=True))[engine.ranks.rank :: engine.ranks.world_size]
        with progress_bar(len(own), "Writing", unit="part") as bar:
            for name, start in own:
                if not exists(name, self._options):
                    rows, columns, *_ = predictor.predicted(range(batches)[start : start + length], known)
                    self._write(name, {"rows": np.array(rows), **_as_arrays(rows, columns)})
                bar.update()
        engine.wait_for_all()

    def _write(self, name: str, arrays: dict[str, Any]) -> None:
        if any(array.dtype.hasobject for array in arrays.values()):
            raise InputError("out= stores numbers and text, but the model gave other objects. Let it give arrays.")
        np.savez(data := io.BytesIO(), **arrays)
        self._storage.write(name, data.getvalue())

    def _read(self, name: str) -> dict[str, Array]:
        try:
            return dict(np.load(io.BytesIO(self._storage.read(name))))
        except FileNotFoundError:
            raise InputError(f"{name} is not written yet. Predict again when all ranks have ended.") from None
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{name} cannot be read: {files.reason(error)}. Remove it, and predict again.") from error

    def _claim(self) -> None:
        """A model is told by its weights, and by its first outputs, which also show the user's own functions."""
        predictor, name = self._predictor, files.join(self.folder, "about.npz")
        values = [each.ravel() for column in self._first.columns.values() for each in column if each is not None]
        numbers = np.concatenate([[0.0], *(each for each in values if each.dtype.kind in "biuf")])
        sample, weights = np.nan_to_num(numbers[:: len(numbers) // _SAMPLED + 1]), _digest(predictor.model)
        table = fingerprint(predictor.loader.fingerprint(), predictor.original_size)
        if not exists(name, self._options):
            if any(exists(part, self._options) for part in self._names) and not exists(name, self._options):
                raise InputError(f"{self.folder} holds parts, but no about.npz. Remove it, or name another.")
            self._write(name, {"table": np.array(table), "weights": np.array(weights), "sample": sample})
        about, margin = (
            self._read(name),
            np.abs(sample).max() * (0.05 if weights else 1e-4),
        )  # Hardware rounds differently.
        same_outputs = sample.shape == about["sample"].shape and np.allclose(sample, about["sample"], 0, margin)
        if about["table"] != table or about["weights"] != weights or not same_outputs:
            other = "table, or other options" if about["table"] != table else "model"
            raise InputError(f"{self.folder} holds the predictions of another {other}. Remove it, or name another.")

    @property
    def complete(self) -> bool:
        """Whether all ranks have written their parts."""
        return all(exists(name, self._options) for name in self._names)

    def _parts(self) -> Iterator[Predicted]:
        for arrays in map(self._read, self._names):
            rows, columns = arrays["rows"].tolist(), Outputs()
            for path in self._first.columns:
                key = _key(path)
                columns[path] = list(arrays[key]) if key in arrays else [arrays.get(f"{key}/{row}") for row in rows]
            yield self._first._replace(rows=rows, columns=columns)

    def __iter__(self) -> Iterator[tuple[IntArray, Any]]:
        """For each part, the positions of its rows in the table, and their predictions."""
        return ((np.array(part.rows), self._predictor.result(part)) for part in self._parts())

    def read(self) -> Any:
        """All predictions, as `predict` gives them without `out`."""
        columns = {path: np.full(len(self._predictor.loader.table), None) for path in self._first.columns}
        for part in self._parts():
            for path, column in part.columns.items():
                columns[path][part.rows] = object_column(column)
        return self._predictor.result(self._first._replace(columns={path: list(x) for path, x in columns.items()}))


def _key(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, ("predictions", *path)))


def _as_arrays(rows: list[int], columns: Outputs) -> dict[str, Array]:
    """An output is one array if its shapes agree, and otherwise an array for each row that was not skipped."""
    arrays: dict[str, Array] = {}
    for path, column in columns.items():
        own = {f"{_key(path)}/{row}": value for row, value in zip(rows, column, strict=True) if value is not None}
        stacks = len(own) == len(rows) and len({value.shape for value in column}) == 1
        arrays |= {_key(path): np.array(column)} if stacks else own
    return arrays


def _digest(model: Any) -> str:
    """Of the weights of a Keras model or a PyTorch module. It is empty for a function."""
    if not hasattr(model, "get_weights") and not hasattr(model, "state_dict"):
        return ""
    weights = model.get_weights() if hasattr(model, "get_weights") else leaves(model.state_dict())
    return fingerprint(*(fingerprint(to_numpy(each)) for each in weights if hasattr(each, "shape")))
