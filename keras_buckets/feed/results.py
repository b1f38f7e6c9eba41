"""A model's outputs as columns of the table."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import Array, IntArray, first_true, object_column
from keras_buckets.errors import InputError
from keras_buckets.feed import logits
from keras_buckets.feed.parts import PredictionParts
from keras_buckets.feed.predict import output_names
from keras_buckets.fields.base import FieldSpec
from keras_buckets.fields.classes import ClassNumbers
from keras_buckets.fields.collection import SINGLE
from keras_buckets.fields.restoring import Scoring
from keras_buckets.index.columns import RESERVED
from keras_buckets.load.loader import Loader
from keras_buckets.tables.columns import find_column, require_column


def predicted_table(
    loader: Loader, predict: Callable[[Any], Any], model: Any, scoring: Scoring, per: Any
) -> pd.DataFrame:
    """See `BaseLoader.predict_table`."""
    table, options, fields = loader.table, loader.options, loader.fields.outputs
    if not fields and isinstance(options.fields.class_names, Sequence):
        fields = {SINGLE: ClassNumbers(FieldSpec(SINGLE, "int", None, options.fields.class_names), options)}
    if fields and not any(field.fits_table for field in fields.values()):
        raise InputError(f"Predictions for label_mode={options.fields.label_mode!r} do not fit a table. Use predict.")
    if not fields or any(one.fits_table and one.class_names is None and one.pads_unasked for one in fields.values()):
        raise InputError('predict_table needs classes, or label_mode="raw". Pass class_names, or use predict.')
    _refuse_taken(table, ("predicted", "confidence"))
    groups, result = (np.arange(len(table)), table.copy()) if per is None else _documents(table, per)
    with logits.watching(model) as kinds:
        predictions = predict(model)
    columns: dict[str, Array] = collections.defaultdict(lambda: np.full(len(result), None))
    sums: dict[str, dict[int, Any]] = collections.defaultdict(dict)

    def add(name: str, places: Any, values: list[Any], own: Scoring) -> None:
        for heading, cells in fields[name].columns(values, own).items():
            first, _, rest = heading.partition("_")
            heading = "_".join(filter(None, (first, str(name) if options.fields.several else "", rest)))
            columns[heading][places] = object_column(cells)

    scorings, counts = dict[str, Scoring](), collections.Counter[tuple[str, int]]()
    for rows, part in (
        predictions if isinstance(predictions, PredictionParts) else [(np.arange(len(table)), predictions)]
    ):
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
        result[heading] = (
            series.astype(np.float64) if numeric else series.infer_objects() if len(cells) == len(column) else series
        )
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
