"""A model's outputs as columns of the table, or as the results that pycocotools scores."""

import collections
import contextlib
import itertools
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pycocotools.mask

from keras_buckets.arrays import Array, IntArray, by_path, first_true, leaves, object_column, to_numpy
from keras_buckets.box_formats import from_xyxy, to_xyxy
from keras_buckets.errors import InputError
from keras_buckets.feed.predict import PredictionParts, output_names
from keras_buckets.fields.base import FieldSpec
from keras_buckets.fields.classes import ClassNumbers
from keras_buckets.fields.collection import SINGLE
from keras_buckets.fields.columns import Columns
from keras_buckets.fields.restoring import Scoring
from keras_buckets.index.classes import class_numbers
from keras_buckets.index.columns import RESERVED, integers
from keras_buckets.load.loader import Loader
from keras_buckets.tables.cells import find_column, noted, require_column

# For each output, by its position and by any name: True for logits, False for probabilities, or None.
Kinds = dict[int | str, bool | None]

_PROBABILITIES = {"softmax", "sigmoid", "hard_sigmoid", "hardsigmoid"}
_LOGITS = {"log_softmax", "logsoftmax"}
_LINEAR = {"Dense", "EinsumDense", "Conv1D", "Conv2D", "Linear", "LazyLinear", "Conv1d", "Conv2d"}
_KEEP_VALUES = {"Activation", "Cast", "Dropout", "ExpandDims", "Flatten", "GetItem", "Identity", "Permute", "Reshape"}
_KEEP_VALUES |= {"Squeeze", "Transpose"}
_SYNONYMS = {"classes": "labels", "confidence": "scores"}


@contextlib.contextmanager
def watching(model: Any) -> Iterator[Kinds]:
    """Give the kinds of the model's outputs. For a PyTorch module they are known once it has run within this."""
    keras, torch, kinds = sys.modules.get("keras"), sys.modules.get("torch"), Kinds()
    if keras is not None and isinstance(model, keras.Model):
        yield _of_keras(model)
    elif torch is not None and isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule):
        with _hooked(model, kinds):
            yield kinds
    else:
        yield kinds


def _of_keras(model: Any) -> Kinds:
    """A last activation decides, or else the loss, or else a last layer that has no activation."""
    from keras_buckets.feed import keras_internals

    outputs, loss = keras_internals.symbolic_outputs(model), getattr(model, "loss", None)
    structure = getattr(model, "output", None) if outputs and len(outputs) > 1 else None
    names = [name for name, _ in sorted(structure.items())] if isinstance(structure, Mapping) else None
    names = names or list(getattr(model, "output_names", None) or ()) or list(loss if isinstance(loss, Mapping) else [])
    kinds = Kinds()
    for position in range(max(len(outputs), len(names), len(leaves(loss)), 1)):
        name = names[position] if position < len(names) else ""
        last = _by_last_layer(keras_internals.made_by(outputs[position])) if position < len(outputs) else None
        own = loss[position] if isinstance(loss, list | tuple) else loss
        own = loss.get(name) if isinstance(loss, Mapping) else own
        by_loss = _by_loss(own)
        kinds[position] = kinds[name] = last if last is False or by_loss is None else by_loss
    return kinds


def _by_last_layer(operations: Iterator[Any]) -> bool | None:
    for operation in operations:
        operation = operation.layer if type(operation).__name__ == "TimeDistributed" else operation
        kind = type(operation).__name__
        activation = getattr(getattr(operation, "activation", None), "__name__", "linear")
        if (stated := _by_name(kind.lower(), activation)) is not None:
            return stated
        if activation != "linear" or kind not in _KEEP_VALUES:
            return True if activation == "linear" and kind in _LINEAR else None
    return None


def _by_name(*names: str) -> bool | None:
    return False if _PROBABILITIES.intersection(names) else True if _LOGITS.intersection(names) else None


def _by_loss(loss: Any) -> bool | None:
    name = (loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)).lower()
    stated = getattr(loss, "from_logits", None)
    return bool(stated) if stated is not None else True if name == "ctc" else False if "crossentropy" in name else None


@contextlib.contextmanager
def _hooked(model: Any, kinds: Kinds) -> Iterator[None]:
    """Note the kind of each output that is the very tensor which a known layer gave, or a view of it."""
    made: list[tuple[weakref.ref[Any], int, bool]] = []

    def after_a_layer(layer: Any, inputs: Any, output: Any) -> None:
        kind = _by_name(type(layer).__name__.lower())
        base = output if output._base is None else output._base
        made.append((weakref.ref(base), base._version, kind is not False))

    def after_the_model(layer: Any, inputs: Any, outputs: Any) -> None:
        for position, (path, output) in enumerate(by_path(outputs).items()):
            base: Any = output if getattr(output, "_base", None) is None else output._base
            found = (kind for tensor, version, kind in made if id(tensor()) == id(base) and base._version == version)
            kinds[position] = kinds[next((key for key in path[::-1] if isinstance(key, str)), "")] = next(found, None)
        made.clear()

    named = ((each, type(each).__name__) for each in model.modules())
    known = (each for each, name in named if name in _LINEAR or _by_name(name.lower()) is not None)
    hooks = [each.register_forward_hook(after_a_layer) for each in known]
    hooks.append(model.register_forward_hook(after_the_model))
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def predicted_table(loader: Loader, predict: Any, model: Any, scoring: Scoring, per: str | None) -> pd.DataFrame:
    table, options, fields = loader.table, loader.options, loader.fields.outputs
    if not fields and isinstance(options.fields.class_names, Sequence):
        fields = {SINGLE: ClassNumbers(FieldSpec(SINGLE, "int", None, options.fields.class_names), options)}
    if fields and not any(field.fits_table for field in fields.values()):
        raise InputError(f"Predictions for label_mode={options.fields.label_mode!r} do not fit a table. Use predict.")
    if not fields or any(one.fits_table and one.class_names is None and one.pads_unasked for one in fields.values()):
        raise InputError('predict_table needs classes, or label_mode="raw". Pass class_names, or use predict.')
    _refuse_taken(table, ("predicted", "confidence"))
    groups, result = (np.arange(len(table)), table.copy()) if per is None else _documents(table, per)
    with watching(model) as kinds:
        found = predict(model)
    parts = found if isinstance(found, PredictionParts) else [(np.arange(len(table)), found)]
    columns: dict[str, Array] = collections.defaultdict(lambda: np.full(len(result), None))
    sums: dict[str, dict[int, Any]] = collections.defaultdict(dict)

    def add(name: str, places: Any, values: list[Any], own: Scoring) -> None:
        for heading, cells in fields[name].columns(values, own).items():
            first, _, rest = heading.partition("_")
            heading = "_".join(filter(None, (first, str(name) if options.fields.several else "", rest)))
            columns[heading][places] = object_column(cells)

    scorings, counts = dict[str, Scoring](), collections.Counter[tuple[str, int]]()
    for rows, part in parts:
        for name, (key, values) in _by_field(part, list(fields), options.fields.several, model).items():
            known = np.array([v is not None and not (v.dtype.kind == "f" and np.isnan(v).any()) for v in values])
            stated = (scoring.from_logits, kinds.get(key), key == "logits" or None)
            own = scoring._replace(from_logits=next((each for each in stated if each is not None), None))
            if fields[name].fits_table and per is None:
                add(name, rows[known], list(itertools.compress(values, known)), own)
            elif fields[name].fits_table:
                values, scorings[name] = fields[name].to_average(list(itertools.compress(values, known)), own)
                for group, value in zip(groups[rows[known]].tolist(), values, strict=True):
                    sums[name][group] = sums[name].get(group, 0.0) + value
                    counts[name, group] += 1
    for name, own in scorings.items():
        add(name, list(sums[name]), [total / counts[name, group] for group, total in sums[name].items()], own)
    _refuse_taken(result, list(columns))
    for heading, column in columns.items():
        series, cells = pd.Series(column, index=result.index, dtype=object), [x for x in column if x is not None]
        numeric = bool(cells) and all(isinstance(cell, float) for cell in cells)
        series = series.infer_objects() if len(cells) == len(column) else series
        result[heading] = series.astype(np.float64) if numeric else series
    return result


def _documents(table: pd.DataFrame, per: Any) -> tuple[IntArray, pd.DataFrame]:
    """Each row's document, and a table of those with the columns in which the rows of each agree."""
    groups = pd.factorize(table[require_column(table, per, "per")])[0]
    if (row := first_true(groups < 0)) is not None:
        raise InputError(f"row {row} has no value in {per!r}. Give each row that of its document.")
    firsts, texts = np.unique(groups, return_index=True)[1], table.map(repr).to_numpy()
    alike = (texts == texts[firsts[groups]]).all(axis=0) & ~table.columns.isin(RESERVED)
    return groups, table.iloc[firsts, alike | (table.columns == find_column(table, per))].reset_index(drop=True)


def _refuse_taken(table: pd.DataFrame, names: Sequence[str]) -> None:
    if taken := [name for name in names if name in table.columns]:
        raise InputError(f"The table has a column {taken[0]!r} already. Rename or drop it first.")


def _by_field(predictions: Any, names: list[str], several: bool, model: Any) -> dict[str, tuple[Any, Any]]:
    """For each field, the key or position of its output, and that output as an array or a list."""
    if not several and isinstance(predictions, Mapping) and "logits" in predictions:
        return {names[0]: ("logits", predictions["logits"])}
    if not several and isinstance(predictions, Mapping | tuple):
        raise InputError("The model has several outputs, but y_col names one. Give y_col a dict, or use predict.")
    if len(names) == 1 and not isinstance(predictions, Mapping):
        return {names[0]: (0, predictions)}
    keys = list(predictions) if isinstance(predictions, Mapping) else range(len(predictions))
    of_keys = {} if isinstance(predictions, np.ndarray) else output_names(keys, names, model)
    found = {name: key for key, name in of_keys.items()}
    if len(found) < len(names):
        raise InputError(f"predict_table needs the outputs {names} from the model, as a dict or in that order.")
    return {name: (found[name], predictions[found[name]]) for name in names}


def to_coco(results: Any, table: pd.DataFrame, *, category_ids: Mapping[Any, Any] | None = None) -> list[Any]:
    """Return detections with the ids of the annotation file, as a list that `COCO.loadRes` and `json.dump` take.

    Args:
        results: What `predict(model, original_size=True)` gives: a dict for each row of the table, or one dict of
            arrays. The keys are `boxes`, `labels` (or `classes`), `scores` (or `confidence`), and optionally `masks`
            and `keypoints`. If you make it yourself, boxes are `[x1, y1, x2, y2]`, and labels count the table's classes
            from 0.
        table: The index that was predicted. One that was built from a COCO file has the column `image_id`.
        category_ids: The id of each class name, if the table was not built from a COCO file.
    """
    if "image_id" not in table.columns:
        raise InputError("The table has no column 'image_id'. Build the index from the COCO file, or add that column.")
    of_labels = "box_label" if "box_label" in table.columns else "label"
    ids = dict(noted(table, of_labels, "ids") if category_ids is None else category_ids)
    names = getattr(results, "class_names", None) or Columns(table, "").class_lists(of_labels, None, "\0")[2]
    places = class_numbers(names, list(ids))
    if (box_format := getattr(results, "box_format", "xyxy")) is None:
        raise InputError("These boxes are in the pixels of their batches. Predict with original_size=True.")
    if isinstance(results, Mapping):
        results = [dict(zip(results, row, strict=True)) for row in zip(*results.values(), strict=True)]
    if len(results) != len(table):
        raise InputError(f"There are {len(results):,} results for {len(table):,} rows. Pass the predicted table.")
    sizes, found = np.column_stack([integers(table, "height"), integers(table, "width")]), []
    sizes = np.where(integers(table, "turn")[:, None] % 180, sizes[:, ::-1], sizes)
    for row, (result, image, size) in enumerate(zip(results, table["image_id"].tolist(), sizes, strict=True)):
        if result is None:  # The row was skipped.
            continue
        result = {_SYNONYMS.get(key, key): to_numpy(value) for key, value in result.items()}
        if lacking := [key for key in ("boxes", "labels", "scores") if key not in result]:
            raise InputError(f"row {row}: the result has the keys {list(result)}, and needs {lacking} too.")
        boxes = from_xyxy(to_xyxy(result["boxes"].reshape(-1, 4).astype(float), box_format, size), "xywh", size)
        for at in np.flatnonzero(result["labels"] >= 0).tolist():
            if (label := int(result["labels"][at])) >= len(names) or (place := places[label]) is None:
                raise InputError(f"row {row}: no category id is known for class {label} of {names}. Pass category_ids.")
            entry = {"image_id": image, "category_id": list(ids.values())[place], "bbox": boxes[at].tolist()}
            found.append(entry | {"score": float(result["scores"][at])} | _further(result, at, tuple(size), row))
    return found


def _further(result: dict[str, Array], at: int, size: tuple[int, ...], row: int) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    if "keypoints" in result:
        points = result["keypoints"][at]
        entry["keypoints"] = np.column_stack([points[:, :2], np.ones(len(points))]).ravel().tolist()
    if "masks" in result:
        if (mask := result["masks"][at]).shape[-2:] != size:
            raise InputError(f'row {row}: a mask is {mask.shape}, not {size}. Predict with label_mode="instances".')
        lengths = pycocotools.mask.encode(np.asfortranarray(mask.reshape(size) > 0.5, np.uint8))
        entry["segmentation"] = {"size": list(map(int, size)), "counts": lengths["counts"].decode()}
    return entry
