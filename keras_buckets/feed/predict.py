"""A model's outputs, back in the table's order: in memory, or as parts in a folder."""

import functools
import io
import itertools
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_buckets import files
from keras_buckets.arrays import Array, IntArray, by_path, leaves, mapped, object_column, to_numpy
from keras_buckets.errors import InputError, counted
from keras_buckets.feed.arrange import arrange
from keras_buckets.feed.ranks import Engine
from keras_buckets.fields.restoring import Outputs, Restorer, first_shape
from keras_buckets.load.loader import Loader
from keras_buckets.load.sample import by_image
from keras_buckets.load.transforms import is_random
from keras_buckets.options import Options, PlanOptions
from keras_buckets.plan.base import Slots
from keras_buckets.plan.placement import Warps
from keras_buckets.progress import progress_bar
from keras_buckets.sources import exists, storage_for
from keras_buckets.state import fingerprint

_PARTS, _MOST_BATCHES = 64, 32
_SAMPLED = 4096


def fixed_inputs(model: Any, options: Options) -> dict[str, bool]:
    """Whether this is a Keras model whose input needs `full` batches, and whether it has the size of the `crop`."""
    inputs = leaves((getattr(model, "inputs", None) if hasattr(model, "predict_on_batch") else None) or [])
    sides = slice(2, 4) if options.batch.channels_first else slice(1, 3)
    crop = options.sample.output_size is None and any(tuple(each.shape[sides]) == options.plan.crop for each in inputs)
    return {"full": any(each.shape[0] is not None for each in inputs), "crop": crop}


def refuse_chance(loader: Loader) -> None:
    """Refuse a loader whose transforms would make the predictions random."""

    def batches(name: str, function: Any) -> Iterator[Any]:
        options = loader.options.override(**{"map_batch": None, name: function})
        return (arrange(batch, options).x for batch in loader.batch_trials(options))

    for name, function in loader.options.transforms().items():
        trials = loader.sample_trials if name == "transform" else functools.partial(batches, name)
        if is_random(function, trials, gets_info=name == "map_batch"):
            way_out = f"Predict with like(table, {name}=...), and give only steps such as normalising, or {name}=None."
            raise InputError(f"The {name} is random, so the predictions would be too. {way_out}")


def output_names(keys: Sequence[Any], fields: Collection[str], model: Any) -> dict[Any, str]:
    """For each key or position of a model's several outputs, the name of the field that it belongs to, if any does."""
    if list(keys) != list(range(len(fields))):
        return {key: key for key in keys if key in fields}
    own = getattr(model, "output_names", None)
    return dict(enumerate(own if own and set(own) == set(fields) else fields))


class Predicted(NamedTuple):
    rows: list[int]
    columns: Outputs
    template: Any  # The nesting of the model's outputs.
    listed: bool  # Whether the model gave a list with such a nesting for each image.


class Detections:
    """A result with boxes, which remembers the classes and units that `to_coco` needs."""

    class_names: list[Any] | None
    box_format: str | None  # It is `None` unless the boxes are in the pixels of the files.


class ListedDetections(list[Any], Detections): ...


class KeyedDetections(dict[Any, Any], Detections): ...


@dataclass
class Predictor:
    """Calls `run(x)` on the batches of a `view`, which gives each row once. Sorts the results, and restores them."""

    view: Any
    loader: Loader
    run: Callable[[Any], Any]
    model: Any
    original_size: bool

    def __post_init__(self) -> None:
        if self.original_size and (self.loader.options.sample.output_size or self.loader.transform_moves()):
            way_out = "Predict with like(table, transform=None, batch_transform=None), and size by max_side or shapes."
            raise InputError(f"original_size cannot undo a transform that moves pixels or changes sizes. {way_out}")

    def outputs(self, index: int) -> tuple[Any, list[int], list[Warps], Slots | None]:
        """What the model gives for a batch, and the rows, warps and slots of its images."""
        batch, slots = self.view[index], self.loader.plan.step(0, index).slots
        outputs, rows = self.run(batch[0] if isinstance(batch, tuple) else batch), self.view.rows(index)
        rows = (rows if slots is None else rows[slots.token_rows, slots.slots]).tolist()
        warps = self.loader.warps(0, index)
        if len(rows) < len(warps):  # A batch format has no skipped rows.
            warps = list(itertools.compress(warps, self.loader.rows(0, index) >= 0))
        return mapped(lambda each: np.array(to_numpy(each)), outputs), rows, warps, slots  # They may be views.

    def predicted(self, indices: Sequence[int], known: Mapping[int, Any] | None = None) -> Predicted:
        """The rows of these batches. The `known` results of `outputs` help to tell what lies on the pixels."""
        loader, results, is_keras = self.loader, dict(known or {}), hasattr(self.model, "predict_on_batch")
        with progress_bar(len(indices), "Predicting", unit="batch") as bar:
            for index in indices:
                results[index] = results.get(index) or self.outputs(index)
                bar.update()
        steps = (loader.plan.step(0, index) for index in indices)
        own_rows = sorted(row for step in steps for row in step.rows[: step.real].tolist())
        others = {row for _, rows, *_ in (known or {}).values() for row in rows}.difference(own_rows, [-1])
        places = {row: place for place, row in enumerate([*own_rows, *others])}
        listed = not is_keras and _lists_images([(outputs, len(rows)) for outputs, rows, *_ in results.values()])
        template = results[0][0][0] if listed else results[0][0]
        columns: Outputs = {path: [None] * len(places) for path in by_path(template)}
        warps: list[Any] = [None] * len(places)
        while results:
            (outputs, rows, placed, slots), plan = results.popitem()[1], loader.plan.options
            each = map(by_path, outputs) if listed else _by_image(by_path(outputs), len(rows), slots, plan, is_keras)
            for row, own, both in zip(rows, each, placed, strict=False):
                if own.keys() != columns.keys():
                    raise InputError(f"The model gave the outputs {[*columns]} for one image, then {[*own]}.")
                for path, value in own.items() if row >= 0 else ():
                    warps[places[row]], columns[path][places[row]] = both.both(), value
        restorer = Restorer(warps, loader.options, original_size=self.original_size)
        columns = _restored(columns, loader, self.model, restorer)
        return Predicted(own_rows, {path: each[: len(own_rows)] for path, each in columns.items()}, template, listed)

    def result(self, predicted: Predicted) -> Any:
        _, columns, template, listed = predicted
        if listed and () not in columns:
            rows = zip(*columns.values(), strict=True)
            result: Any = [None if row[0] is None else _filled(template, iter(row)) for row in rows]
        else:
            result = _filled(template, map(_stacked, columns.values()))
        if ("boxes",) in columns:
            result, fields = (ListedDetections if listed else KeyedDetections)(result), self.loader.fields
            result.class_names = None if isinstance(fields.class_names, dict) else fields.class_names
            result.box_format = self.loader.options.fields.bounding_box_format if self.original_size else None
        return result


def _lists_images(batches: list[tuple[Any, int]]) -> bool:
    """Whether a model gives a list with an entry for each image, as detectors do, and not a list of whole outputs."""
    if not all(isinstance(outputs, list) and len(outputs) == rows for outputs, rows in batches):
        return False
    return any(getattr(each, "shape", ())[:1] != (rows,) for outputs, rows in batches for each in outputs)


def _by_image(outputs: Any, images: int, slots: Slots | None, options: PlanOptions, is_keras: bool) -> Iterator[Any]:
    parts: dict[Any, Any] = dict(outputs)
    for path, output in outputs.items():
        if slots is not None:
            parts[path] = by_image(output, slots, options.patch_size or 1, options.tokens_per_row or 1)
        # Under a strategy, Keras gives a batch's outputs once for each replica.
        elif output.ndim == 0 or not len(output) or (len(output) % images if is_keras else len(output) != images):
            raise InputError(f"The model gave an output of shape {output.shape} for {counted(images, 'image')}.")
    return ({path: part[number] for path, part in parts.items()} for number in range(images))


def _restored(columns: Outputs, loader: Loader, model: Any, restorer: Restorer) -> Outputs:
    fields = loader.fields.outputs
    names = output_names(list(dict.fromkeys(path[0] for path in columns if path)), fields, model)
    only = next(iter(fields)) if len(fields) == 1 and not (loader.options.fields.several and names) else None
    owners = {path: only or names.get(path[0] if path else None) for path in columns}
    for name in set(owners.values()):
        own = {path: column for path, column in columns.items() if owners[path] == name}
        columns = columns | (restorer.unmatched(own) if name is None else fields[name].restore(own, restorer))
    if restorer.original_size and not restorer.changed:  # Then the user means one that has no channels.
        columns = restorer.unmatched(columns, channels=False)
    if restorer.original_size and not restorer.changed:
        problem = 'original_size=True needs an output on the pixels at a whole scale, or "boxes" or "keypoints".'
        raise InputError(f"{problem} An image gave shapes such as {list(map(first_shape, columns.values()))}.")
    return columns


def _filled(template: Any, values: Iterator[Any]) -> Any:
    return mapped(lambda _: next(values), template)


def _stacked(column: list[Any]) -> Any:
    """An array if the shapes agree. A skipped row is NaN in an array, and `None` in a list."""
    shapes = {value.shape for value in column if value is not None}
    if len(shapes) != 1:
        return column
    missing = np.full(shapes.pop(), np.nan, np.float32)
    return np.array([missing if value is None else value for value in column])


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
        if engine.gather is not None:  # So every rank waits for all parts.
            engine.gather(np.zeros(1, np.int32))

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
        about, margin = self._read(name), np.abs(sample).max() * (0.05 if weights else 1e-4)  # For other hardware.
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
    if not hasattr(model, "get_weights") and not hasattr(model, "state_dict"):
        return ""
    weights = model.get_weights() if hasattr(model, "get_weights") else leaves(model.state_dict())
    return fingerprint(*(fingerprint(to_numpy(each)) for each in weights if hasattr(each, "shape")))
