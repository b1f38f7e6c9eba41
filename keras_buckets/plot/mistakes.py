"""A model's worst mistakes."""

import difflib
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from keras_buckets.errors import InputError, whole_number
from keras_buckets.fields.base import FieldSpec
from keras_buckets.fields.classes import MultiHot
from keras_buckets.fields.columns import Columns
from keras_buckets.index.classes import class_key, label_column
from keras_buckets.load.items.images import ImageDataset
from keras_buckets.options import Options
from keras_buckets.plot.grids import SHOWN_SIDE, grid, new_figure
from keras_buckets.tables.cells import as_list, is_empty
from keras_buckets.tables.columns import find_column, require_column

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def errors(
    source: Any,
    model: Any = None,
    *,
    y_col: str | None = None,
    count: int = 12,
    columns: int = 4,
    from_logits: bool | None = None,
) -> "Figure":
    """Draw a model's worst mistakes, with the worst first.

    Those are the wrong classes that it was surest of, the numbers that are furthest off, or the texts and lists that
    differ most.

    Args:
        source: A sequence or `BucketLoader` with labels, or the table that its `predict_table` gave.
        model: For a sequence or loader, the model to judge.
        y_col: The column of true labels. With several outputs, it chooses the one to judge. By default it is the
            sequence's own.
        count: The most images to show.
        columns: The number of images side by side.
        from_logits: Whether the model's scores are logits, as in `predict_table`.
    """
    whole_number("count", count)
    options: dict[str, Any] = {}
    table, storage = source, None
    if not isinstance(source, pd.DataFrame):
        if model is None or not hasattr(source, "predict_table"):
            raise InputError("errors takes a sequence and a model, or the table that predict_table gave.")
        options, table = source.get_config()["options"], source.predict_table(model, from_logits=from_logits)
        table, storage = table.rename(columns={options["x_col"]: "filename"}), source._options.table.storage_options
    truth, suffix, mode = _judged(table, y_col, options)
    guesses, confidences = table[f"predicted{suffix}"].tolist(), table.get(f"confidence{suffix}")
    truths, found = table[truth].tolist(), []
    if confidences is not None and any(isinstance(guess, list) for guess in guesses):
        names = names.get(suffix[1:]) if isinstance(names := options.get("class_names"), dict) else names
        settings = Options.from_keywords(label_separator=options.get("label_separator"))
        (field := MultiHot(FieldSpec("", "multi", truth, names), settings)).read_table(Columns(table, ""))
        truths = [list(itertools.compress(field.class_names, row)) for row in field.take(np.arange(len(table)))]
    for row, (true, guess) in enumerate(zip(truths, guesses, strict=True)):
        if not is_empty(guess):
            found.append((*_mistake(true, guess, None if confidences is None else confidences.iloc[row], mode), row))
    worst = sorted((each for each in found if each[0] > 0), key=lambda each: -each[0])[:count]
    if not worst:
        figure = new_figure(4, 1)
        figure.suptitle(f"No mistake in {len(found):,} images")
        return figure
    shown = table.iloc[[row for _, _, row in worst]]
    images = ImageDataset(shown, label_mode=None, max_side=SHOWN_SIDE, verify=False, storage_options=storage)
    return grid([images[n] for n in range(len(worst))], [title for _, title, _ in worst], ["red"] * len(worst), columns)


def _judged(table: pd.DataFrame, y_col: Any, options: dict[str, Any]) -> tuple[Any, str, Any]:
    """The column of true labels, the ending of the names of its predictions, and its `label_mode` if that is known."""
    own, mode, key = options.get("y_col"), options.get("label_mode"), y_col
    if isinstance(own, dict):
        key = next((name for name, column in own.items() if y_col in (name, column, None)), y_col)
        y_col, mode = own.get(key, y_col), mode.get(key) if isinstance(mode, dict) else mode
    elif y_col is None:
        key = y_col = own[0] if isinstance(own, list) else own
    if y_col in (None, "label") and find_column(table, "label") is None:
        ours = [name for name in table.columns if str(name).startswith(("predicted", "confidence"))]
        given = table.drop(columns=ours)
        y_col = find_column(table, "text") or label_column(given)
    truth = require_column(table, y_col or "label", "y_col")
    suffix = f"_{key}" if f"predicted_{key}" in table.columns else ""
    require_column(table, f"predicted{suffix}", "y_col")
    return truth, suffix, mode or ("text" if truth == "text" else None)


def _mistake(true: Any, guess: Any, confidence: Any, mode: Any) -> tuple[float, str]:
    """Return how bad a prediction is, which is 0 if it is right, and the title for its picture."""
    if mode == "text":
        return 1 - difflib.SequenceMatcher(None, true, guess, autojunk=False).ratio(), f"read: {guess}\ntrue: {true}"
    if confidence is None:
        true, guess = (np.array(as_list(each) or each, np.float64) for each in (true, guess))
        with np.printoptions(precision=3):
            return float(np.abs(true - guess).sum()), f"{np.array2string(guess)} (is {np.array2string(true)})"
    if isinstance(guess, list):
        wrong = set(map(class_key, true)) ^ set(map(class_key, guess))
        return len(wrong), f"{', '.join(map(str, guess)) or 'none'} (is {', '.join(map(str, true)) or 'none'})"
    badness, sure = (1, "") if is_empty(confidence) else (1 + confidence, f", {confidence:.0%}")
    return 0 if class_key(true) == class_key(guess) else badness, f"{guess}{sure} (is {true})"
