"""A model's outputs as columns of the table."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_buckets.arrays import object_column
from keras_buckets.errors import InputError
from keras_buckets.feed import logits
from keras_buckets.feed.predict import output_names
from keras_buckets.fields.base import FieldSpec
from keras_buckets.fields.classes import ClassNumbers
from keras_buckets.fields.collection import SINGLE
from keras_buckets.fields.restoring import Scoring
from keras_buckets.load.loader import Loader


def predicted_table(loader: Loader, predict: Callable[[Any], Any], model: Any, scoring: Scoring) -> pd.DataFrame:
    """See `BaseLoader.predict_table`."""
    table, options, fields = loader.table, loader.options, loader.fields.outputs
    if not fields and isinstance(options.fields.class_names, Sequence):
        fields = {SINGLE: ClassNumbers(FieldSpec(SINGLE, "int", None, options.fields.class_names), options)}
    if fields and not any(field.fits_table for field in fields.values()):
        raise InputError(f"Predictions for label_mode={options.fields.label_mode!r} do not fit a table. Use predict.")
    if not fields or any(one.fits_table and one.class_names is None and one.pads_unasked for one in fields.values()):
        raise InputError('predict_table needs classes, or label_mode="raw". Pass class_names, or use predict.')
    _refuse_taken(table, ("predicted", "confidence"))
    with logits.watching(model) as kinds:
        predictions, result = predict(model), table.copy()
    for name, (key, values) in _by_field(predictions, list(fields), options.fields.several, model).items():
        if not fields[name].fits_table:
            continue
        own = scoring if scoring.from_logits is not None else scoring._replace(from_logits=kinds.get(key))
        known = np.array([v is not None and not (v.dtype.kind == "f" and np.isnan(v).any()) for v in values])
        for heading, cells in fields[name].columns(list(itertools.compress(values, known)), own).items():
            first, _, rest = heading.partition("_")
            heading = "_".join(filter(None, (first, str(name) if options.fields.several else "", rest)))
            _refuse_taken(result, [heading])
            column = np.full(len(table), None, object)
            column[known] = object_column(cells)
            series = pd.Series(column, index=table.index, dtype=object)
            numeric = bool(cells) and all(isinstance(cell, float) for cell in cells)
            series = series.infer_objects() if known.all() else series
            result[heading] = series.astype(np.float64) if numeric else series
    return result


def _refuse_taken(table: pd.DataFrame, names: Sequence[str]) -> None:
    if taken := [name for name in names if name in table.columns]:
        raise InputError(f"The table has a column {taken[0]!r} already. Rename or drop it first.")


def _by_field(predictions: Any, names: list[str], several: bool, model: Any) -> dict[str, tuple[Any, Any]]:
    """For each field, the key or position of its output, and that output as an array or a list."""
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
