"""A model's outputs, back in the table's order."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_buckets.errors import InputError, counted
from keras_buckets.feed.arrange import arrange
from keras_buckets.fields.restoring import Outputs, Restorer, first_shape
from keras_buckets.load.loader import Loader
from keras_buckets.load.patch_layout import by_image
from keras_buckets.load.pipelines import is_random
from keras_buckets.nested import by_path, leaves, mapped, to_numpy
from keras_buckets.options import Options, PlanOptions
from keras_buckets.plan.base import Slots
from keras_buckets.plan.placement import Warps
from keras_buckets.progress import progress_bar


def needs_full_batches(model: Any) -> bool:
    """Whether this is a Keras model whose input fixes the batch size."""
    inputs = getattr(model, "inputs", None) if hasattr(model, "predict_on_batch") else None
    return any(each.shape[0] is not None for each in leaves(inputs or []))


def needs_the_crop(model: Any, options: Options) -> bool:
    """Whether this is a Keras model whose input fixes the size of the images at that of `crop`."""
    inputs = getattr(model, "inputs", None) if hasattr(model, "predict_on_batch") else None
    sides = slice(2, 4) if options.batch.channels_first else slice(1, 3)
    is_fixed = any(tuple(each.shape[sides]) == options.plan.crop for each in leaves(inputs or []))
    return is_fixed and options.sample.output_size is None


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
    """The outputs for some `rows` of the table, in its order."""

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
            way_out = (
                "Predict with like(table, transform=None, batch_transform=None), and size with max_side or shapes."
            )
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
                    raise InputError(
                        f"The model gave the outputs {[*columns]} for one image, and {[*own]} for another."
                    )
                for path, value in own.items() if row >= 0 else ():
                    warps[places[row]], columns[path][places[row]] = both.both(), value
        restorer = Restorer(warps, loader.options, original_size=self.original_size)
        columns = {
            path: each[: len(own_rows)] for path, each in _restored(columns, loader, self.model, restorer).items()
        }
        return Predicted(own_rows, columns, template, listed)

    def result(self, predicted: Predicted) -> Any:
        """The predictions as the user gets them."""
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
