"""A model's outputs as columns of the table."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from keras_buckets.checks import whole_number
from keras_buckets.errors import InputError
from keras_buckets.feed.logits import Kinds
from keras_buckets.fields.text import decode
from keras_buckets.tables.lists import object_column

# New columns by name, each with a value for every row that has a prediction.
_Columns = dict[str, list[Any]]


class Output(NamedTuple):
    """One output, as the options describe it."""

    column: Any
    mode: str | None
    class_names: Sequence[Any] | None
    from_logits: bool | None = None


class Request(NamedTuple):
    """The arguments of `predict_table`, what the model says of its outputs once it has run, and their names."""

    top_k: int
    from_logits: bool | None
    kinds: Kinds
    output_names: Sequence[str] | None


def as_table(
    table: pd.DataFrame, outputs: Mapping[Any, Output], predict_all: Callable[[], Any], request: Request
) -> pd.DataFrame:
    """See `Face.predict_table`."""
    top_k = whole_number("top_k", request.top_k)
    kinds = {key: _kind_of(output) for key, output in outputs.items()}
    _refuse_taken(table, ("predicted", "confidence"))
    result = table.copy()
    for position, (key, values) in enumerate(_by_output(predict_all(), list(outputs), request.output_names).items()):
        stated = request.kinds.get(key if key in request.kinds else position)
        output = outputs[key]._replace(from_logits=stated if request.from_logits is None else request.from_logits)
        known = np.array([value is not None and not _has_nan(value) for value in values])
        rows = [value for value, is_known in zip(values, known, strict=True) if is_known]
        for name, cells in kinds[key](rows, output, top_k).items():
            first, _, rest = name.partition("_")
            name = "_".join(str(part) for part in (first, key, rest) if part not in (None, ""))
            _refuse_taken(result, [name])
            column = np.full(len(table), None, object)
            column[known] = object_column(cells)
            series = pd.Series(column, index=table.index, dtype=object)
            numeric = bool(cells) and all(isinstance(cell, float) for cell in cells)
            result[name] = series.astype(np.float64) if numeric else series.infer_objects() if known.all() else series
    return result


def _has_nan(value: Any) -> bool:
    return bool(value.dtype.kind == "f" and np.isnan(value).any())


def _refuse_taken(table: pd.DataFrame, names: Sequence[str]) -> None:
    if taken := [name for name in names if name in table.columns]:
        raise InputError(f"The table has a column {taken[0]!r} already. Rename or drop it first.")


def _kind_of(output: Output) -> Callable[[list[Any], Output, int], _Columns]:
    if output.mode in ("boxes", "keypoints", "segmentation", "image"):
        raise InputError(f"Predictions for label_mode={output.mode!r} do not fit a table. Use predict.")
    if output.class_names is not None:
        return _texts if output.mode == "text" else _several_classes if output.mode == "multi" else _one_class
    if output.mode != "raw":
        raise InputError('predict_table needs classes, or label_mode="raw". Pass class_names, or use predict.')
    return _numbers


def _by_output(predictions: Any, keys: list[Any], names: Sequence[str] | None) -> dict[Any, Any]:
    """A single output is an array, or a list with an array or `None` for each row."""
    if keys == [None]:
        if isinstance(predictions, Mapping | tuple):
            raise InputError("The model has several outputs, but y_col names one. Give y_col a dict, or use predict.")
        return {None: predictions}
    if len(keys) == 1 and not isinstance(predictions, Mapping):
        return {keys[0]: predictions}
    if isinstance(predictions, list | tuple) and len(predictions) == len(keys):
        predictions = dict(zip(names if names and set(names) == set(keys) else keys, predictions, strict=True))
    if not isinstance(predictions, Mapping) or not set(keys) <= set(predictions):
        raise InputError(f"predict_table needs the outputs {keys} from the model, as a dict or in that order.")
    return {key: predictions[key] for key in keys}


def _scores(rows: list[Any], widths: Sequence[int], what: str) -> Any:
    shapes = {row.shape for row in rows}
    if not any(shapes <= {(width,)} or (width == 1 and shapes == {()}) for width in widths):
        found = (len(rows), *shapes.pop()) if len(shapes) == 1 else "outputs of varying size"
        raise InputError(f"predict_table needs {what}, but the model gave {found}. Use predict.")
    return np.array(rows, np.float64).reshape(len(rows), rows[0].size if rows else widths[0])


def _ranked(scores: Any, chances: Any, names: Sequence[Any], top_k: int) -> tuple[Any, Any]:
    """The best classes of each row, and their chances."""
    order = np.argsort(-scores, axis=1, kind="stable")[:, :top_k]
    return object_column(list(names))[order], np.take_along_axis(chances, order, axis=1)


def _one_class(rows: list[Any], output: Output, top_k: int) -> _Columns:
    names = output.class_names or ()
    widths = (2, 1) if len(names) == 2 else (len(names),)
    scores = _scores(rows, widths, f"one score for each of the {len(names)} classes")
    if scores.shape[1] < len(names):
        second = _chances(scores, output, _sigmoid, needed=True)
        scores = chances = np.concatenate([1 - second, second], axis=1)
    else:
        chances = _chances(scores, output, _softmax)
    columns: _Columns = {}
    for rank, (best, chance) in enumerate(
        zip(*(each.T for each in _ranked(scores, chances, names, top_k)), strict=True), 1
    ):
        suffix = "" if rank == 1 else f"_{rank}"
        columns |= {f"predicted{suffix}": best.tolist(), f"confidence{suffix}": chance.tolist()}
    return columns


def _several_classes(rows: list[Any], output: Output, top_k: int) -> _Columns:
    """List the classes whose probability is at least a half, best first. With `top_k` above 1, list that many."""
    names = output.class_names or ()
    scores = _scores(rows, (len(names),), f"one score for each of the {len(names)} classes")
    chances = _chances(scores, output, _sigmoid, needed=top_k == 1)
    best, chances = _ranked(scores, chances, names, len(names) if top_k == 1 else top_k)
    chosen = (chances >= 0.5) | (top_k > 1)
    return {
        name: [row[keep].tolist() for row, keep in zip(values, chosen, strict=True)]
        for name, values in (("predicted", best), ("confidence", chances))
    }


def _numbers(rows: list[Any], output: Output, top_k: int) -> _Columns:
    if isinstance(output.column, list | tuple):
        values = _scores(rows, (len(output.column),), f"one number for each of {list(output.column)}")
        return {f"predicted_{name}": each.tolist() for name, each in zip(output.column, values.T, strict=True)}
    return {"predicted": [float(row.item()) if row.size == 1 else row.tolist() for row in rows]}


def _texts(rows: list[Any], output: Output, top_k: int) -> _Columns:
    """Decode the texts. A text's confidence is the probability of the best character at its least certain step."""
    columns: _Columns = {"predicted": decode(rows, output.class_names or ())}
    if all(row.ndim == 2 for row in rows):
        chances = (_chances(row.astype(np.float64), output, _softmax) for row in rows)
        columns["confidence"] = [float(each.max(axis=1).min(initial=1)) for each in chances]
    return columns


def _chances(scores: Any, output: Output, of_logits: Callable[[Any], Any], *, needed: bool = False) -> Any:
    """The probabilities that the scores stand for. They are NaN if that is unknown, unless they are `needed`."""
    if output.from_logits is None and needed:
        raise InputError(
            "The answer depends on whether the scores are logits or probabilities, and the model does not say. "
            "Pass from_logits=True or from_logits=False (--from-logits or --no-from-logits)."
        )
    if output.from_logits is None:
        return np.full_like(scores, np.nan)
    if not output.from_logits and ((scores < -1e-3) | (scores > 1 + 1e-3)).any():
        raise InputError(
            f"The scores should be probabilities, but range from {scores.min():.3g} to {scores.max():.3g}. "
            "If they are logits, pass from_logits=True."
        )
    return of_logits(scores) if output.from_logits else scores


def _sigmoid(scores: Any) -> Any:
    return 0.5 * (1 + np.tanh(scores / 2))


def _softmax(scores: Any) -> Any:
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)
