"""The label and weight columns of a table, as flat arrays that a batch is cut from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from keras_buckets.checks import finite_number, one_of
from keras_buckets.errors import InputError
from keras_buckets.index.classes import class_key, class_name, encode
from keras_buckets.index.columns import find_column, place, require_column
from keras_buckets.index.numbering import IntArray, first_true

CLASS_MODES = ("int", "categorical", "binary")
_MODES = (*CLASS_MODES, "raw", "segmentation", None)


@dataclass(frozen=True)
class LabelOptions:
    """Which columns are targets and weights. With a dict of outputs as `y_col`, `label_mode` and
    `class_names` may be dicts too."""

    y_col: Any = "label"
    weight_col: str | None = None
    class_weight: Mapping[Any, float] | None = None
    label_mode: Any = "int"
    class_names: Any = None

    def __post_init__(self) -> None:
        several = isinstance(self.y_col, Mapping)
        if isinstance(self.label_mode, Mapping) and (not several or set(self.label_mode) != set(self.y_col)):
            raise InputError("A dict as label_mode needs a dict with the same keys as y_col.")
        if several and self.class_weight is not None:
            raise InputError("class_weight needs a single output. Put the weights in a column, as weight_col.")
        for _, mode, names in self.outputs().values():
            one_of("label_mode", mode, (*CLASS_MODES, "raw") if several else _MODES)
            if mode is not None and isinstance(names, str | Mapping | set):
                raise InputError(f"class_names must be a list of classes in their order, not {names!r}.")

    def outputs(self) -> dict[str | None, tuple[Any, Any, Any]]:
        """The column, mode and classes of each output; a single output has the key `None`."""
        if not isinstance(self.y_col, Mapping):
            return {None: (self.y_col, None if self.y_col is None else self.label_mode, self.class_names)}
        if self.label_mode is None:
            return {None: (None, None, None)}

        def pick(option: Any, key: str) -> Any:
            return option.get(key) if isinstance(option, Mapping) else option

        return {
            key: (column, pick(self.label_mode, key), pick(self.class_names, key)) for key, column in self.y_col.items()
        }

    def present_in(self, table: pd.DataFrame) -> bool:
        """Whether the table has any of the label columns."""
        wanted = [column for column, _, _ in self.outputs().values()]
        names = [name for column in wanted for name in (column if isinstance(column, list | tuple) else [column])]
        return any(find_column(table, name) is not None for name in names)


class Target:
    """One output."""

    def __init__(self, table: pd.DataFrame, column: Any, mode: str, names: Sequence[Any] | None) -> None:
        self.mode = mode
        self.class_names: list[Any] | None = None
        self.values: NDArray[Any]
        if mode == "raw":
            self.values = _numbers(table, column, "y_col")
            return
        if isinstance(column, list | tuple):
            raise InputError('Several columns as y_col need label_mode="raw"; several outputs need a dict.')
        codes, self.class_names = encode(table, require_column(table, column, "y_col"), names)
        if mode == "binary" and len(self.class_names) != 2:
            raise InputError(
                f'label_mode="binary" needs two classes, but there are {self.class_names}. '
                "If this table lacks one, give both as class_names."
            )
        self.values = codes.astype(np.int32)

    def take(self, rows: IntArray) -> NDArray[Any]:
        """The targets of these rows, with the shapes and dtypes of Keras's own image loaders."""
        values: NDArray[Any] = self.values[rows]
        if self.mode == "binary":
            return values.astype(np.float32)[:, None]
        if self.mode == "categorical":
            return np.asarray(values[:, None] == np.arange(len(self.class_names or ())), np.float32)
        return values


class Targets:
    """All outputs, and the weight of each row. Masks are images, so they are left to the loader."""

    def __init__(self, table: pd.DataFrame, options: LabelOptions) -> None:
        self.outputs = {
            key: Target(table, column, mode, names)
            for key, (column, mode, names) in options.outputs().items()
            if mode not in (None, "segmentation")
        }
        self.single = self.outputs.get(None)
        self.class_names: Any = options.class_names
        if self.single is not None:
            self.class_names = self.single.class_names or options.class_names
        elif self.outputs:
            self.class_names = {key: target.class_names for key, target in self.outputs.items()}

        self.weights: NDArray[np.float32] | None = None
        if options.weight_col is not None:
            self.weights = _numbers(table, options.weight_col, "weight_col").astype(np.float32)
            if self.weights.ndim != 1:
                raise InputError("weight_col must be one column with one number in each row.")
            if (row := first_true(self.weights < 0)) is not None:
                raise InputError(f"row {row}: the weight {self.weights[row]} is negative.")
        self.class_weights: NDArray[np.float32] | None = None
        if options.class_weight is not None:
            if self.class_names is None or options.label_mode not in (*CLASS_MODES, "segmentation"):
                raise InputError("class_weight needs classes: a label_mode that has them, or class_names for masks.")
            self.class_weights = _class_weights(options.class_weight, list(self.class_names))
            if self.single is not None:
                by_row = self.class_weights[self.single.values]
                self.weights = by_row if self.weights is None else by_row * self.weights

    def take(self, rows: IntArray) -> Any:
        """`y` for these rows: an array, a dict of arrays, or `None`."""
        if self.single is not None:
            return self.single.take(rows)
        return {key: target.take(rows) for key, target in self.outputs.items()} or None


def _class_weights(given: Mapping[Any, float], names: list[Any]) -> NDArray[np.float32]:
    """Keys are class numbers, as in Keras; if they cannot be, class names. Other classes weigh 1."""
    numbers: dict[Any, int] = {number: number for number in range(len(names))}
    if not all(not isinstance(key, str) and key in numbers for key in given):
        numbers = {class_key(name): number for number, name in enumerate(names)}
    weights = np.ones(len(names), np.float32)
    for key, weight in given.items():
        if class_key(key) not in numbers:
            raise InputError(f"class_weight has the key {key!r}. Use the class numbers, or the names {names}.")
        weights[numbers[class_key(key)]] = finite_number(f"class_weight[{class_name(key)!r}]", weight)
    return weights


def _numbers(table: pd.DataFrame, name: Any, argument: str) -> NDArray[Any]:
    """One or several columns as float32, or as they are if they are integers."""
    if isinstance(name, list | tuple):
        return np.column_stack([_numbers(table, each, argument) for each in name]).astype(np.float32)
    column = require_column(table, name, argument)
    cells = table[column]
    values: NDArray[Any]
    if pd.api.types.is_scalar(cells.iloc[0]):
        values = pd.to_numeric(cells, errors="coerce").to_numpy()
    else:
        for row, cell in enumerate(cells):
            if np.shape(cell) != np.shape(cells.iloc[0]):
                raise InputError(f"row {row}: {column!r} holds {cell!r}, which differs in length from row 0.")
        values = np.array(cells.tolist())
    if values.dtype.kind not in "iu":
        values = np.where(pd.isna(values), np.nan, values).astype(np.float32)
        if (bad := first_true(~np.isfinite(values).reshape(len(values), -1).all(axis=1))) is not None:
            raise InputError(
                f"{place(table, int(bad))}: the column {column!r} holds {cells.iloc[bad]!r}, not a finite number. "
                "Correct or remove the row."
            )
    return values
